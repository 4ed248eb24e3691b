//! What a message's outcome leads to.

mod copy;
mod send_back;

use std::time::Duration;

use rktmq_protocol::DelayLevel;

pub(crate) use self::send_back::Failure;
use crate::batch::Record;
use crate::outcome::Outcome;

/// The pause before a message is delivered again in place. It doubles with each failure.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) ordered: bool,
    /// A failed message stays with the consumer, and does not go to the retry topic.
    pub(crate) retry_in_place: bool,
    pub(crate) ack_timeout: Duration,
}

pub(crate) enum Step {
    Finish,
    /// Deliver it again after this pause.
    InPlace(Duration),
    /// Have a broker store a copy. A retry is due after this time.
    SendBack(Target, Option<Duration>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// The retry topic, after this delay or else the broker's own.
    Retry(Option<Duration>),
    DeadLetters,
}

impl Rules {
    #[inline]
    pub(crate) fn next_step(&self, outcome: Outcome, attempt: u32, record: &Record) -> Step {
        let delay = match outcome {
            Outcome::Ack => return Step::Finish,
            Outcome::DeadLetter => return Step::SendBack(Target::DeadLetters, None),
            Outcome::Retry => None,
            Outcome::RetryAfter(delay) => Some(delay),
        };
        if record.max_attempts.is_some_and(|limit| attempt >= limit.get()) {
            Step::SendBack(Target::DeadLetters, None)
        } else if self.retry_in_place {
            Step::InPlace(delay.unwrap_or(pause_in_place(attempt)))
        } else {
            Step::SendBack(Target::Retry(delay), Some(delay.unwrap_or(brokers_delay(attempt))))
        }
    }
}

fn pause_in_place(attempt: u32) -> Duration {
    let factor = 2_u32.saturating_pow(attempt.saturating_sub(1));
    MAX_RETRY_PAUSE.min(RETRY_PAUSE * factor)
}

/// How long a broker would keep a message whose attempt has failed: 10 s, 30 s and so on.
fn brokers_delay(attempt: u32) -> Duration {
    let level = DelayLevel(attempt.saturating_add(2).min(DelayLevel::HOURS_2.0));
    level.default_duration().unwrap_or_default()
}
