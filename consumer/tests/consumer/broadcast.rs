//! Every member reads everything, and keeps its own offsets.

use rktmq_consumer::{BoxError, ErrorKind, FileOffsets, Filter, MemoryOffsets, OffsetStore};
use rktmq_consumer::{Start, TopicQueue, async_trait};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn each_member_gets_every_message_and_retries_only_for_itself() {
    let rig = Rig::start(masters(2, 1)).await;
    rig.put(0..6);
    let a = rig.member_with("a", |consumer| consumer.broadcast(MemoryOffsets::default())).await;
    let b = rig.member_with("b", |consumer| consumer.broadcast(MemoryOffsets::default())).await;
    a.next().await.retry();
    assert_eq!(sorted(a.drain().await), range(0..6));
    assert_eq!(sorted(b.drain().await), range(0..6));
    assert!(rig.group.commits().is_empty() && rig.group.retries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_file_keeps_the_offsets_over_a_restart() {
    let (rig, folder) = (Rig::start(masters(1, 3)).await, tempfile::tempdir().unwrap());
    let path = folder.path().join("offsets.json");
    let start = || {
        let store = FileOffsets::new(&path);
        rig.join("a", |it| it.subscribe(TOPIC, Filter::all()).start(Start::Latest).broadcast(store))
    };
    rig.put(0..5);
    let member = start().await.unwrap();
    let second = start().await.err().unwrap();
    assert!(second.to_string().contains("another consumer uses this file"), "{second}");
    rig.put(5..10);
    assert_eq!(sorted(member.drain().await), range(5..10));
    member.close().await.unwrap();

    rig.put(10..15);
    let member = start().await.unwrap();
    assert_eq!(sorted(member.drain().await), range(10..15));
    member.close().await.unwrap();

    std::fs::write(&path, "half a file").unwrap();
    let broken =
        rig.join("a", |it| it.subscribe(TOPIC, Filter::all()).broadcast(FileOffsets::new(&path)));
    assert_eq!(broken.await.err().unwrap().kind(), ErrorKind::OffsetStore);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_vanishes_for_a_while_keeps_its_offset() {
    let rig = Rig::start(masters(2, 1)).await;
    let store = MemoryOffsets::default();
    let member =
        rig.member_with("a", |consumer| consumer.start(Start::Latest).broadcast(store)).await;
    rig.put(0..2);
    assert_eq!(sorted(member.drain().await), [0, 1]);
    rig.cluster.broker(1).unregister();
    sleep(secs(80)).await;
    assert_eq!(member.queues().await.len(), 1);
    rig.put(3..4);
    rig.cluster.broker(1).register();
    sleep(secs(40)).await;
    assert_eq!(member.drain().await, [3]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_is_reported() {
    struct ReadOnly;

    #[async_trait]
    impl OffsetStore for ReadOnly {
        async fn load(&self, _: &TopicQueue) -> Result<Option<i64>, BoxError> {
            Ok(Some(1))
        }

        async fn save(&self, _: &TopicQueue, _: i64) -> Result<(), BoxError> {
            Err("the disk is read-only".into())
        }
    }

    let rig = Rig::single().await;
    rig.put(0..3);
    let member = rig.member_with("a", |consumer| consumer.broadcast(ReadOnly)).await;
    assert_eq!(member.drain().await, [1, 2]);
    member.assert_reported("the disk is read-only");
    assert_eq!(member.close().await.unwrap_err().kind(), ErrorKind::OffsetStore);
}

#[tokio::test(start_paused = true)]
async fn offsets_are_saved_while_a_slave_is_read() {
    let rig = Rig::start(masters(1, 1).slaves()).await;
    rig.cluster.slaves()[0].set_slave_reads(true);
    rig.put(0..5);
    let member = rig.member_with("a", |it| it.broadcast(MemoryOffsets::default())).await;
    assert_eq!(member.drain().await, range(0..5));
    member.pause();
    rig.put(5..100);
    rig.cluster.broker(0).stop();
    member.resume();
    assert_eq!(member.drain().await, range(5..100));
    assert_eq!(member.status().await[0].committed, Some(100));
}
