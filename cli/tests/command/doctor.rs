use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};

use rktmq_testkit::{Cluster, Version};
use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};

use crate::support::{Ended, Site, rktmq};

const DOCTOR: &str = "doctor --topic orders --output json";

#[track_caller]
fn finds(ended: Ended, status: i32, kinds: &[&str]) -> String {
    assert_eq!(ended.problems(), kinds, "{}", ended.stdout);
    for row in ended.rows() {
        assert_eq!(row["remedy"].is_null(), row["severity"] == "ok", "{row}");
    }
    ended.exits(status).stdout
}

/// A port that refuses connections, and that nobody else can take while the guard lives.
fn closed_port() -> (impl Sized, SocketAddr) {
    let guard = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&guard, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = getsockname(&guard).unwrap().try_into().unwrap();
    (guard, address)
}

/// A server that gives one answer to the first byte of each connection.
fn stranger(answer: fn(u8) -> &'static [u8]) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = [0; 4096];
            let _ = stream.read(&mut request).and_then(|_| stream.write_all(answer(request[0])));
        }
    });
    address
}

#[test]
fn a_healthy_cluster_passes_and_is_left_as_it_was() {
    let site = Site::with(Cluster::builder().name_servers(2).slaves());
    let printed = finds(site.rktmq(DOCTOR).run(), 0, &[]);
    assert!(printed.contains("2 agree") && printed.contains("RocketMQ 5.3.3"), "{printed}");
    let text = site.rktmq("doctor").run().exits(0).says("faults: 0, warnings: 0").stdout;
    assert!(text.contains("ok       slave of broker-b at 127.0.0.1:"), "{text}");
    finds(site.rktmq("doctor --topic new --output json").run(), 0, &["topic_not_yet_created"]);
    for broker in site.brokers() {
        assert!(broker.sends().is_empty() && !broker.topics().contains(&"new".into()));
    }
}

#[test]
fn what_is_at_a_name_servers_address_is_told_apart() {
    let (site, (_guard, closed)) = (Site::new(), closed_port());
    let tls_only = stranger(|first| if first == 0x16 { &[0x15, 3, 3, 0, 2, 2, 50] } else { &[] });
    let web = stranger(|_| b"HTTP/1.1 400 Bad Request\r\n\r\n");
    for (address, kind) in [
        (closed.to_string(), "refused"),
        (tls_only.to_string(), "tls_required"),
        (web.to_string(), "wrong_service"),
        (stranger(|_| &[0, 0, 0, 4, 0, 0, 0, 0, 0]).to_string(), "grpc_port"),
        (site.broker(0).address().to_string(), "wrong_service"),
    ] {
        let both = format!("{address};{}", site.name_server());
        let printed = finds(site.rktmq(DOCTOR).env("NAMESRV_ADDR", both).run(), 1, &[kind]);
        assert!(printed.contains("broker broker-a at"), "the other name server was not used");
    }
    finds(site.rktmq(&format!("{DOCTOR} --tls-insecure")).run(), 1, &["tls_unavailable"]);
}

#[test]
fn a_hung_server_is_found() {
    let site = Site::with(Cluster::builder().name_servers(2));
    site.name_servers()[1].freeze();
    finds(site.rktmq(DOCTOR).run(), 1, &["hung"]);
}

#[test]
fn name_servers_that_disagree_are_named() {
    let site = Site::with(Cluster::builder().name_servers(2));
    let behind = &site.name_servers()[1];
    behind.set_route("orders", None);
    let printed = finds(site.rktmq(DOCTOR).run(), 1, &["disagreement"]);
    assert!(printed.contains(&format!("{} does not list orders on", behind.address())));
}

#[test]
fn a_topics_faults_are_told_apart() {
    let site = Site::with(Cluster::builder().slaves().auto_create(false));
    finds(site.rktmq("doctor --topic absent --output json").run(), 1, &["topic_missing"]);
    site.broker(0).set_read_only("orders", true);
    finds(site.rktmq(DOCTOR).run(), 0, &["partly_read_only"]);
    site.broker(1).set_read_only("orders", true);
    finds(site.rktmq(DOCTOR).run(), 1, &["topic_read_only"]);
    site.brokers().iter().for_each(|master| master.unregister());
    finds(site.rktmq(DOCTOR).run(), 1, &["no_master"]);
    site.slaves().iter().for_each(|slave| slave.unregister());
    finds(site.rktmq("doctor --output json").run(), 1, &["no_brokers"]);
}

#[test]
fn an_unreachable_advertised_address_points_to_broker_ip1() {
    let (site, (_guard, closed)) = (Site::with(Cluster::builder().slaves()), closed_port());
    site.slaves()[0].advertise(&closed.to_string());
    finds(site.rktmq(DOCTOR).run(), 0, &["broker_unreachable"]);
    site.broker(1).advertise(&closed.to_string());
    let printed = finds(site.rktmq(DOCTOR).run(), 1, &["broker_unreachable"]);
    assert!(printed.contains(&format!("broker broker-b at {closed}")));
    assert!(printed.contains("brokerIP1"));
}

#[test]
fn a_disk_that_is_nearly_full_is_a_warning_and_a_full_one_a_fault() {
    let site = Site::new();
    site.broker(0).set_disk_used(0.83);
    assert!(finds(site.rktmq(DOCTOR).run(), 0, &["disk_nearly_full"]).contains("83% full"));
    site.broker(0).set_disk_used(0.9);
    finds(site.rktmq(DOCTOR).run(), 1, &["disk_full"]);
}

#[test]
fn versions_are_compared() {
    let site = Site::with(Cluster::builder());
    site.broker(0).set_version(Version::V4_9_8);
    finds(site.rktmq(DOCTOR).run(), 0, &["mixed_versions"]);
    site.broker(0).set_version(Version(373));
    assert!(finds(site.rktmq(DOCTOR).run(), 0, &["old_version"]).contains("4.8.0"));
}

#[test]
fn missing_and_wrong_credentials_are_told_apart() {
    let with_acl = Cluster::builder().account("shop", "secret");
    for builder in [with_acl.clone(), with_acl.clone().version(Version::V4_9_8), with_acl.proxy()] {
        let site = Site::with(builder);
        finds(site.rktmq(DOCTOR).run(), 1, &["credentials_missing"]);
        finds(site.rktmq(DOCTOR).account("shop", "wrong").run(), 1, &["credentials_refused"]);
        finds(site.rktmq(DOCTOR).account("shop", "secret").run(), 0, &[]);
    }
}

#[test]
fn the_proxy_is_recognised_and_looked_through() {
    let site = Site::with(Cluster::builder().proxy());
    assert_eq!(site.rktmq(DOCTOR).run().exits(0).column("kind")[0], "proxy");
    finds(site.rktmq("doctor --topic absent --output json").run(), 1, &["topic_missing"]);
    site.broker(1).stop();
    site.broker(1).register();
    let printed = finds(site.rktmq(DOCTOR).run(), 1, &["server_error"]);
    assert!(printed.contains("connect to broker-b failed"));
}

#[test]
fn a_discovery_url_without_an_answer_is_found() {
    let (_guard, closed) = closed_port();
    let doctor = rktmq(DOCTOR).env("NAMESRV_ADDR", format!("http://{closed}/rocketmq/nsaddr"));
    finds(doctor.run(), 1, &["no_name_servers"]);
}
