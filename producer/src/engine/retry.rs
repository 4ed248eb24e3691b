//! Which records of a failed request get another attempt.

use std::time::Duration;

use rktmq_protocol::ResponseCode;

use super::flight::Flight;
use super::verdict::{FailedAttempt, Next};
use crate::record::Record;
use crate::settings::Settings;

/// As many as back-off allows in 10 s. Other messages' successes end a back-off, so one that is
/// stored and then failed every time would otherwise leave hundreds of copies.
const MAX_POSSIBLE_COPIES: u32 = 20;

/// Notes the attempt in each of a flight's records, and sorts them into those to try again and
/// those that have failed. The attempt took `elapsed`, and the topic has this many `brokers`.
pub(super) fn sort_out(
    flight: Flight,
    failure: &FailedAttempt,
    elapsed: Duration,
    brokers: u32,
    settings: &Settings,
) -> (Vec<Record>, Vec<Record>) {
    let may_repeat = !failure.maybe_stored || (settings.retry_unknown && !flight.is_oneway());
    let max_attempts: u32 = match failure.next {
        Next::Retry | Next::Elsewhere if !may_repeat => 0,
        // Waiting does not bring a deleted topic back.
        Next::Retry if failure.error.code() == Some(ResponseCode::TOPIC_NOT_EXIST) => {
            2 * brokers + 1
        }
        Next::Retry => u32::MAX,
        Next::Elsewhere => brokers,
        Next::Split if flight.records.len() > 1 => u32::MAX,
        Next::SetFifo(fifo) if changes_keys(&flight, fifo) => u32::MAX,
        Next::Split | Next::SetFifo(_) | Next::GiveUp => 0,
    };
    // The time that the request spent on the link is not counted against its messages.
    let upload_time = match failure.is_timeout() {
        true => elapsed.saturating_sub(flight.patience),
        false => elapsed.min(flight.upload_time),
    };
    let (mut again, mut failed) = (Vec::new(), Vec::new());
    for mut record in flight.records {
        record.clock_start += upload_time;
        record.submission.batchable &= failure.next != Next::Split;
        let history = record.note_attempt(flight.target, failure.maybe_stored);
        history.last_error = Some(failure.error.clone());
        history.clock_is_fixed |= !matches!(failure.next, Next::Split | Next::SetFifo(_));
        if history.attempts < max_attempts && history.possible_copies < MAX_POSSIBLE_COPIES {
            again.push(record);
        } else {
            failed.push(record);
        }
    }
    (again, failed)
}

/// Whether the request would be another one if its order keys were sent the other way.
pub(super) fn changes_keys(flight: &Flight, fifo: bool) -> bool {
    flight.fifo != fifo && flight.records.iter().any(|record| record.key().is_some())
}
