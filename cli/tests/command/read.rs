use rktmq_producer::{Compression, Message, Queue};
use rktmq_testkit::protocol::header::PullMessage;
use rktmq_testkit::protocol::route::perm;
use rktmq_testkit::{Cluster, Fault, RequestCode};
use rustix::process::Signal;

use crate::support::{Ended, Site, until};

const READ: &str = "read --topic orders --output json";

#[test]
fn read_piped_into_send_copies_a_topic() {
    let site = Site::new();
    let message = Message::new("orders", vec![0xff, 0, b'\n']).tag("付款").key("a").key("b");
    site.produce(message.property("note", "two\r\nlines \"\u{9b}\"").flag(i32::MIN));
    site.produce(Message::new("orders", "\u{feff} \r\n"));
    site.produce(Message::new("orders", vec![0; Message::MAX_BODY_BYTES]));
    for format in [Compression::Zlib, Compression::Lz4, Compression::Zstd] {
        let message = Message::new("orders", format!("{format:?}").repeat(5000));
        site.produce_with(|builder| builder.compression(format), message);
    }
    let rows = site.rktmq(READ).run().exits(0).stdout;
    site.rktmq("send --topic copy --input jsonl --order-key one").feed(rows).exits(0);

    let [from, to] = ["orders", "copy"].map(|topic| site.messages(topic));
    assert_eq!(to.len(), 6);
    for (from, mut to) in from.into_iter().zip(to) {
        to.topic = from.topic.clone();
        assert!(from.to_message() == to.to_message(), "offset {}", from.queue_offset);
    }
    for pull in site.broker(0).requests_of(RequestCode::PULL_MESSAGE) {
        assert_eq!(pull.parse::<PullMessage>().unwrap().sys_flag & 1, 0, "it commits an offset");
    }
}

#[test]
fn a_copy_keeps_the_order_of_each_key_and_of_each_queue_without_keys() {
    let site = Site::with(Cluster::builder());
    site.create_topic("copy", 3);
    for number in 0..3000 {
        let message = Message::new("orders", number.to_string());
        site.queues("orders")[number % 2].put(match number % 2 {
            0 => message.order_key(number as i32 % 10),
            _ => message,
        });
    }
    let rows = site.rktmq(READ).run().exits(0);
    site.rktmq("send --topic copy --input jsonl --keep-ids").feed(&*rows.stdout).exits(0);
    let copy = site.rktmq("read --topic copy --output json").run();
    assert_eq!(copy.contents(), rows.contents());
    let streams = |ended: &Ended| {
        let mut rows = ended.rows();
        rows.sort_by_key(|row| row["order_key"].to_string());
        rows.iter().map(|row| row["meta"]["id"].clone()).collect::<Vec<_>>()
    };
    assert!(streams(&copy) == streams(&rows));
}

