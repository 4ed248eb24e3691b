//! The forms that people and brokers write.

use rktmq_remoting::Address;

#[test]
fn every_form_parses() {
    for (text, shown, is_ip) in [
        ("10.0.0.1:9876", "10.0.0.1:9876", true),
        (" 10.0.0.1:9876\r\n", "10.0.0.1:9876", true),
        ("mq_0.mq-headless.test.:65535", "mq_0.mq-headless.test.:65535", false),
        ("[fd00::2]:1", "[fd00::2]:1", true),
        ("[fd00:0:0:0:0:0:0:2]:10911", "[fd00::2]:10911", true),
        ("fd00:0:0:0:0:0:0:2:10911", "[fd00::2]:10911", true),
        ("::1:10911", "[::1]:10911", true),
        ("[fe80::1%eth0]:10911", "[fe80::1%eth0]:10911", false),
        ("/10.0.0.1:10911", "10.0.0.1:10911", true),
        ("mq.test/10.0.0.1:10911", "mq.test/10.0.0.1:10911", true),
        ("mq.test/[0:0:0:0:0:0:0:1]:10911", "mq.test/[::1]:10911", true),
        ("10.0.0.1/10.0.0.1:10911", "10.0.0.1:10911", true),
        ("10.0.0.1/10.0.0.2:10911", "10.0.0.1/10.0.0.2:10911", true),
        ("0:8::1%fe/0:8::d1%eth0:10911", "0:8::1/[0:8::d1]:10911", true),
        ("mq.test/<unresolved>:10911", "mq.test:10911", false),
        ("fe80:0:0:0:0:0:0:1%2:10911", "[fe80::1%2]:10911", false),
        ("[2001:db8:0:0:0:0:0:2%eth0]:10911", "[2001:db8::2]:10911", true),
        ("[0:0:0:0:0:0:0:1%lo]:10911", "[::1]:10911", true),
        ("HTTP://[::1]:80", "[::1]:80", true),
        ("tcp://mq.test:9876", "mq.test:9876", false),
        ("http://mq.test:8080/", "mq.test:8080", false),
    ] {
        let address: Address = text.parse().unwrap();
        assert_eq!((address.to_string(), address.ip().is_some()), (shown.into(), is_ip));
        assert_eq!(shown.parse(), Ok(address));
    }
}

#[test]
fn anything_else_is_refused_and_shown_escaped() {
    let ports = ["mq", "mq:", "mq:0", "mq:65536", "mq:-1", "mq:http", "::1", "[::1]", "mq:1/path"];
    let hosts = ["", ":1", "[]:1", "[::1:1", "a b:1", "a:1;b:2", "a:b:1", "消息:1", "\x1b[2J:1"];
    let dropped = ["a/b:1", "a:1/b:2", "a:1/10.0.0.1:2", "a/b/10.0.0.1:1", "a%b:1", "[fe80::1%]:1"];
    for text in ports.into_iter().chain(hosts).chain(dropped) {
        let error = text.parse::<Address>().expect_err(text).to_string();
        assert_eq!(error, format!("invalid address: {text:?} is not host:port"));
    }
}

#[test]
fn a_resolved_address_keeps_its_name_and_is_a_server_of_its_own() {
    let name = Address::new("mq.test", 9876);
    let [a, b] = ["10.0.0.1", "::1"].map(|ip| name.resolved_to(ip.parse().unwrap()));
    assert_eq!((a.host(), b.to_string()), ("mq.test", "mq.test/[::1]:9876".into()));
    assert!(a != b && a != name);
}

#[test]
fn a_scheme_is_never_ignored_and_no_secret_is_shown() {
    for (text, says) in [
        ("https://mq.test:443", "TLS"),
        ("SSL://mq.test:443", "TLS"),
        ("tls://mq.test:443/?token=s3cret", "TLS"),
        ("grpc://mq.test:8081", "unknown scheme"),
        ("http://https://mq.test:443", "host:port"),
        ("http://shop:s3cret@mq.test:80", "host:port"),
    ] {
        let error = text.parse::<Address>().expect_err(text).to_string();
        assert!(error.contains(says) && !error.contains("s3cret"), "{error}");
    }
}

#[test]
fn a_socket_address_keeps_its_zone() {
    let socket: std::net::SocketAddr = "[fe80::1%2]:10911".parse().unwrap();
    assert_eq!(Address::from(socket).to_string(), "[fe80::1%2]:10911");
}
