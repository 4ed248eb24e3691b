//! Deadlines, and every way in which a connection ends.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};

use crate::*;

#[tokio::test(start_paused = true)]
async fn a_refused_dial_fails_its_calls_at_once_and_the_next_dials_again() {
    let (mut rig, start) = (Rig::new(()), Instant::now());
    let calls = [rig.call(request("a"), 9), rig.call(request("b").oneway(), 9)];
    drop(rig.dial().await);
    for answer in join_all(calls).await {
        assert_eq!(failure(answer), (ErrorKind::Connect, false));
    }
    assert_eq!(start.elapsed(), secs(0));
    rig.connect().await;
}

#[tokio::test(start_paused = true)]
async fn a_hung_dial_ends_at_the_deadline_or_the_connect_timeout() {
    let (mut rig, start) = (Rig::new(()), Instant::now());
    let (patient, hasty) = (rig.call(request("a"), 9), rig.call(request("b"), 1));
    let dial = rig.dial().await;
    assert_eq!((failure(hasty.await), start.elapsed()), ((ErrorKind::Connect, false), secs(1)));
    assert_eq!((failure(patient.await), start.elapsed()), ((ErrorKind::Connect, false), secs(3)));
    assert!(dial.is_closed());
}

#[tokio::test(start_paused = true)]
async fn deadlines_cover_reading_and_writing_to_a_server_that_does_neither() {
    let (mut rig, start) = (Rig::new(()), Instant::now());
    let (written, stuck) = (rig.call(request("a"), 1), rig.call(large_request().oneway(), 5));
    let (hasty, patient) = (rig.call(request("b"), 1), rig.call(request("c"), 60));
    let _peer = rig.accept().await;
    for (call, expected, seconds) in [
        (written, (ErrorKind::Timeout, true), 1),
        (hasty, (ErrorKind::Timeout, false), 1),
        (stuck, (ErrorKind::Timeout, true), 5),
    ] {
        assert_eq!((failure(call.await), start.elapsed()), (expected, secs(seconds)));
    }
    // The stall is known by now, so the call that has not been sent gets a new connection.
    echo_next(&mut rig.accept().await).await;
    assert_eq!(patient.await.unwrap().body, "c");
}

/// Always has another stray answer to read, and yields only as a socket does, by tokio's budget.
struct Flood(bytes::BytesMut);

