//! Requests on a connection that works.

use futures_util::future::join_all;
use rktmq_remoting::protocol::Encoding;
use rktmq_remoting::{ServerRequest, Tcp};

use crate::*;

#[tokio::test(start_paused = true)]
async fn calls_share_one_dial_go_out_in_order_and_take_answers_in_any() {
    let mut rig = Rig::new(());
    // Bodies on both sides of the size from which they are no longer copied.
    let body = |n: usize| vec![n as u8; n * 400];
    let calls: Vec<_> = (0..100).map(|n| rig.call(request(body(n)), 1)).collect();
    let mut peer = rig.accept().await;
    let requests: Vec<Frame> = peer.by_ref().take(100).map(Result::unwrap).collect().await;
    for (n, request) in requests.iter().enumerate().rev() {
        assert!(request.body == body(n));
        let encoding = [Encoding::Json, Encoding::Binary][n % 2];
        peer.send(Frame { encoding, ..echo(request) }).await.unwrap();
    }
    for (n, answer) in join_all(calls).await.into_iter().enumerate() {
        assert!(answer.unwrap().body == body(n));
    }
    assert!(rig.dials.is_empty());

    drop(rig.pool.call(
        &Address::new("mq.test", 10921),
        request("other"),
        Instant::now() + secs(1),
    ));
    assert_eq!(read(&mut rig.accept().await).await.body, "other");
}

#[tokio::test(start_paused = true)]
async fn a_one_way_call_ends_once_it_is_written_and_not_before() {
    let mut rig = Rig::new(());
    let call = tokio::spawn(rig.call(large_request().oneway(), 9));
    let mut peer = rig.accept().await;
    sleep(secs(1)).await;
    assert!(!call.is_finished());
    assert!(read(&mut peer).await.is_oneway());
    assert_eq!(call.await.unwrap().unwrap().response_code(), ResponseCode::SUCCESS);
}

/// Echoes requests a second later, from another task.
struct Polite;

impl Handler for Polite {
    fn request(&self, request: ServerRequest) {
        assert_eq!(request.from, server());
        tokio::spawn(async move {
            sleep(secs(1)).await;
            request.respond(echo(&request.frame));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_from_the_server_is_no_answer_even_under_the_same_opaque() {
    let mut rig = Rig::new(Polite);
    let call = rig.call(request("ours"), 9);
    let mut peer = rig.accept().await;
    let ours = read(&mut peer).await;
    for theirs in [request("notice").oneway(), request("theirs")] {
        peer.send(Frame { opaque: ours.opaque, ..theirs }).await.unwrap();
    }
    let answer = read(&mut peer).await;
    assert!(answer.is_response() && answer.opaque == ours.opaque && answer.body == "theirs");
    peer.send(echo(&ours)).await.unwrap();
    assert_eq!(call.await.unwrap().body, "ours");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_goes_out_whole() {
    let mut rig = Rig::new(());
    let cancelled = rig.call(large_request(), 9);
    let mut peer = rig.accept().await;
    assert!(tokio::time::timeout(secs(1), cancelled).await.is_err());
    let next = rig.call(request("next"), 9);
    assert!(echo_next(&mut peer).await.body == large_request().body);
    echo_next(&mut peer).await;
    assert_eq!(next.await.unwrap().body, "next");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_times_out_half_written_is_finished_and_its_late_answer_dropped() {
    let mut rig = Rig::new(());
    let (late, next) = (rig.call(large_request(), 1), rig.call(request("next"), 9));
    let mut peer = rig.accept().await;
    assert_eq!(failure(late.await), (ErrorKind::Timeout, true));
    assert!(echo_next(&mut peer).await.body == large_request().body);
    echo_next(&mut peer).await;
    assert_eq!(next.await.unwrap().body, "next");
}

#[tokio::test(start_paused = true)]
async fn answers_arrive_while_the_server_reads_no_more() {
    let mut rig = Rig::new(());
    let (first, _stuck) = (rig.call(request("first"), 1), rig.call(large_request(), 9));
    let mut peer = rig.accept().await;
    echo_next(&mut peer).await;
    assert_eq!(first.await.unwrap().body, "first");
}

#[tokio::test(start_paused = true)]
async fn an_oversize_request_fails_alone() {
    let mut rig = Rig::new(());
    let oversize = rig.call(request(vec![0; Frame::MAX_BYTES]), 1);
    rig.connect().await;
    assert_eq!(failure(oversize.await), (ErrorKind::Invalid, false));
}

#[tokio::test]
async fn tcp_carries_a_large_frame_to_a_host_name_or_to_its_record() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (ip, port) = listener.local_addr().map(|at| (at.ip(), at.port())).unwrap();
    assert!(Tcp.resolve("localhost").await.unwrap().contains(&ip));
    let pool = Pool::new(Arc::new(Tcp), Arc::new(()), secs(60));
    for address in [Address::new("localhost", port), Address::new("mq.test", port).resolved_to(ip)]
    {
        let call = pool.call(&address, request(vec![7; 4 << 20]), Instant::now() + secs(60));
        let mut peer = Framed::new(listener.accept().await.unwrap().0, Codec);
        let request = peer.next().await.unwrap().unwrap();
        peer.send(echo(&request)).await.unwrap();
        assert!(call.await.unwrap().body == vec![7; 4 << 20]);
    }
}
