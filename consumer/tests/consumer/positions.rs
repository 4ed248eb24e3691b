//! Where a queue stands when the numbers that brokers give have lost their meaning.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rktmq_consumer::{ConsumerBuilder, Event, Filter, Order, ResetCause, Start};
use rktmq_testkit::protocol::consumer::CommitOffset;
use rktmq_testkit::{Fault, Frame, Message, RequestCode, ResponseCode};
use tokio::time::sleep;

use crate::rig::*;

fn latest(consumer: ConsumerBuilder) -> ConsumerBuilder {
    consumer.subscribe(TOPIC, Filter::all()).start(Start::Latest)
}

fn commit_in(request: &Frame) -> Option<CommitOffset> {
    let is_commit = request.request_code() == RequestCode::UPDATE_CONSUMER_OFFSET;
    request.parse().ok().filter(|commit: &CommitOffset| is_commit && commit.topic == TOPIC)
}

fn expired(member: &Member) -> Vec<i64> {
    let events = member.events.all().into_iter();
    let ranges = events.filter_map(|event| match event {
        Event::Expired { offsets, .. } => Some(offsets),
        _ => None,
    });
    ranges.flatten().collect()
}

/// The new topic gets fewer messages than the old one had, as many, and more.
#[tokio::test(start_paused = true)]
async fn a_topic_that_is_made_again_is_read_from_its_beginning() {
    for version in VERSIONS {
        for has_pulled in [false, true] {
            for gone_for in [0, 45, 1200] {
                for count in [10, 20, 60] {
                    let rig = Rig::start(masters(1, 1).version(version)).await;
                    rig.put(0..20);
                    if !has_pulled {
                        rig.group.set_offset(rig.queue(0), 20);
                    }
                    let member = rig.member_with("a", |it| it.order(Order::Queue)).await;
                    assert_eq!(member.drain().await.len(), if has_pulled { 20 } else { 0 });

                    rig.cluster.broker(0).delete_topic(TOPIC);
                    sleep(secs(gone_for)).await;
                    rig.cluster.create_topic(TOPIC, 1);
                    rig.put(100..100 + count);
                    let case = format!("{version}, {has_pulled}, {gone_for} s, {count}");
                    assert_eq!(member.drain_for(secs(60)).await, range(100..100 + count), "{case}");
                    assert_eq!(rig.offset(), Some(count.into()), "{case}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_made_again_on_one_broker_is_read_from_its_beginning() {
    for version in VERSIONS {
        let rig = Rig::start(masters(2, 1).version(version)).await;
        rig.put(0..40);
        let member = rig.member("a").await;
        assert_eq!(member.drain().await.len(), 40);
        rig.cluster.broker(1).delete_topic(TOPIC);
        sleep(secs(120)).await;
        assert_eq!(member.queues().await, [rig.queue(0).clone()]);

        rig.cluster.broker(1).create_topic(TOPIC, 1);
        rig.put(100..160);
        assert_eq!(sorted(member.drain_for(secs(60)).await), range(100..160));
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_closes_before_it_has_noticed_a_new_topic_hides_nothing() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        rig.put(0..20);
        let member = rig.member("a").await;
        let unsettled = member.take().await;
        rig.cluster.broker(0).delete_topic(TOPIC);
        rig.cluster.create_topic(TOPIC, 1);
        rig.put(100..120);
        ack_all(unsettled);
        member.close().await.unwrap();
        assert_eq!(rig.member("b").await.drain().await, range(100..120));
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_whose_messages_had_all_expired_is_told_from_its_successor() {
    let rig = Rig::single().await;
    rig.put(0..20);
    rig.group.set_offset(rig.queue(0), 20);
    rig.queues[0].expire_before(20);
    let member = rig.member("a").await;
    assert!(member.drain_for(secs(60)).await.is_empty());
    rig.cluster.broker(0).delete_topic(TOPIC);
    rig.cluster.create_topic(TOPIC, 1);
    rig.put(100..130);
    assert_eq!(member.drain_for(secs(60)).await, range(100..130));
}

#[tokio::test(start_paused = true)]
async fn a_stored_offset_past_the_end_hides_no_message() {
    let rig = Rig::single().await;
    rig.put(0..5);
    rig.group.set_offset(rig.queue(0), 20);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(0..5));
    assert!(member.saw(|event| matches!(event, Event::Reset { cause: ResetCause::Truncated, .. })));
}

#[tokio::test(start_paused = true)]
async fn a_lost_tail_is_noticed_under_a_filter_that_rejected_all_of_it() {
    for rejected in [10, 9000] {
        let rig = Rig::single().await;
        rig.queues[0].put(numbered(0).tag("paid"));
        rig.put(1..rejected);
        let member = rig.join("a", |it| it.subscribe(TOPIC, Filter::tags(["paid"]))).await.unwrap();
        assert_eq!(member.drain().await, [0]);
        assert_eq!(rig.offset(), Some(rejected.into()));

        rig.cluster.broker(0).disconnect();
        rig.queues[0].truncate(i64::from(rejected) - 5);
        for number in 10_000..10_008 {
            rig.queues[0].put(numbered(number).tag("paid"));
        }
        assert_eq!(member.drain().await, range(10_000..10_008));
    }
}

#[tokio::test(start_paused = true)]
async fn members_that_start_together_skip_all_history() {
    for cluster in [masters(2, 4), masters(2, 4).version(VERSIONS[0]), masters(2, 4).proxy()] {
        for seed in 0..20 {
            let rig = Rig::start(cluster.clone()).await;
            rig.put(0..80);
            let mut random = fastrand::Rng::with_seed(seed);
            for server in rig.servers() {
                let mut random = random.fork();
                server.script(move |request| {
                    let slowest = if commit_in(request).is_some() { 200 } else { 5 };
                    Some(Fault::reorder(ms(random.u64(..slowest))))
                });
            }
            let start = async |id, wait| {
                sleep(ms(wait)).await;
                rig.join(id, latest).await.unwrap()
            };
            let (a, b, c) = tokio::join!(
                start("a", 0),
                start("b", random.u64(..99)),
                start("c", random.u64(..99))
            );
            rig.put(100..108);
            let (a, b, c) = tokio::join!(a.drain(), b.drain(), c.drain());
            assert_eq!(sorted([a, b, c].concat()), range(100..108), "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_that_one_broker_refused_is_finished_by_the_next() {
    for version in VERSIONS {
        // The broker refuses from its first commit on, or from a later one.
        for accepted in 0..4 {
            let rig = Rig::start(masters(2, 2).version(version)).await;
            rig.put(0..40);
            let faults = [vec![Fault::none(); accepted], vec![Fault::busy(); 9]].concat();
            rig.cluster.broker(1).fail_requests(RequestCode::UPDATE_CONSUMER_OFFSET, faults);
            let first = rig.join("a", latest).await;
            assert!(first.is_err() || accepted >= 2, "the refusal did not fail the build");
            assert!(!rig.group.offsets(TOPIC).is_empty(), "the other broker stored nothing");
            drop(first);
            rig.cluster.broker(1).clear_faults();

            let member = rig.join("b", latest).await.unwrap();
            rig.put(100..104);
            assert_eq!(sorted(member.drain().await), range(100..104));
            assert!(rig.group.offsets(TOPIC).values().all(|&offset| offset == 11));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_queue_gets_a_stored_offset_on_every_version() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        let _member = rig.member("a").await;
        within(secs(2), || rig.offset() == Some(0)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_commit_that_the_broker_forgets_is_made_again() {
    let rig = Rig::single().await;
    rig.put(0..5);
    // Of the first commits that arrive together, a broker may keep only another queue's.
    let first_at = std::sync::OnceLock::new();
    rig.cluster.broker(0).script(move |request| {
        commit_in(request)?;
        let is_early = first_at.get_or_init(tokio::time::Instant::now).elapsed() < ms(20);
        is_early.then(|| Fault::answer(ResponseCode::SUCCESS, "", &()))
    });
    let member = rig.member("a").await;
    for number in 0..5 {
        assert_eq!(member.next_number().await, number);
    }
    member.close().await.unwrap();
    assert_eq!(rig.offset(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_the_last_owners_poll_has_swallowed_takes_effect() {
    for is_busy in [false, true] {
        let rig = Rig::single().await;
        rig.put(0..10);
        let old = rig.member("a").await;
        assert_eq!(old.drain().await, range(0..10));
        old.close().await.unwrap();
        let new = rig.member("b").await;
        sleep(secs(8)).await;

        // The old owner's poll has waited longer, so it is served first, and hears of the reset.
        rig.group.reset_queue(rig.queue(0), 4);
        if is_busy {
            rig.put(10..11);
        }
        let again = new.drain_for(secs(40)).await;
        assert!(again.ends_with(&range(4..10 + u32::from(is_busy))), "{again:?}");
        let is_reset = |event: &&Event| matches!(event, Event::Reset { offset: 4, .. });
        assert_eq!(new.events.all().iter().filter(is_reset).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_queue_soon_commits_without_looking_for_a_reset_first() {
    let rig = Rig::single().await;
    let member = rig.member("a").await;
    let looks = || rig.cluster.broker(0).requests_of(RequestCode::QUERY_CONSUMER_OFFSET).len();
    let mut counts = Vec::new();
    for number in 0..100 {
        rig.put(number..number + 1);
        assert_eq!(member.next_number().await, number);
        sleep(ms(100)).await;
        counts.push(looks());
    }
    assert!(counts[10] > counts[2], "no commit was preceded by a look");
    assert_eq!((counts[99], rig.offset()), (counts[20], Some(100)));
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_has_wholly_expired_on_4_9_is_reported() {
    for stored in [0, 10] {
        let rig = Rig::start(masters(1, 1).version(VERSIONS[0]).topic("refunds", 1)).await;
        rig.put(0..1000);
        rig.cluster.put(Message::new("refunds", "7777"));
        rig.group.set_offset(rig.queue(0), stored);
        rig.queues[0].expire_before(1000);
        assert_eq!(rig.queues[0].bounds(), (0, 1000), "the broker has noticed");
        rig.put(1000..1003);

        let member = rig.member("a").await;
        assert_eq!(member.drain().await, range(1000..1003));
        assert_eq!(expired(&member), Vec::from_iter(stored..1000));
        assert!(rig.group.dead_letters().is_empty());
    }
}

/// The broker stays in the route, leaves it for a moment, and leaves it for long.
#[tokio::test(start_paused = true)]
async fn a_broker_that_has_forgotten_the_last_commits_causes_no_repeat() {
    for order in [Order::None, Order::Key] {
        for down_for in [0, 10, 100] {
            let rig = Rig::start(masters(2, 1)).await;
            rig.put(0..100);
            let member = rig.member_with("a", |it| it.order(order.clone())).await;
            assert_eq!(member.drain().await.len(), 100);
            rig.cluster.broker(0).stop();
            rig.group.set_offset(rig.queue(0), 7);
            sleep(secs(down_for)).await;
            rig.cluster.broker(0).restart().unwrap();
            rig.put(100..104);
            assert_eq!(sorted(member.drain_for(secs(20)).await), range(100..104), "{down_for} s");
            assert_eq!(rig.offset(), Some(52));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_comes_back_from_another_member_starts_at_the_stored_offset() {
    let rig = Rig::single().await;
    rig.put(0..10);
    let member = rig.member("b").await;
    assert_eq!(member.drain().await, range(0..10));
    let visitor = rig.member("a").await;
    sleep(secs(1)).await;
    visitor.pause();
    visitor.seek(rig.queue(0), 3).await.unwrap();
    visitor.close().await.unwrap();
    assert_eq!(member.drain().await, range(3..10));
}

#[tokio::test(start_paused = true)]
async fn a_crash_repeats_only_the_last_moments() {
    let rig = Rig::single().await;
    let crashing = rig.member("a").await;
    for number in 0..150 {
        rig.put(number..number + 1);
        assert_eq!(crashing.next_number().await, number);
        sleep(ms(10)).await;
    }
    crashing.cut_off();
    assert!(rig.member("b").await.drain().await.len() <= 1);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_committed_into_a_topic_that_is_gone() {
    let rig = Rig::start(masters(1, 1).version(VERSIONS[0])).await;
    rig.put(0..20);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(0..20));
    rig.cluster.broker(0).delete_topic(TOPIC);
    let has_committed = Arc::new(AtomicBool::new(false));
    let noted = has_committed.clone();
    rig.cluster.broker(0).script(move |request| {
        noted.fetch_or(commit_in(request).is_some(), Ordering::Relaxed);
        None
    });
    sleep(secs(60)).await;
    member.assert_reported("cannot read topic orders");
    member.close().await.unwrap();
    assert!(!has_committed.load(Ordering::Relaxed));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_takes_a_queue_while_its_topic_is_gone_reads_all_of_the_next() {
    let rig = Rig::start(masters(1, 1).version(VERSIONS[0])).await;
    rig.put(0..20);
    let old = rig.member("a").await;
    let heir = rig.member("b").await;
    assert_eq!(old.drain().await, range(0..20));
    rig.cluster.broker(0).delete_topic(TOPIC);
    old.close().await.unwrap();
    sleep(secs(5)).await;
    assert!(heir.saw(|event| matches!(event, Event::Assigned { offset: 20, .. })));

    rig.cluster.create_topic(TOPIC, 1);
    rig.put(100..130);
    assert_eq!(heir.drain_for(secs(30)).await, range(100..130));
}

#[tokio::test(start_paused = true)]
async fn a_compaction_that_moves_records_is_no_loss_of_the_log() {
    let rig = Rig::single().await;
    rig.put(0..5);
    let member = rig.member("a").await;
    let unsettled = member.take().await;
    assert_ne!(unsettled[4].commit_log_offset, 4);
    rig.cluster.broker(0).use_compaction(TOPIC);
    assert!(member.drain_for(secs(60)).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_static_topics_other_stored_offset_is_no_reset() {
    let rig = Rig::single().await;
    rig.make_static();
    rig.put(0..10);
    let member = rig.member("a").await;
    assert_eq!(member.drain().await, range(0..10));
    // After a queue has moved, a broker answers with the offset of its newest part.
    rig.group.set_offset(rig.queue(0), 3);
    rig.put(10..11);
    assert_eq!(member.drain_for(secs(30)).await, [10]);
}