impl AsyncRead for Flood {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        buffer.put_slice(&self.0);
        Poll::Ready(Ok(()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_stops_talking_holds_up_neither_writes_nor_deadlines() {
    let (mut rig, mut stray) = (Rig::new(()), bytes::BytesMut::new());
    echo(&request("")).encode(&mut stray).unwrap();
    let calls = [request("a").oneway(), request("b")].map(|frame| tokio::spawn(rig.call(frame, 1)));
    let stream = tokio::io::join(Flood(stray), tokio::io::sink());
    assert!(rig.dial().await.send(Box::new(stream)).is_ok());
    for _ in 0..20 {
        tokio::time::advance(secs(1) / 10).await;
    }
    assert!(calls.iter().all(|call| call.is_finished()));
    let [oneway, unanswered] = calls;
    assert!(oneway.await.unwrap().is_ok());
    assert_eq!(failure(unanswered.await.unwrap()), (ErrorKind::Timeout, true));
}

#[tokio::test(start_paused = true)]
async fn a_close_or_a_bad_frame_fails_all_waiters_at_once_and_keeps_earlier_answers() {
    let mut rig = Rig::new(());
    for (last_words, stays_open, cause) in [
        (&b""[..], false, "the server closed it"),
        (b"\0\0\0\x20half a frame", false, "the server closed it"),
        (b"HTTP/1.1 400 Bad Request\r\n", true, "is the peer RocketMQ"),
        (b"\x01\0\0\0", true, "16 MiB"),
        (b"\0\0\0\x06\0\0\0\x02{]", true, "JSON header"),
    ] {
        let start = Instant::now();
        let mut calls: Vec<_> = (0..101).map(|_| rig.call(request("a"), 60)).collect();
        let mut peer = rig.accept().await;
        echo_next(&mut peer).await;
        peer.get_mut().write_all(last_words).await.unwrap();
        let _peer = stays_open.then_some(peer);
        assert!(calls.remove(0).await.is_ok());
        for answer in join_all(calls).await {
            assert!(answer.as_ref().is_err_and(|e| e.to_string().contains(cause)), "{answer:?}");
            assert_eq!(failure(answer), (ErrorKind::Closed, true));
        }
        assert_eq!(start.elapsed(), secs(0));
    }
}

/// The server reads at random, says GO_AWAY or hangs up at random, and in the end reads all.
#[tokio::test(start_paused = true)]
async fn a_call_reported_as_not_sent_never_reaches_the_server() {
    let mut kinds = BTreeSet::new();
    for seed in 0..60 {
        let (mut rig, mut rng) = (Rig::new(()), fastrand::Rng::with_seed(seed));
        let calls = (0..40).map(|version| {
            let mut frame = request(vec![0; rng.choice([10, 5000, 40_000]).unwrap()]);
            (frame.version.0, frame.flag) = (version, rng.choice([0, 2]).unwrap());
            rig.call(frame, rng.u64(..8))
        });
        let calls = tokio::spawn(join_all(calls.collect::<Vec<_>>()));
        let (mut peer, mut arrived) = (rig.accept().await, BTreeSet::new());
        while let Some(Ok(request)) = peer.next().await {
            assert!(arrived.insert(request.version.0), "seed {seed} sent one twice");
            match rng.u8(..30) {
                0 => drop(peer.get_mut().shutdown().await),
                1 => drop(peer.send(request.response(ResponseCode::GO_AWAY, &())).await),
                2..10 => sleep(Duration::from_millis(rng.u64(..3000))).await,
                _ => drop(peer.send(request.response(ResponseCode::SUCCESS, &())).await),
            }
        }
        for (number, answer) in (0..).zip(calls.await.unwrap()) {
            let outcome = answer.map(drop).map_err(|error| (error.kind(), error.maybe_sent()));
            match outcome {
                Ok(()) => assert!(arrived.contains(&number), "seed {seed}"),
                Err((_, maybe)) => assert!(maybe || !arrived.contains(&number), "seed {seed}"),
            }
            kinds.insert(format!("{outcome:?}"));
        }
    }
    for kind in ["Timeout, true", "Timeout, false", "Closed, true", "Connect, false"] {
        assert!(kinds.contains(&format!("Err(({kind}))")), "no {kind} in {kinds:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_is_replaced_but_may_still_answer() {
    let mut rig = Rig::new(());
    let mut old = rig.connect().await;
    let (slow, lost) = (rig.call(request("slow"), 9), rig.call(request("lost"), 3));
    assert_eq!(failure(lost.await), (ErrorKind::Timeout, true));
    let _new = rig.connect().await;
    echo_next(&mut old).await;
    assert_eq!(slow.await.unwrap().body, "slow");
    read(&mut old).await;
    assert!(old.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn one_unanswered_call_does_not_cost_a_working_connection() {
    let mut rig = Rig::new(());
    let mut peer = rig.connect().await;
    let (answered, lost) = (rig.call(request("a"), 3), rig.call(request("b"), 3));
    echo_next(&mut peer).await;
    assert!(answered.await.is_ok() && lost.await.is_err());
    assert!(rig.pool.is_open(&server()));
}

#[tokio::test(start_paused = true)]
async fn after_go_away_or_a_disconnect_the_old_connection_drains_beside_a_new_one() {
    for go_away in [true, false] {
        let mut rig = Rig::new(());
        let mut old = rig.connect().await;
        let in_flight = rig.call(request("in flight"), 9);
        let held = read(&mut old).await;
        if go_away {
            let refused = rig.call(request("refused"), 9);
            let response = read(&mut old).await.response(ResponseCode::GO_AWAY, &());
            old.send(response).await.unwrap();
            assert_eq!(refused.await.unwrap().response_code(), ResponseCode::GO_AWAY);
        } else {
            rig.pool.disconnect(&server());
        }
        let _new = rig.connect().await;
        old.send(echo(&held)).await.unwrap();
        assert_eq!(in_flight.await.unwrap().body, "in flight");
        let drained = Instant::now();
        assert!(old.next().await.is_none() && drained.elapsed().is_zero());
    }
}

#[tokio::test(start_paused = true)]
async fn an_unused_connection_closes_before_a_server_would_close_it() {
    let mut rig = Rig::new(());
    let mut peer = rig.connect().await;
    sleep(secs(100)).await;
    rig.call(request("keeps it").oneway(), 1).await.unwrap();
    let last_used = Instant::now();
    read(&mut peer).await;
    assert!(peer.next().await.is_none());
    assert!((secs(100)..secs(120)).contains(&last_used.elapsed()));
    assert_eq!(tasks(), 0);

    // A long poll outlasts that.
    let mut peer = rig.connect().await;
    let long_poll = rig.call(request("long"), 300);
    sleep(secs(200)).await;
    echo_next(&mut peer).await;
    assert!(long_poll.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn closing_or_dropping_the_pool_fails_its_calls_and_leaves_no_task() {
    for close in [true, false] {
        let mut rig = Rig::new(());
        let mut peer = rig.connect().await;
        let pending = rig.call(request("a"), 60);
        read(&mut peer).await;
        let dialling =
            rig.pool.call(&Address::new("other", 1), request("b"), Instant::now() + secs(60));
        let _hung = rig.dial().await;
        assert_eq!(tasks(), 2);
        if close {
            rig.pool.close().await;
            assert_eq!(failure(rig.call(request("c"), 60).await), (ErrorKind::Closed, false));
            rig.pool.close().await;
        } else {
            drop(rig);
            settle().await;
        }
        assert_eq!(tasks(), 0);
        assert_eq!(failure(pending.await), (ErrorKind::Closed, true));
        assert_eq!(dialling.await.unwrap_err().kind(), ErrorKind::Closed);
        assert!(peer.next().await.is_none());
    }
}
