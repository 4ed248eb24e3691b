//! Skips, and redrives of chosen letters, with a member running.

use std::future::pending;

use rktmq_consumer::{ErrorKind, Group, Order, StoredMessage};
use tokio::time::{sleep, timeout};

use crate::rig::*;

async fn skip(group: &Group, message: &StoredMessage) -> Result<(), rktmq_consumer::Error> {
    group.skip(&group.plan_skip(message.id()).await?).await
}

#[tokio::test(start_paused = true)]
async fn a_skip_cancels_one_handler_and_frees_its_key() {
    let rig = Rig::single().await;
    let member = rig.member_with("a", |it| it.order(Order::Key)).await;
    let keys = ["hung", "hung", "slow", "failing", "failing"];
    let stored: Vec<_> =
        (0..).zip(keys).map(|(n, key)| rig.queues[0].put(numbered(n).order_key(key))).collect();
    let (begun, finished) = (Notes::default(), Notes::default());
    let running = member.run(8, async |message| {
        begun.push(number(&message));
        match number(&message) {
            0 => pending().await,
            2 => sleep(secs(20)).await,
            3 => return Err("broken".into()),
            _ => {}
        }
        finished.push(number(&message));
        Ok(())
    });
    let operating = async {
        sleep(secs(10)).await;
        let group = member.client.group(GROUP);
        let refusal = skip(&group, &stored[1]).await.unwrap_err().to_string();
        assert!(refusal.contains("has not delivered the message yet"), "{refusal}");
        skip(&group, &stored[0]).await.unwrap();
        skip(&group, &stored[3]).await.unwrap();
        assert_eq!(rig.group.dead_letters().len(), 2);
        sleep(secs(120)).await;
        let refusal = skip(&group, &stored[0]).await.unwrap_err().to_string();
        assert!(refusal.contains("has finished that message"), "{refusal}");
        assert_eq!(group.plan_skip("no-such-id").await.unwrap_err().kind(), ErrorKind::Invalid);
        // This waits for every handler.
        timeout(secs(1), member.close()).await.unwrap().unwrap();
    };
    tokio::join!(running, operating);

    assert_eq!(finished.all(), [1, 4, 2]);
    assert_eq!(sorted(begun.all()), [0, 1, 2, 3, 3, 3, 3, 4]);
    let letters = rig.group.dead_letters();
    let facts = letters.iter().map(|it| (number(it), it.reconsume_times, it.dead_reason()));
    let reason = Some("an operator skipped it");
    assert_eq!(facts.collect::<Vec<_>>(), [(0, 1, reason), (3, 4, reason)]);
    assert_eq!(rig.offset(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_late_verdict_on_a_skipped_message_changes_nothing() {
    let rig = Rig::single().await;
    let member = rig.member_with("a", |it| it.order(Order::Queue)).await;
    rig.put(0..2);
    let held = member.next().await;
    skip(&member.client.group(GROUP), &held).await.unwrap();
    held.retry();
    assert_eq!(member.drain_for(secs(120)).await, [1]);
    assert_eq!(rig.group.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn chosen_letters_come_back_once_in_any_order_of_choosing() {
    for version in VERSIONS {
        let rig = Rig::start(masters(1, 1).version(version)).await;
        let member = rig.member("a").await;
        let group = member.client.group(GROUP);
        let redrive = async |numbers: &[u32]| {
            let plan = group.plan_redrive_of(|it| numbers.contains(&number(it))).await.unwrap();
            group.redrive(&plan).await.complete().unwrap();
            // The same plan again finds its letters given back.
            group.redrive(&plan).await.complete().unwrap();
            member.drain_for(secs(5)).await
        };
        for round in [0, 100] {
            for number in round..round + 20 {
                rig.put(number..number + 1);
                member.next().await.dead_letter();
                sleep(secs(1)).await;
            }
            assert_eq!(redrive(&[round + 12, round + 19]).await, [round + 12, round + 19]);
            assert_eq!(redrive(&[round, round + 12]).await, [round]);
            let listed = member.client.groups().await.unwrap().items;
            assert_eq!(listed[0].dead_letters, Some(17));

            let rest = group.plan_redrive().await.unwrap();
            assert_eq!((rest.count(), rest.letters.len()), (17, 17));
            group.redrive(&rest).await.complete().unwrap();
            let expected = (round + 1..round + 19).filter(|number| *number != round + 12);
            assert_eq!(member.drain_for(secs(5)).await, expected.collect::<Vec<_>>());
            assert_eq!(group.plan_redrive().await.unwrap().count(), 0);
        }
        // The queue, its mark and three slots: the second round has used the first one's again.
        let tools = rig.cluster.group("TOOLS_CONSUMER").commits();
        assert_eq!(std::collections::BTreeSet::from_iter(tools.iter().map(|it| &it.0)).len(), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_sees_a_key_in_another_queue_and_a_reversal_among_its_own_letters() {
    use rktmq_consumer::Overtaken::{No, Perhaps};

    let rig = Rig::start(masters(1, 2)).await;
    let member = rig.member("a").await;
    let group = member.client.group(GROUP);
    let verdicts = async || {
        sleep(secs(1)).await;
        let letters = group.plan_redrive().await.unwrap().letters;
        Vec::from_iter(letters.into_iter().map(|letter| letter.overtaken))
    };
    for number in 0..2 {
        rig.queues[0].put(numbered(number).order_key("order-1"));
        member.next().await.dead_letter();
    }
    assert_eq!(verdicts().await, [No, No]);
    let first = group.plan_redrive_of(|letter| number(letter) == 0).await.unwrap();
    group.redrive(&first).await.complete().unwrap();
    member.next().await.dead_letter();
    assert_eq!(verdicts().await, [No, Perhaps]);

    rig.queues[0].put(numbered(2).key("order-2"));
    member.next().await.dead_letter();
    assert_eq!(verdicts().await[2], No);
    rig.queues[1].put(numbered(3).key("order-2"));
    assert_eq!(verdicts().await[2], Perhaps);
}
