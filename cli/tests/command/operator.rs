//! An operator's jobs on Apache's servers, with Java members, checked against `mqadmin`.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;
use xtask::java::{HashKey, Joining, Member, Outgoing};
use xtask::{Cluster, Options, Server};

use crate::support::{Ended, Rktmq, rktmq, until};

struct Stage {
    cluster: Cluster,
}

impl Stage {
    fn rktmq(&self, words: &str) -> Rktmq {
        rktmq(words).env("NAMESRV_ADDR", self.cluster.name_server())
    }

    #[track_caller]
    fn json(&self, words: &str) -> Ended {
        self.rktmq(&format!("{words} --output json")).run().exits(0)
    }

    fn create(&self, topic: &str) {
        let create = self.rktmq(&format!("topic create --queues 2 --topic {topic}"));
        create.env("NAMESRV_ADDR", self.cluster.admin_name_server()).run().exits(0);
    }

    /// Sends rows, and waits until the topic holds `total` messages.
    fn send(&self, topic: &str, rows: impl Iterator<Item = String>, total: i64) {
        let send = self.rktmq(&format!("send --input jsonl --quiet --topic {topic}"));
        send.feed(rows.collect::<Vec<String>>().join("\n")).exits(0);
        until(|| sum(&self.json(&format!("topic show --topic {topic}")), "messages") == total);
    }

    /// The words of each line that `mqadmin` prints.
    fn admin(&self, words: &str) -> Vec<Vec<String>> {
        let text = self.cluster.admin(&words.split(' ').collect::<Vec<&str>>()).unwrap();
        text.lines().map(|line| line.split_whitespace().map(String::from).collect()).collect()
    }

    fn join(&self, joining: &Joining) -> Member {
        let java = self.cluster.java().name_server(self.cluster.name_server());
        let mut member = java.join(joining).unwrap();
        until(|| member.queues().unwrap().iter().any(|queue| queue.0 == joining.topic));
        member
    }

    fn lag(&self, group: &str, topic: &str) -> i64 {
        sum(&self.json(&format!("group lag --group {group} --topic {topic}")), "lag")
    }
}

fn sum(ended: &Ended, field: &str) -> i64 {
    ended.rows().iter().map(|row| row[field].as_i64().unwrap()).sum()
}

/// Some fields of each row as `mqadmin` would print them, sorted.
fn fields(ended: &Ended, names: &[&str]) -> Vec<Vec<String>> {
    let columns: Vec<Vec<String>> = names.iter().map(|name| ended.column(name)).collect();
    let row = |index: usize| columns.iter().map(|column| column[index].clone()).collect();
    let mut rows: Vec<Vec<String>> = (0..columns[0].len()).map(row).collect();
    rows.sort();
    rows
}

