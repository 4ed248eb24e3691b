//! A member that pops, and topics whose oldest log file has expired, on real brokers.

use std::fs;
use std::process::{Child, Stdio};

use xtask::{CLUSTER_NAME, Cluster, Node, Options, Server};

use crate::support::{Rktmq, rktmq, until};

/// Java's push consumer pops only if it leaves the assignment of queues to the brokers.
const POPPING_MEMBER: &str = r#"
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;

class Popping {
    public static void main(String[] args) throws Exception {
        var consumer = new DefaultMQPushConsumer("mailer");
        consumer.setNamesrvAddr(args[0]);
        consumer.setClientRebalance(false);
        consumer.subscribe("mail", "*");
        MessageListenerConcurrently listener = (messages, context) -> ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        consumer.registerMessageListener(listener);
        consumer.start();
        System.in.read();
        System.exit(0);
    }
}
"#;

struct Member(Child);

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn on(cluster: &Cluster, words: &str) -> Rktmq {
    rktmq(words).env("NAMESRV_ADDR", cluster.name_server())
}

fn admin(cluster: &Cluster, words: &str) -> String {
    cluster.admin(&words.split(' ').collect::<Vec<&str>>()).unwrap()
}

pub(crate) fn a_member_that_pops_is_healthy(cluster: &Cluster) {
    on(cluster, "topic create --topic mail --queues 2").run().exits(0);
    admin(cluster, &format!("setConsumeMode -c {CLUSTER_NAME} -t mail -g mailer -m POP -q 8"));
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("Popping.java"), POPPING_MEMBER).unwrap();
    let mut java = cluster.java().command(home.path(), "Popping.java").unwrap();
    let _member = Member(java.arg(cluster.name_server()).stdin(Stdio::piped()).spawn().unwrap());

    let members = || on(cluster, "group members --group mailer --output json").run();
    until(|| members().stdout.contains("mail/broker-b/*"));
    let doctor = on(cluster, "doctor --group mailer --output json").run();
    assert!(doctor.problems().is_empty(), "{}", doctor.stdout);
    let lag = on(cluster, "group lag --group mailer --topic mail --output json").run().exits(0);
    assert_eq!(lag.column("owners"), vec![format!("[{}]", members().rows()[0]["id"]); 4]);
}

fn with_small_log_files(server: Server) -> Cluster {
    let options = Options::new(server).brokers(1).property("mappedFileSizeCommitLog", 1 << 20);
    Cluster::start(options).unwrap()
}

/// A broker deletes no file in its first minute, so this does it in its place.
fn expire_first_log_file(cluster: &mut Cluster) {
    cluster.kill(Node::Broker(0)).unwrap();
    let log = cluster.folder().join("broker-a/store/commitlog");
    fs::remove_file(log.join("0".repeat(20))).unwrap();
    cluster.restart(Node::Broker(0)).unwrap();
}

/// Where the broker says that the topic's only queue begins.
fn listed_first_offset(cluster: &Cluster, topic: &str) -> i64 {
    let status = admin(cluster, &format!("topicStatus -t {topic}"));
    let row = status.lines().find(|line| line.starts_with("broker-a")).unwrap();
    row.split_whitespace().nth(2).unwrap().parse().unwrap()
}

pub(crate) fn all_of_a_queue_expires(server: Server) {
    let mut cluster = with_small_log_files(server);
    // All records have one size, so the broker's wrong answer for the first is a whole record.
    let send = |cluster: &Cluster, topic: &str, count: usize| {
        let lines = format!("{}\n", "x".repeat(3000)).repeat(count);
        on(cluster, &format!("send --topic {topic} -q")).feed(lines).exits(0);
    };
    for topic in ["stale", "fresh"] {
        on(&cluster, &format!("topic create --topic {topic} --queues 1")).run().exits(0);
    }
    send(&cluster, "stale", 100);
    admin(&cluster, &format!("updateSubGroup -c {CLUSTER_NAME} -g readers"));
    send(&cluster, "fresh", 400);
    expire_first_log_file(&mut cluster);
    assert_eq!(listed_first_offset(&cluster, "stale"), 0);

    let json = |words: &str| on(&cluster, &format!("{words} -t stale -o json")).run().exits(0);
    assert_eq!(json("read").stdout, "");
    assert_eq!(json("topic show").column("messages"), ["0"]);
    json("group lag --group readers").says("of which 100 have expired");

    send(&cluster, "stale", 1);
    until(|| json("read").rows().len() == 1);
    assert_eq!(listed_first_offset(&cluster, "stale"), 0);
    json("group lag --group readers").says("total lag: 101, of which 100 have expired");
}

pub(crate) fn compaction_topic_outlives_the_commit_log(server: Server) {
    let mut cluster = with_small_log_files(server);
    let settings = "-t prices -r 1 -w 1 -a +cleanup.policy=COMPACTION";
    admin(&cluster, &format!("updateTopic -c {CLUSTER_NAME} {settings}"));
    until(|| on(&cluster, "topic route --topic prices").run().status == 0);
    let rows =
        (0..600).map(|n| format!("{{\"body\":\"{n:03000}\",\"keys\":[\"all\",\"k{n}\"]}}\n"));
    on(&cluster, "send --topic prices --input jsonl -q").feed(rows.collect::<String>()).exits(0);
    let read = |cluster: &Cluster| on(cluster, "read --topic prices --output json").run();
    until(|| read(&cluster).rows().len() == 600);
    on(&cluster, "consume --topic prices --group readers --count 600").run().exits(0);

    expire_first_log_file(&mut cluster);
    assert_ne!(listed_first_offset(&cluster, "prices"), 0);

    assert_eq!(read(&cluster).exits(0).rows().len(), 600);
    let json = |words: &str| on(&cluster, &format!("{words} -t prices -o json")).run().exits(0);
    assert_eq!(json("topic show").column("messages"), ["600"]);
    assert_eq!(json("group reset --group readers --to earliest").column("to"), ["0"]);
    assert_eq!(json("group lag --group readers").column("lag"), ["600"]);
    assert_eq!(json("find --key all").rows().len(), 600);
    assert_eq!(json("find --key k0").rows().len(), 1);
}
