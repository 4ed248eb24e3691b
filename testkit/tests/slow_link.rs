//! The slow link's bandwidth, round trip and buffer.

use std::time::Duration;

use rktmq_testkit::protocol::header::GetClusterInfo;
use rktmq_testkit::{Cluster, Frame, SlowLink, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

const ROUND_TRIP: Duration = Duration::from_millis(40);

/// A request that a broker answers, of a little over `bytes`.
fn request(bytes: usize) -> Vec<u8> {
    let frame = Frame { body: vec![0; bytes].into(), ..Frame::request(&GetClusterInfo {}) };
    let mut wire = bytes::BytesMut::new();
    frame.encode(&mut wire).unwrap();
    wire.into()
}

/// The milliseconds until the write ends, and until the answer begins.
async fn upload(link: &SlowLink, cluster: &Cluster, broker: usize, bytes: usize) -> (u128, u128) {
    let mut stream = link.connect(&cluster.broker(broker).address()).await.unwrap();
    let start = Instant::now();
    stream.write_all(&request(bytes)).await.unwrap();
    let written = start.elapsed().as_millis();
    stream.read_u8().await.unwrap();
    (written, start.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn an_answer_takes_the_upload_and_one_round_trip() {
    let cluster = Cluster::builder().in_memory().start().await.unwrap();
    for (bandwidth, expected) in [(100_000, 10_040), (1_000_000, 1040), (100_000_000, 50)] {
        let link = SlowLink::new(cluster.transport(), bandwidth, ROUND_TRIP);
        let (_, answered) = upload(&link, &cluster, 0, 1_000_000).await;
        assert!((expected..expected + 10).contains(&answered), "{bandwidth}: {answered} ms");
        assert!((1_000_000..1_000_200).contains(&link.uploaded()));
    }
}

#[tokio::test(start_paused = true)]
async fn connections_share_the_bandwidth_evenly() {
    let cluster = Cluster::builder().in_memory().start().await.unwrap();
    let link = SlowLink::new(cluster.transport(), 1_000_000, ROUND_TRIP);
    let (a, b) =
        tokio::join!(upload(&link, &cluster, 0, 1_000_000), upload(&link, &cluster, 1, 1_000_000));
    assert!([a.1, b.1].iter().all(|answered| (2020..2050).contains(answered)), "{a:?} {b:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_buffer_ends_the_write_before_the_upload() {
    let cluster = Cluster::builder().in_memory().start().await.unwrap();
    let link = SlowLink::new(cluster.transport(), 1_000_000, ROUND_TRIP);
    assert!(upload(&link, &cluster, 0, 1_000_000).await.0 > 900);
    let (written, answered) = upload(&link.buffer(4 << 20), &cluster, 0, 1_000_000).await;
    assert!(written == 0 && answered >= 1040, "{written} and {answered} ms");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_stops_reading_stops_the_writer() {
    let cluster = Cluster::builder().in_memory().start().await.unwrap();
    let link = SlowLink::new(cluster.transport(), 1_000_000, ROUND_TRIP);
    cluster.broker(0).freeze();
    let mut stream = link.connect(&cluster.broker(0).address()).await.unwrap();
    let requests = request(1000).repeat(1000);
    assert!(timeout(Duration::from_secs(60), stream.write_all(&requests)).await.is_err());
}
