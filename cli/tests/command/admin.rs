//! `topic`, `dev`, and the options that all commands share.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use rktmq_testkit::{Cluster, Fault, Message, RequestCode, ResponseCode};
use rustix::process::Signal;

use crate::support::{Site, dev, rktmq};

#[test]
fn a_topic_is_created_listed_shown_and_deleted() {
    let site = Site::with(Cluster::builder());
    let run = |words: &str| site.rktmq(&format!("topic {words} --namespace shop -o json")).run();
    let created = run("create --topic new --queues 3 --type fifo").exits(0);
    assert_eq!(created.column("server"), ["broker-a", "broker-b"]);
    let request = &site.broker(1).requests_of(RequestCode::UPDATE_AND_CREATE_TOPIC)[0];
    assert_eq!(request.fields.get("topic"), Some("shop%new"));
    assert_eq!(request.fields.get("attributes"), Some("+message.type=FIFO"));
    assert_eq!(run("list").exits(0).column("topic"), ["new"]);
    assert_eq!(run("route --topic new").exits(0).column("write_queues"), ["3", "3"]);
    run("delete --topic new").exits(0);
    run("route --topic new").exits(1).says("does not exist");
}

#[test]
fn an_existing_topic_is_closed_extended_and_deleted_only_on_request() {
    let site = Site::with(Cluster::builder());
    site.broker(0).create_topic("old", 3);
    let run = |words: &str| site.rktmq(&format!("topic {words} --topic old -o json")).run();
    assert_eq!(run("create --permission read-only").exits(0).column("server"), ["broker-a"]);
    run("create --extend").exits(0);
    let route = run("route").exits(0);
    assert_eq!(route.column("write_queues"), ["3", "3"]);
    assert_eq!(route.column("writable"), ["false", "false"]);
    run("delete --cluster Other").exits(1).says("DefaultCluster");
    run("delete --cluster DefaultCluster").exits(0);
}

#[test]
fn a_topic_shows_its_type_permission_and_counts_and_system_topics_are_hidden() {
    let site = Site::new();
    site.create_typed_topic("steps", 2, "FIFO");
    site.put(Message::new("orders", "x"));
    site.dead_letter("shipping");
    site.broker(0).set_read_only("steps", true);
    let expected = "\
TOPIC   TYPE    PERMISSION  QUEUES  MESSAGES
orders  NORMAL  read-write  1       1
steps   FIFO    read-only   2       0
";
    assert_eq!(site.rktmq("topic list --long").run().exits(0).stdout, expected);
    assert_eq!(site.rktmq("topic list").run().stdout, "orders\nsteps\n");
    assert!(site.rktmq("topic list --all").run().stdout.contains("%DLQ%shipping\n"));
    assert_eq!(site.rktmq("topic show --topic orders -o json").run().column("messages"), ["1"]);
}

#[test]
fn a_change_or_a_deletion_asks_on_a_terminal() {
    let site = Site::new();
    site.put(Message::new("orders", "x"));
    let delete = |options: &str| site.rktmq(&format!("topic delete --topic orders {options}"));
    delete("").answer("\n").exits(1).says("delete topic orders and its 1 messages from broker-a");
    delete("--dry-run").run().exits(0).says("This would delete");
    site.rktmq("topic create --topic orders --queues 5").answer("no\n").exits(1).says("5 queues");
    assert_eq!((site.bodies().len(), site.queues("orders").len()), (1, 1));
    site.rktmq("topic create --topic new").answer("").exits(0);
    delete("--yes").answer("").exits(0);
    assert!(!delete("").run().exits(1).says("does not exist").stderr.contains("create"));
}

#[test]
fn completions_name_the_commands_and_help_offers_no_mixed_type() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(rktmq(&format!("completions {shell}")).run().exits(0).stdout.contains("redrive"));
    }
    assert!(!rktmq("topic create --help").run().stdout.contains("mixed"));
    let site = Site::new();
    let broker = site.broker(0).address().to_string();
    rktmq("topic list").env("NAMESRV_ADDR", broker).run().exits(1).says("probably a broker");
}

#[test]
fn a_partial_failure_names_each_server() {
    let site = Site::with(Cluster::builder());
    site.broker(1).script(|_| Some(Fault::error(ResponseCode::SYSTEM_ERROR, "disk")));
    let ended = site.rktmq("topic create --topic new --output json").run().exits(1);
    assert_eq!(ended.says("1 of 2 servers").column("status"), ["created", "failed"]);
}

#[test]
fn secrets_come_only_from_the_environment_and_are_never_shown() {
    let site = Site::with(Cluster::builder().account("shop", "s3cret"));
    let send = || site.rktmq("send --topic orders --access-key shop");
    send().env("RKTMQ_SECRET_KEY", "s3cret").feed("x\n").exits(0);
    send().feed("x\n").exits(1).says("set RKTMQ_SECRET_KEY");
    for (words, status) in [
        ("send --help", 0),
        ("topic create --help", 0),
        ("send --topic orders --secret-key=s3cret", 2),
        ("send --topic orders", 1),
        ("doctor", 1),
    ] {
        let command = site.rktmq(words).account("shop", "not-s3cret");
        let ended = command.env("RKTMQ_SECURITY_TOKEN", "s3cret").feed("x\n").exits(status);
        assert!(!format!("{ended:?}").contains("s3cret"), "{ended:?}");
    }
}

#[test]
fn a_tls_scheme_is_refused_once_and_nothing_is_sent() {
    let site = Site::new();
    for scheme in ["https", "ssl", "tls"] {
        let address = format!("{scheme}://{}", site.name_server());
        let ended = rktmq("topic list").env("NAMESRV_ADDR", address).run().exits(1);
        assert_eq!(ended.stderr.matches("does not turn on TLS").count(), 1, "{ended:?}");
    }
    assert_eq!(site.name_servers()[0].connections_accepted(), 0);
}

#[test]
fn there_is_no_default_name_server() {
    rktmq("topic list").run().exits(2).says("--namesrv");
}

#[test]
fn name_servers_are_discovered_at_a_url() {
    let (site, listener) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (url, list) = (listener.local_addr().unwrap(), site.name_server().to_owned());
    std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{list}", list.len())
    });
    for namesrv in [format!("{url}/rocketmq/nsaddr"), format!("{}/", site.name_server())] {
        rktmq(&format!("topic route --topic orders --namesrv http://{namesrv}")).run().exits(0);
    }
}

#[test]
fn dev_shows_messages_as_they_arrive() {
    let (mut dev, address) = dev();
    rktmq(&format!("send --topic greetings --namesrv {address}")).feed("hello\n").exits(0);
    let row = dev.row();
    assert_eq!([&row["meta"]["topic"], &row["body"]], ["greetings", "hello"]);
    rktmq(&format!("dev --namesrv {address}")).run().exits(1).says("try another --port");
    dev.signal(Signal::INT);
    dev.wait().exits(0);
}

#[test]
fn empty_variables_count_as_unset() {
    let site = Site::new();
    let names = ["RKTMQ_TLS", "RKTMQ_TLS_CA", "RKTMQ_TLS_KEY", "RKTMQ_ACCESS_KEY"];
    let command = names.into_iter().fold(site.rktmq("topic list"), |it, name| it.env(name, ""));
    command.run().exits(0);
}
