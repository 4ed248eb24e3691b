//! Operators' requests, replies, interceptors, trace, spans and metrics.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn};
use metrics::{Key, KeyName, Metadata, Recorder, SharedString, Unit};
use rktmq_consumer::{Delivered, ErrorKind, Interceptor, Outcome};
use rktmq_producer::Producer;
use rktmq_testkit::protocol::operator::ConsumeResult;
use tokio::time::sleep;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn operators_see_a_members_queues_and_offsets() {
    let rig = Rig::single().await;
    rig.put(0..5);
    let member = rig.member("a").await;
    member.next().await.ack();
    let info = rig.group.running_info("a").await.unwrap();
    let queue = info.queues[rig.queue(0)];
    assert_eq!((queue.commit_offset, queue.buffered_max_offset, queue.buffered_count), (1, 4, 4));
    assert!(info.subscriptions.iter().map(|one| &one.topic).eq(["%RETRY%shipping", TOPIC]));
    let offsets = rig.group.member_offsets("a", TOPIC).await.unwrap().offsets;
    assert_eq!(offsets, [(rig.queue(0).clone(), 1)].into());
}

#[tokio::test(start_paused = true)]
async fn an_operator_can_have_a_message_handled_again() {
    let rig = Rig::single().await;
    let stored = rig.queues[0].put(numbered(7));
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, [7]);
    for result in [ConsumeResult::Success, ConsumeResult::Later] {
        let handle = async {
            let message = member.next().await;
            assert_eq!((number(&message), message.queue()), (7, rig.queue(0)));
            if result == ConsumeResult::Success { message.ack() } else { message.retry() }
        };
        let (report, ()) = tokio::join!(rig.group.consume_directly("a", &stored), handle);
        assert_eq!(report.unwrap().result, result);
    }
    let unheard = rig.group.consume_directly("a", &stored).await.unwrap();
    assert!(unheard.remark.unwrap().contains("in time"));
    assert!(member.take().await.is_empty() && rig.group.retries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_request_gets_its_reply() {
    let rig = Rig::start(masters(2, 1)).await;
    let member = rig.member("a").await;
    let client = rig.client("sender").connect().await.unwrap();
    let producer = Producer::builder(&client, "shop").build().await.unwrap();
    let respond = async {
        let request = member.next().await;
        request.reply("done").await.unwrap();
        request.ack();
    };
    let (reply, ()) = tokio::join!(producer.request(numbered(0), secs(5)), respond);
    assert_eq!(reply.unwrap().body(), "done");

    rig.put(1..2);
    assert_eq!(member.next().await.reply("unasked").await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn interceptors_see_each_delivery_even_after_one_that_panics() {
    struct Broken;
    impl Interceptor for Broken {
        fn on_receive(&self, _: &Delivered<'_>) {
            panic!("a bug");
        }
    }
    struct Noting(Notes<String>);
    impl Interceptor for Noting {
        fn on_receive(&self, delivered: &Delivered<'_>) {
            self.0.push(format!("got {}", delivered.attempt));
        }

        fn on_settle(&self, delivered: &Delivered<'_>, outcome: Outcome, elapsed: Duration) {
            self.0.push(format!("{outcome:?} {} {elapsed:?}", number(delivered.message)));
        }
    }

    let (rig, notes) = (Rig::single().await, Notes::default());
    rig.put(7..8);
    let member =
        rig.member_with("a", |it| it.interceptor(Broken).interceptor(Noting(notes.clone()))).await;
    drop(member.next().await);
    let message = member.next().await;
    sleep(secs(2)).await;
    message.ack();
    assert_eq!(notes.all(), ["got 1", "Retry 7 0ns", "got 2", "Ack 7 2s"]);
}

#[tokio::test(start_paused = true)]
async fn trace_records_have_javas_form_and_are_sent_before_a_close_ends() {
    let rig = Rig::start(masters(1, 1).topic("trace", 1)).await;
    let id = rig.queues[0].put(numbered(0).key("order-7")).id().to_owned();
    let member = rig.member_with("a", |consumer| consumer.trace_to("trace")).await;
    member.next().await.ack();
    member.close().await.unwrap();

    let messages = rig.cluster.messages("trace");
    assert!(messages.iter().all(|message| message.properties().keys().eq([&*id, "order-7"])));
    let text: String = messages.iter().map(|one| std::str::from_utf8(&one.body).unwrap()).collect();
    let records: Vec<Vec<&str>> =
        text.split_terminator('\u{2}').map(|one| one.split('\u{1}').collect()).collect();
    let [before, after] = &records[..] else { panic!("{records:?}") };
    assert_eq!(
        before[..],
        ["SubBefore", before[1], "DefaultRegion", GROUP, after[1], &id, "0", "order-7"]
    );
    assert_eq!(
        after[..],
        ["SubAfter", before[4], &id, "0", "true", "order-7", "0", after[7], GROUP]
    );
}

impl io::Write for Notes<Vec<u8>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes.into());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_runs_in_the_messages_span() {
    let (rig, log) = (Rig::single().await, Notes::<Vec<u8>>::default());
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false);
    let subscriber =
        subscriber.with_span_events(FmtSpan::CLOSE).with_writer(move || writer.clone());
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    let stored = rig.queues[0].put(numbered(0).tag("paid"));
    let member = rig.member("a").await;
    let handler = async |_| {
        tracing::info!("handling");
        Ok(())
    };
    let _ = tokio::time::timeout(secs(1), member.run(1, handler)).await;

    let log = String::from_utf8(log.all().concat()).unwrap();
    let line = log.lines().find(|line| line.ends_with("handling")).unwrap();
    let span = &line[line.find("process{").unwrap()..line.find('}').unwrap()];
    assert!(span.contains(stored.id()) && span.contains("attempt=1") && span.len() < 120, "{span}");
    assert!(log.contains("outcome=\"ack\""));
}

/// Every value that a meter is given, under its name and its labels' values.
#[derive(Default)]
struct Readings(Notes<(String, f64)>);

struct Meter(String, Notes<(String, f64)>);

impl Readings {
    fn meter(&self, key: &Key) -> Arc<Meter> {
        let labels: Vec<&str> = key.labels().map(|label| label.value()).collect();
        Meter(format!("{} {}", key.name(), labels.join(" ")), self.0.clone()).into()
    }

    fn of(&self, meter: &str) -> Vec<f64> {
        let name = format!("rktmq_consumer_{meter}");
        self.0.all().into_iter().filter(|note| note.0 == name).map(|note| note.1).collect()
    }
}

impl Recorder for Readings {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.meter(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.meter(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.meter(key))
    }
}

impl HistogramFn for Meter {
    fn record(&self, value: f64) {
        self.1.push((self.0.clone(), value));
    }
}

impl CounterFn for Meter {
    fn increment(&self, value: u64) {
        self.record(value as f64);
    }

    fn absolute(&self, value: u64) {
        self.record(value as f64);
    }
}

impl GaugeFn for Meter {
    fn increment(&self, value: f64) {
        self.record(value);
    }

    fn decrement(&self, value: f64) {
        self.record(-value);
    }

    fn set(&self, value: f64) {
        self.record(value);
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_count_outcomes_and_follow_the_lag_of_a_paused_queue() {
    let readings = Readings::default();
    let _guard = metrics::set_default_local_recorder(&readings);
    let rig = Rig::single().await;
    rig.put(0..3);
    let member = rig.member("a").await;
    member.next().await.ack();
    sleep(secs(2)).await;
    member.next().await.ack();
    member.next().await.dead_letter();
    sleep(secs(15)).await;
    assert_eq!(readings.of("messages_total shipping orders ack").len(), 2);
    assert_eq!(readings.of("dead_letters_total shipping orders"), [1.0]);
    assert_eq!(readings.of("handle_seconds shipping orders").len(), 3);
    let buffered = readings.of("buffered_bytes shipping");
    assert!(buffered.iter().any(|change| *change > 0.0) && buffered.iter().sum::<f64>() == 0.0);

    member.pause();
    rig.put(3..500);
    sleep(secs(15)).await;
    assert_eq!(readings.of("lag shipping orders broker-a/0").last(), Some(&497.0));
}

#[tokio::test(start_paused = true)]
async fn gauges_tell_a_stuck_message_from_a_backlog_and_a_dead_master_from_no_lag() {
    let readings = Readings::default();
    let _guard = metrics::set_default_local_recorder(&readings);
    let rig = Rig::start(masters(2, 1)).await;
    let member = rig.member_with("a", |it| it.order(rktmq_consumer::Order::Key)).await;
    let last = |gauge: &str| *readings.of(gauge).last().unwrap();
    let unread = || readings.of("unread_queues shipping").iter().sum::<f64>();
    rig.queues[0].put(numbered(0).order_key("stuck"));
    member.next().await.retry_after(secs(3600));
    for number in 1..100 {
        rig.queues[0].put(numbered(number).order_key("healthy"));
    }
    member.drain().await;
    sleep(secs(60)).await;
    assert_eq!(last("lag shipping orders broker-a/0"), 100.0);
    assert_eq!(last("unfinished_messages shipping orders broker-a/0"), 1.0);
    assert!((50.0..65.0).contains(&last("oldest_unfinished_seconds shipping orders broker-a/0")));
    assert_eq!((last("lag shipping orders broker-b/0"), unread()), (0.0, 0.0));

    rig.cluster.broker(1).stop();
    for wait in [15, 3600] {
        sleep(secs(wait)).await;
        assert!(last("lag shipping orders broker-b/0").is_nan() && unread() >= 1.0, "{wait}");
    }
    rig.cluster.broker(1).restart().unwrap();
    sleep(secs(40)).await;
    assert_eq!((last("lag shipping orders broker-b/0"), unread()), (0.0, 0.0));
}