#[test]
fn options_choose_the_messages_and_find_looks_them_up() {
    let site = Site::new();
    site.create_topic("orders", 2);
    let mut times = Vec::new();
    for number in 0..6 {
        let message = Message::new("orders", number.to_string()).tag(format!("t{}", number % 3));
        times.push(site.queues("orders")[number % 2].put(message.key("k")).store_timestamp);
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    let bodies = |words: &str| {
        let printed = site.rktmq(&format!("{words} --topic orders -o body")).run().exits(0).stdout;
        printed.replace('\n', "")
    };
    let with_zone = jiff::Timestamp::from_millisecond(times[4]).unwrap();
    for (words, expected) in [
        ("read".into(), "024135"),
        ("read --last 3".into(), "345"),
        ("read --count 3".into(), "012"),
        ("read --since 1h --tag t0||t2".into(), "0235"),
        ("read --queue broker-a/1 --last 2".into(), "35"),
        ("read --queue 0".into(), "024"),
        ("read --since latest".into(), ""),
        (format!("read --since {} --until {with_zone}", times[2]), "234"),
        ("find --key k".to_owned(), "012345"),
    ] {
        assert_eq!(bodies(&words), expected, "{words}");
    }
    let local = with_zone.to_zoned(jiff::tz::TimeZone::fixed(jiff::tz::offset(8))).datetime();
    let east =
        site.rktmq(&format!("read --topic orders -o body --since {local}")).env("TZ", "CST-8");
    assert_eq!(east.run().stdout, "4\n5\n");
    site.rktmq("read --topic orders --queue 7").run().exits(1).says("has no queue \"7\"");
    site.rktmq("find --topic orders --key j").run().exits(1).says("no message of topic orders");
}

#[test]
fn no_control_character_is_printed() {
    let (site, hostile) = (Site::new(), "\u{1b}[2J\u{7}\r\n\u{7f}\u{9b}\u{202e}é");
    site.produce(
        Message::new("orders", hostile).tag(hostile).key(hostile).property(hostile, hostile),
    );
    let [text, json] = ["read --topic orders", READ].map(|words| site.rktmq(words).run().exits(0));
    for printed in [&text.stdout, &json.stdout] {
        let line = printed.strip_suffix('\n').unwrap();
        assert!(line.chars().all(|c| matches!(c, ' '..='~' | 'é')), "{line:?}");
    }
    assert!(text.stdout.ends_with(": \\u{1b}[2J\\u{7}\\r\\n\\u{7f}\\u{9b}\\u{202e}é\n"));
    assert_eq!(json.column("body"), [hostile]);

    let bodies = || site.rktmq("read --topic orders --output body");
    assert_eq!(bodies().shows(), "\\u{1b}[2J\\u{7}\\r\\n\\u{7f}\\u{9b}\\u{202e}é");
    assert_eq!(bodies().run().stdout, format!("{hostile}\n"));
}

#[test]
fn read_ends_with_what_was_there_at_its_start() {
    let site = Site::new();
    site.create_topic("orders", 2);
    let to = |queue, body: &str| {
        Message::new("orders", body.to_owned()).queue(Queue::new("broker-a", queue))
    };
    // More than a pipe holds, so the command stays in the first queue until its output is read.
    site.produce(to(0, &"x".repeat(1 << 20)));
    site.produce(to(1, "early"));
    let read = site.rktmq(READ).spawn();
    until(|| !site.broker(0).requests_of(RequestCode::PULL_MESSAGE).is_empty());
    site.produce(to(0, "late"));
    site.produce(to(1, "late"));
    assert_eq!(read.wait().exits(0).column("body")[1..], ["early"]);
}

#[test]
fn follow_finds_a_new_topic_and_new_queues_and_outlives_a_fault() {
    let site = Site::with(Cluster::builder());
    let mut read = site.rktmq("read --topic new --follow --output json").spawn();
    assert!(read.note().starts_with("waiting: topic new does not exist"));
    for (broker, queues) in [(0, 1), (0, 3), (1, 1)] {
        let broker = site.broker(broker);
        broker.fail_requests(RequestCode::PULL_MESSAGE, [Fault::disconnect()]);
        broker.create_topic("new", queues);
        site.produce(Message::new("new", "x").queue(Queue::new(broker.name(), queues - 1)));
        let row = read.row();
        assert_eq!(row["meta"]["broker"], broker.name());
        assert_eq!(row["meta"]["queue"], queues - 1);
    }
    read.signal(Signal::INT);
    assert_eq!(read.wait().exits(0).stdout, "");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let site = Site::new();
    site.create_topic("empty", 1);
    site.produce(Message::new("orders", "x"));
    for words in [READ, "read --topic empty --follow", "topic list", "doctor"] {
        let mut running = site.rktmq(words).spawn();
        drop(running.child.stdout.take());
        let stderr = running.wait().exits(0).stderr;
        assert!(stderr.is_empty() || stderr.starts_with("faults: 0"), "{words}: {stderr}");
    }
}

#[test]
fn a_dead_broker_fails_the_read_and_spares_the_others() {
    let site = Site::with(Cluster::builder());
    site.produce(Message::new("orders", "kept").queue(Queue::new("broker-b", 0)));
    site.broker(0).script(|_| Some(Fault::disconnect()));
    let ended = site.rktmq(READ).run().exits(1).says("cannot read from broker-a");
    assert_eq!(ended.column("body"), ["kept"]);
    site.rktmq("read --topic absent").run().exits(1).says("does not exist");
}

#[test]
fn queues_that_may_not_be_read_fail_the_read_and_spare_the_others() {
    let site = Site::with(Cluster::builder());
    site.produce(Message::new("orders", "kept").queue(Queue::new("broker-b", 0)));
    let name_server = &site.name_servers()[0];
    let mut route = name_server.route("orders").unwrap();
    for (perm, write_queues, problem) in [
        (perm::WRITE, 1, "cannot read from broker-a: no read permission"),
        (perm::WRITE | perm::READ, 2, "cannot read all of broker-a"),
    ] {
        let data = route.queues.iter_mut().find(|data| data.broker_name == "broker-a").unwrap();
        (data.perm, data.write_queues) = (perm, write_queues);
        name_server.set_route("orders", Some(route.clone()));
        assert_eq!(site.rktmq(READ).run().exits(1).says(problem).column("body"), ["kept"]);
    }
}