fn numbered(range: std::ops::Range<usize>) -> impl Iterator<Item = String> {
    range.map(|n| format!(r#"{{"body":"{n}","keys":["hot","k{n}"],"tag":"t{}"}}"#, n % 2))
}

fn now_ms() -> u128 {
    std::thread::sleep(Duration::from_millis(20));
    let now = UNIX_EPOCH.elapsed().unwrap().as_millis();
    std::thread::sleep(Duration::from_millis(20));
    now
}

fn messages_are_shown_and_found(stage: &Stage) {
    stage.create("orders");
    stage.send("orders", numbered(0..300), 300);
    let middle = now_ms();
    // Over several seconds of the index, and each in a millisecond of its own.
    for number in 300..305 {
        std::thread::sleep(Duration::from_millis(400));
        stage.send("orders", numbered(number..number + 1), number as i64 + 1);
    }
    let bodies = |words: &str| stage.json(words).column("body");
    assert_eq!(bodies("read --topic orders --last 3"), ["302", "303", "304"]);
    assert_eq!(bodies("read --topic orders --last 2 --tag t1"), ["301", "303"]);
    assert_eq!(bodies(&format!("read --topic orders --since {middle} --count 2")), ["300", "301"]);
    assert_eq!(bodies(&format!("read --topic orders --until {middle}")).len(), 300);

    let shown = stage.json("topic show --topic orders");
    let mut status = stage.admin("topicStatus -t orders");
    status.retain(|line| line.first().is_some_and(|word| word.starts_with("broker-")));
    let status: Vec<Vec<String>> = status.iter().map(|line| line[..4].to_vec()).collect();
    assert_eq!(fields(&shown, &["broker", "queue", "first", "end"]), status);
    let is_typed = stage.cluster.server() == Server::V5;
    assert_eq!(shown.column("type")[0], if is_typed { "NORMAL" } else { "null" });

    if stage.cluster.server() == Server::Proxy {
        let find = stage.rktmq("find --topic orders --key hot").run().exits(1);
        find.says("the 5.x proxy cannot look messages up");
        return;
    }
    assert_eq!(stage.json("topic list").column("topic"), ["orders"]);
    assert_eq!(stage.json("topic list --long").column("messages"), ["305"]);
    let mut all: Vec<usize> =
        bodies("find --topic orders --key hot").iter().map(|body| body.parse().unwrap()).collect();
    all.sort();
    assert!(all.into_iter().eq(0..305));
    let known = stage.cluster.java().query_key("orders", "k301", 1).unwrap().remove(0);
    for option in
        ["--key k301".into(), format!("--id {}", known.id), format!("--id {}", known.offset_id)]
    {
        let row = stage.json(&format!("find --topic orders {option}")).rows().remove(0);
        assert_eq!([&row["body"], &row["meta"]["id"]], ["301", &known.id]);
    }
    let nowhere = format!("{}{:016X}", &known.offset_id[..16], 1_u64 << 40);
    stage.rktmq(&format!("find --topic orders --id {nowhere}")).run().exits(1).says("no message");

    let disk = stage.admin(&format!("brokerStatus -b {}", stage.cluster.brokers()[0]));
    let disk = disk.iter().find(|line| line.first().is_some_and(|it| it == "commitLogDiskRatio"));
    let percent = disk.unwrap().last().unwrap().parse::<f64>().unwrap() * 100.0;
    let details = stage.json("doctor").column("detail");
    assert!(details.contains(&format!("its disk is {percent:.0}% full")), "{details:?}");
}

/// Java keeps an order by its choice of a queue, and stores no key.
fn a_copy_keeps_ids_and_javas_order(stage: &Stage) {
    stage.create("source");
    stage.create("copy");
    let keyed = |n: i32| Outgoing {
        hash_key: Some(HashKey::Int32(n % 5)),
        ..Outgoing::new("source", n.to_string())
    };
    stage.cluster.java().send(&(0..200).map(keyed).collect::<Vec<Outgoing>>()).unwrap();
    until(|| stage.json("read --topic source").rows().len() == 200);
    let source = stage.json("read --topic source");
    stage.rktmq("send --topic copy --input jsonl --keep-ids").feed(&*source.stdout).exits(0);
    until(|| stage.json("read --topic copy").rows().len() == 200);
    let places = |rows: Vec<Value>| -> Vec<[Value; 3]> {
        rows.iter().map(|row| ["id", "broker", "queue"].map(|it| row["meta"][it].clone())).collect()
    };
    assert_eq!(places(stage.json("read --topic copy").rows()), places(source.rows()));
}

fn a_java_group_is_inspected_and_reset(stage: &Stage) {
    let is_proxy = stage.cluster.server() == Server::Proxy;
    stage.create("events");
    stage.send("events", numbered(0..20), 20);
    let mut java = stage.join(&Joining::new("billing", "events"));
    until(|| java.handled().unwrap().len() == 20 && stage.lag("billing", "events") == 0);
    let members = stage.json("group members --group billing");
    assert_eq!(fields(&members, &["id", "language"]), [[java.id(), "JAVA"]]);
    assert!(stage.json("doctor --group billing").problems().is_empty());
    let middle = now_ms();
    stage.send("events", numbered(20..28), 28);
    until(|| java.handled().unwrap().len() == 28);

    let reset = |to: &str| stage.rktmq(&format!("group reset --group billing --to {to}")).run();
    if is_proxy {
        reset("earliest").exits(1).says("the 5.x proxy cannot reset a group");
        stage.rktmq("group list").run().exits(1).says("the 5.x proxy cannot list groups");
        return;
    }
    let owners = stage.json("group lag --group billing --topic events").column("owners");
    assert_eq!(owners, vec![format!("[{:?}]", java.id()); 4]);
    let connections = stage.admin("consumerConnection -g billing");
    assert!(connections.iter().any(|line| line.first().is_some_and(|id| id == java.id())));

    reset("earliest").exits(0);
    let times_zero = |java: &mut Member| {
        java.handled().unwrap().iter().filter(|it| it.message.body == b"0").count()
    };
    until(|| times_zero(&mut java) == 2);
    java.leave().unwrap();
    until(|| stage.json("group members --group billing").stdout.is_empty());

    reset(&middle.to_string()).exits(0);
    let lag = stage.json("group lag --group billing --topic events");
    let mut progress = stage.admin("consumerProgress -g billing");
    progress.retain(|line| line.first().is_some_and(|topic| topic == "events"));
    let progress: Vec<Vec<String>> = progress.iter().map(|line| line[1..6].to_vec()).collect();
    assert_eq!(fields(&lag, &["broker", "queue", "end", "offset", "lag"]), progress);
    assert_eq!(sum(&lag, "lag"), 8);
    let listed = fields(&stage.json("group list"), &["group", "members", "lag"]);
    assert!(listed.contains(&vec!["billing".into(), "0".into(), "8".into()]), "{listed:?}");
    assert!(listed.iter().all(|row| !row[0].contains(char::is_uppercase)), "{listed:?}");
    let doctor = stage.rktmq("doctor --group billing --output json").run().exits(1);
    assert_eq!(doctor.problems(), ["no_members"]);

    let mut rest = stage.json("consume --topic events --group billing --count 8").column("body");
    rest.sort();
    assert_eq!(rest, ["20", "21", "22", "23", "24", "25", "26", "27"]);
    assert_eq!(stage.lag("billing", "events"), 0);
}

/// The hard case: while a group holds locks, a 5.x broker refuses plain sends to its retry topic.
fn dead_letters_go_back_to_an_ordered_java_group(stage: &Stage) {
    stage.create("jobs");
    stage.send("jobs", numbered(0..6), 6);
    crate::support::dead_letter(&stage.cluster.name_server(), "workers", "jobs", 6);
    let dead = || stage.rktmq("read --topic %DLQ%workers --output json").run();
    until(|| dead().rows().len() == 6);
    let mut java = stage.join(&Joining { ordered: true, ..Joining::new("workers", "jobs") });

    assert_eq!(sum(&stage.json("group redrive --group workers"), "messages"), 6);
    stage.json("group redrive --group workers").says("no dead letters");
    until(|| java.handled().unwrap().len() >= 6);
    let handled = java.leave().unwrap();
    let got: BTreeMap<&str, &str> =
        handled.iter().map(|it| (&*it.message.id, &*it.message.topic)).collect();
    let rows = stage.json("read --topic jobs").rows();
    let sent = rows.iter().map(|row| (row["meta"]["id"].as_str().unwrap(), "jobs")).collect();
    assert_eq!((got, handled.len(), dead().rows().len()), (sent, 6, 6));
}

fn members_that_disagree_and_a_stuck_one_are_found(stage: &Stage) {
    stage.create("parcels");
    let joining = Joining::new("couriers", "parcels");
    let stuck =
        Joining { ordered: true, fail_tag: Some("t0".into()), failures: 1000, ..joining.clone() };
    let _stuck = stage.join(&stuck);
    stage.send("parcels", numbered(0..1), 1);
    let doctor = || stage.rktmq("doctor --group couriers --output json").run().problems();
    assert_eq!(doctor(), ["stuck_offset"]);
    let _other = stage.join(&Joining { tags: "t1".into(), ..joining });
    assert!(doctor().contains(&"members_disagree".into()));
}

pub(crate) fn on_call(server: Server) {
    let stage = &Stage { cluster: Cluster::start(Options::new(server).for_tests()).unwrap() };
    messages_are_shown_and_found(stage);
    std::thread::scope(|scope| {
        scope.spawn(|| a_copy_keeps_ids_and_javas_order(stage));
        scope.spawn(|| a_java_group_is_inspected_and_reset(stage));
        scope.spawn(|| dead_letters_go_back_to_an_ordered_java_group(stage));
        if server == Server::V5 {
            scope.spawn(|| crate::special::a_member_that_pops_is_healthy(&stage.cluster));
        }
        if server != Server::Proxy {
            scope.spawn(|| members_that_disagree_and_a_stuck_one_are_found(stage));
        }
    });
    if server == Server::Proxy {
        let port: u16 = stage.cluster.name_server().rsplit(':').next().unwrap().parse().unwrap();
        let doctor = stage.rktmq(&format!("doctor --output json --namesrv 127.0.0.1:{}", port + 1));
        assert_eq!(doctor.run().exits(1).problems(), ["grpc_port"]);
    }
}
