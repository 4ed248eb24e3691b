//! Every command on Apache's servers. With `--nocapture`, the tests show what it printed.

use xtask::{ACCESS_KEY, CLUSTER_NAME, Cluster, Node, Options, SECRET_KEY, Server, Tls};

use crate::operator::on_call;
use crate::outbox::psql_needs_only_an_insert;
use crate::special::{all_of_a_queue_expires, compaction_topic_outlives_the_commit_log};
use crate::support::{Ended, Rktmq, rktmq, until};

fn shown(ended: Ended) -> Ended {
    ended.stdout.lines().chain(ended.stderr.lines()).for_each(|line| println!("{line:.600}"));
    ended
}

#[track_caller]
fn finds(doctor: Rktmq, kind: &str) {
    assert_eq!(shown(doctor.run()).problems(), [kind]);
}

/// `client` talks to the proxy if there is one, and `admin` to the name server.
fn copy_a_topic(client: impl Fn(&str) -> Rktmq, admin: impl Fn(&str) -> Rktmq) {
    for topic in ["orders", "copy"] {
        shown(admin(&format!("topic create --topic {topic} --queues 2")).run()).exits(0);
    }
    assert!(admin("topic list").run().exits(0).stdout == "copy\norders\n");
    shown(client("topic route --topic orders").run()).exits(0);
    shown(client("doctor").run()).exits(0);
    shown(client("doctor --topic orders").run()).exits(0);

    let mut follow = client("read --topic orders --follow --output json").spawn();
    let mut rows: Vec<String> = (0..200).map(|n| format!(r#"{{"body":"row {n}"}}"#)).collect();
    rows.push(format!(r#"{{"body":"{}"}}"#, "杭".repeat(5000)));
    rows.push(
        r#"{"body_base64":"/wA=","flag":7,"keys":["a","b"],"properties":{"p":"é"},"tag":"t"}"#
            .into(),
    );
    rows.sort();
    shown(client("send --topic orders --input jsonl --quiet").feed(rows.join("\n"))).exits(0);
    rows.iter().for_each(|_| drop(follow.row()));

    let read = |topic: &str| client(&format!("read --topic {topic} --output json")).run().exits(0);
    client("send --topic copy --input jsonl").feed(read("orders").stdout).exits(0);
    // A broker acknowledges a message a moment before it can be read.
    until(|| read("copy").rows().len() >= rows.len());
    assert_eq!(read("copy").contents(), rows);
    let consume = client("consume --topic copy --group copiers --count 202 --output json");
    assert_eq!(consume.run().exits(0).contents(), rows);
    until(|| client("group lag --group copiers --topic copy").run().stderr.contains("lag: 0"));
    assert_eq!(admin("find --topic copy --key b --output json").run().column("flag"), ["7"]);
    shown(admin("group reset --group copiers --to earliest").run()).exits(0);
    shown(admin("group list").run()).exits(0);
    shown(admin("topic delete --topic copy").run()).exits(0);
    shown(admin("topic route --topic copy").run()).exits(1);
}

fn open_cluster(server: Server) {
    let mut cluster = Cluster::start(Options::new(server).brokers(1)).unwrap();
    let (entry, name_server) = (cluster.name_server(), cluster.admin_name_server());
    let client = |words: &str| rktmq(words).env("NAMESRV_ADDR", &entry);
    copy_a_topic(client, |words| rktmq(words).env("NAMESRV_ADDR", &name_server));

    let is_proxy = server == Server::Proxy;
    let absent = if is_proxy { "topic_missing" } else { "topic_not_yet_created" };
    finds(client("doctor --topic absent --output json"), absent);
    shown(client("send --topic absent").feed("x\n")).exits(is_proxy.into());
    let doctor = || client("doctor --topic orders --output json");
    finds(doctor().env("NAMESRV_ADDR", &cluster.brokers()[0]), "wrong_service");
    if !is_proxy {
        shown(client("send --topic orders --delay-level 1").feed("x\n")).exits(0);
        let has_no_timers = server == Server::V4;
        shown(client("send --topic orders --delay 2s").feed("x\n")).exits(has_no_timers.into());
        cluster.admin(&["updateTopic", "-c", CLUSTER_NAME, "-t", "closed", "-p", "4"]).unwrap();
        let closed = || client("doctor --topic closed --output json");
        until(|| closed().run().status == 1);
        finds(closed(), "topic_read_only");
        finds(client("doctor --tls-insecure --output json"), "tls_unavailable");
        cluster.freeze(Node::Broker(0)).unwrap();
        finds(doctor(), "hung");
    }
    cluster.kill(if is_proxy { Node::Proxy } else { Node::NameServer }).unwrap();
    finds(doctor(), "refused");
}

fn locked_cluster(server: Server) {
    let cluster = Cluster::start(Options::new(server).brokers(1).acl().tls(Tls::Mutual)).unwrap();
    let files = cluster.certificates().unwrap();
    let plain = |words: &str| rktmq(words).env("NAMESRV_ADDR", cluster.name_server());
    let trusting = |words: &str| plain(words).env("RKTMQ_TLS_CA", &files.ca);
    let named = |words: &str| trusting(words).env("RKTMQ_TLS_SERVER_NAME", "localhost");
    let known = |words: &str| {
        named(words)
            .env("RKTMQ_TLS_CERT", &files.client_cert)
            .env("RKTMQ_TLS_KEY", &files.client_key)
    };
    let client = |words: &str| known(words).account(ACCESS_KEY, SECRET_KEY);
    copy_a_topic(client, |words| client(words).env("NAMESRV_ADDR", cluster.admin_name_server()));

    let doctor = "doctor --topic orders --output json";
    finds(plain(doctor), "tls_required");
    finds(named(doctor).env("RKTMQ_TLS_CA", &files.other_ca), "untrusted_certificate");
    finds(trusting(doctor), "wrong_server_name");
    // The proxy asks for no client certificate.
    if server != Server::Proxy {
        finds(named(doctor), "client_certificate_refused");
    }
    finds(known(doctor), "credentials_missing");
    finds(known(doctor).account(ACCESS_KEY, "wrong"), "credentials_refused");
    finds(known(doctor).account("nobody", SECRET_KEY), "credentials_refused");
}

fn cluster_from_apaches_tls_guide(server: Server) {
    let cluster = Cluster::start(Options::new(server).brokers(1).tls(Tls::ApacheGuide)).unwrap();
    let files = cluster.certificates().unwrap();
    let known = |words: &str| {
        rktmq(words)
            .env("NAMESRV_ADDR", cluster.name_server())
            .env("RKTMQ_TLS_CERT", &files.client_cert)
            .env("RKTMQ_TLS_KEY", &files.client_key)
    };
    let pinned = |words: &str| known(words).env("RKTMQ_TLS_SERVER_CERT", &files.server_cert);
    // A JVM's first handshake can outlast the time limit.
    until(|| pinned("topic list").run().status == 0);
    shown(pinned("topic create --topic orders").run()).exits(0);
    shown(pinned("send --topic orders").feed("x\n")).exits(0);
    shown(pinned("doctor --topic orders").run()).exits(0);

    let by_authority = |words: &str| known(words).env("RKTMQ_TLS_CA", &files.ca);
    let another = |words: &str| known(words).env("RKTMQ_TLS_SERVER_CERT", &files.client_cert);
    shown(by_authority("topic list").run()).exits(1).says("trust exactly the server's certificate");
    shown(another("topic list").run()).exits(1).says("is not among those that were given");
    finds(by_authority("doctor --output json"), "unverifiable_certificate");
    finds(another("doctor --output json"), "other_certificate");
}

macro_rules! on_each_server {
    ($($name:ident: $test:ident($server:ident),)*) => {$(
        #[test]
        #[ignore = "starts real servers, which need Java, Maven, openssl and PostgreSQL"]
        fn $name() {
            $test(Server::$server);
        }
    )*};
}

on_each_server! {
    open_v4: open_cluster(V4),
    open_v5: open_cluster(V5),
    open_proxy: open_cluster(Proxy),
    on_call_v4: on_call(V4),
    on_call_v5: on_call(V5),
    on_call_proxy: on_call(Proxy),
    expiry_v4: all_of_a_queue_expires(V4),
    compaction_v5: compaction_topic_outlives_the_commit_log(V5),
    outbox_v5: psql_needs_only_an_insert(V5),
    locked_v4: locked_cluster(V4),
    locked_v5: locked_cluster(V5),
    locked_proxy: locked_cluster(Proxy),
    apache_tls_v4: cluster_from_apaches_tls_guide(V4),
    apache_tls_v5: cluster_from_apaches_tls_guide(V5),
}
