use std::time::Duration;

use rktmq_client::{Error, ErrorKind};

use super::*;
use crate::retry::RETRY_PAUSE;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One message for each key, at offsets from 0.
fn backlog(ordered: bool, max_attempts: Option<u32>, keys: &[u64]) -> Backlog {
    let rules = Rules { ordered, retry_in_place: ordered, ack_timeout: TIMEOUT };
    let mut backlog = Backlog::new(0, rules);
    let mut batch = Batch::of((0..).zip(keys.iter().copied()));
    for record in &mut batch.records {
        record.max_attempts = max_attempts.and_then(std::num::NonZeroU32::new);
    }
    backlog.push(batch, 0..keys.len() as i64);
    backlog
}

fn take_all(backlog: &mut Backlog) -> Vec<Taken> {
    std::iter::from_fn(|| backlog.take()).collect()
}

fn offsets(taken: &[Taken]) -> Vec<i64> {
    taken.iter().map(|one| one.batch.records[one.index].message.queue_offset).collect()
}

fn settle(backlog: &mut Backlog, taken: &Taken, outcome: Outcome) {
    backlog.settle(taken.ticket, outcome, None, Instant::now);
}

#[test]
fn a_failed_message_holds_the_offset_until_its_copy_is_stored() {
    let mut backlog = backlog(false, Some(17), &[0, 0]);
    let taken = take_all(&mut backlog);
    settle(&mut backlog, &taken[0], Outcome::Retry);
    settle(&mut backlog, &taken[1], Outcome::Ack);
    let send_back = backlog.next_send_back().unwrap();
    assert_eq!((backlog.offset(), send_back.failure.target), (0, Target::Retry(None)));
    assert!(!backlog.is_idle());
    backlog.stored(&send_back);
    assert_eq!(backlog.offset(), 2);
    assert!(backlog.is_idle());
}

#[test]
fn keys_run_in_parallel_and_each_in_order() {
    let mut backlog = backlog(true, None, &[1, 1, 2, 1, 3]);
    let first = take_all(&mut backlog);
    assert_eq!(offsets(&first), [0, 2, 4]);
    assert!(!backlog.may_deliver());
    settle(&mut backlog, &first[0], Outcome::Ack);
    assert_eq!(offsets(&take_all(&mut backlog)), [1]);
}

#[test]
fn an_ordered_message_is_retried_in_place_and_then_keeps_its_key_until_it_is_a_dead_letter() {
    let mut backlog = backlog(true, Some(2), &[1, 1]);
    let (first, now) = (take_all(&mut backlog), Instant::now());
    backlog.settle(first[0].ticket, Outcome::Retry, None, || now);
    assert_eq!(backlog.end_pauses(now), Some(now + RETRY_PAUSE));
    assert!(backlog.take().is_none());
    assert_eq!(backlog.end_pauses(now + RETRY_PAUSE), None);

    let second = take_all(&mut backlog);
    assert_eq!((offsets(&second), second[0].ticket.attempt), (vec![0], 2));
    settle(&mut backlog, &second[0], Outcome::Retry);
    let send_back = backlog.next_send_back().unwrap();
    assert_eq!(send_back.failure.target, Target::DeadLetters);
    assert!(backlog.take().is_none());
    backlog.stored(&send_back);
    assert_eq!(offsets(&take_all(&mut backlog)), [1]);
}

#[test]
fn the_late_ack_of_an_overdue_delivery_does_not_settle_the_next_one() {
    let mut backlog = backlog(true, None, &[1, 1]);
    let (first, now) = (take_all(&mut backlog), Instant::now());
    assert_eq!(backlog.sweep(now).next_due, Some(now + TIMEOUT));
    assert_eq!(backlog.sweep(now + TIMEOUT).overdue, [0]);
    backlog.end_pauses(now + TIMEOUT + RETRY_PAUSE);
    assert_eq!(offsets(&take_all(&mut backlog)), [0]);
    settle(&mut backlog, &first[0], Outcome::Ack);
    assert!(backlog.take().is_none());
    assert_eq!((backlog.offset(), backlog.unsettled()), (0, 1));
}

#[test]
fn a_drain_delivers_what_was_overtaken_and_nothing_else() {
    let mut backlog = backlog(true, None, &[1, 1, 2, 1, 2]);
    let first = take_all(&mut backlog);
    assert_eq!(offsets(&first), [0, 2]);
    backlog.drain();
    settle(&mut backlog, &first[0], Outcome::Ack);
    settle(&mut backlog, &first[1], Outcome::Ack);
    assert!(backlog.is_idle() && backlog.has_gaps());

    let second = take_all(&mut backlog);
    assert_eq!(offsets(&second), [1]);
    settle(&mut backlog, &second[0], Outcome::Ack);
    assert!(backlog.take().is_none());
    assert!(backlog.is_idle() && !backlog.has_gaps());
    assert_eq!(backlog.offset(), 3);
}

#[test]
fn a_stuck_key_with_many_messages_delays_the_other_keys_only_briefly() {
    let keys = [vec![1; 3000], vec![2]].concat();
    let mut backlog = backlog(true, None, &keys);
    assert_eq!(offsets(&take_all(&mut backlog)), [0]);
    let now = Instant::now();
    assert_eq!(backlog.sweep(now).next_due, Some(now));
    assert!(backlog.take().is_none());
    backlog.sweep(now);
    assert_eq!(offsets(&take_all(&mut backlog)), [3000]);
}

#[test]
fn a_damaged_record_becomes_a_dead_letter_between_its_neighbours() {
    let mut backlog = backlog(false, None, &[]);
    let mut batch = Batch::of([(0, 0), (1, 0), (2, 0)]);
    batch.records[1].damage = Some(Box::new(Error::new(ErrorKind::BrokenResponse, "bad")));
    backlog.push(batch, 0..3);
    let taken = take_all(&mut backlog);
    assert_eq!(offsets(&taken), [0, 2]);
    settle(&mut backlog, &taken[0], Outcome::Ack);
    settle(&mut backlog, &taken[1], Outcome::Ack);
    assert_eq!(backlog.offset(), 1);
    assert_eq!(backlog.next_send_back().unwrap().failure.target, Target::DeadLetters);
}

#[test]
fn after_the_end_nothing_is_sent_back_and_the_offset_stays() {
    let mut backlog = backlog(false, None, &[0, 0, 0]);
    let taken = [backlog.take().unwrap(), backlog.take().unwrap()];
    backlog.end(Instant::now());
    settle(&mut backlog, &taken[0], Outcome::Ack);
    settle(&mut backlog, &taken[1], Outcome::Retry);
    assert!(backlog.take().is_none() && backlog.next_send_back().is_none());
    assert_eq!((backlog.offset(), backlog.unsettled()), (0, 0));
}
