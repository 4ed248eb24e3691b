//! The consumer's metrics. Without their feature, all of this does nothing.
#![cfg_attr(not(feature = "metrics"), allow(dead_code))]

use std::time::Duration;

pub(crate) use self::backend::{Meters, UnreadQueues};

/// What the gauges of one queue show. All are zero for a queue that is another member's.
#[derive(Default)]
pub(crate) struct Figures {
    pub(crate) lag: f64,
    pub(crate) unfinished: usize,
    pub(crate) oldest_unfinished: Duration,
}

impl Figures {
    /// For a queue that this member should read, and does not.
    pub(crate) const UNKNOWN: Self =
        Self { lag: f64::NAN, unfinished: 0, oldest_unfinished: Duration::ZERO };
}

#[cfg(feature = "metrics")]
mod backend {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
    use rktmq_protocol::consumer::TopicQueue;

    use super::Figures;
    use crate::outcome::Outcome;
    use crate::settings::Settings;
    use crate::telemetry::{OUTCOMES, outcome_index};

    /// Registered when the consumer is built, so a message costs no look into the recorder.
    pub(crate) struct Meters {
        group: String,
        topics: BTreeMap<String, TopicMeters>,
        /// For the retries of topics that the group no longer reads.
        other_topics: TopicMeters,
        buffered: Gauge,
    }

    struct TopicMeters {
        outcomes: [Counter; 3],
        handling: Histogram,
        dead_letters: Counter,
    }

    impl TopicMeters {
        fn new(group: &str, topic: &str) -> Self {
            let labels = [("group", group.to_owned()), ("topic", topic.to_owned())];
            let outcome = |outcome: &str| {
                let labels = [&labels[..], &[("outcome", outcome.to_owned())]].concat();
                counter!("rktmq_consumer_messages_total", &labels)
            };
            Self {
                outcomes: OUTCOMES.map(outcome),
                handling: histogram!("rktmq_consumer_handle_seconds", &labels),
                dead_letters: counter!("rktmq_consumer_dead_letters_total", &labels),
            }
        }
    }

    impl Meters {
        pub(crate) fn new(settings: &Settings) -> Self {
            let group = &settings.group;
            let of_topic = |topic: &String| (topic.clone(), TopicMeters::new(group, topic));
            Self {
                group: group.clone(),
                topics: settings.handling.keys().map(of_topic).collect(),
                other_topics: TopicMeters::new(group, &settings.retry_topic()),
                buffered: gauge!("rktmq_consumer_buffered_bytes", "group" => group.clone()),
            }
        }

        fn of(&self, topic: &str) -> &TopicMeters {
            self.topics.get(topic).unwrap_or(&self.other_topics)
        }

        pub(crate) fn settled(&self, topic: &str, outcome: Outcome, elapsed: Duration) {
            let meters = self.of(topic);
            meters.outcomes[outcome_index(outcome)].increment(1);
            meters.handling.record(elapsed);
        }

        pub(crate) fn dead_letter(&self, topic: &str) {
            self.of(topic).dead_letters.increment(1);
        }

        /// A change, so that the consumers of one group add up.
        pub(crate) fn buffered(&self, change: isize) {
            self.buffered.increment(change as f64);
        }

        pub(crate) fn queue(&self, queue: &TopicQueue, figures: Figures) {
            let labels = [
                ("group", self.group.clone()),
                ("topic", queue.topic.clone()),
                ("queue", queue.queue().to_string()),
            ];
            gauge!("rktmq_consumer_lag", &labels).set(figures.lag);
            gauge!("rktmq_consumer_unfinished_messages", &labels).set(figures.unfinished as f64);
            gauge!("rktmq_consumer_oldest_unfinished_seconds", &labels)
                .set(figures.oldest_unfinished);
        }
    }

    pub(crate) struct UnreadQueues(Gauge);

    impl UnreadQueues {
        pub(crate) fn new(group: &str) -> Self {
            Self(gauge!("rktmq_consumer_unread_queues", "group" => group.to_owned()))
        }

        pub(crate) fn add(&self, change: isize) {
            self.0.increment(change as f64);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod backend {
    use std::time::Duration;

    use rktmq_protocol::consumer::TopicQueue;

    use super::Figures;
    use crate::outcome::Outcome;
    use crate::settings::Settings;

    pub(crate) struct Meters;

    impl Meters {
        pub(crate) fn new(_: &Settings) -> Self {
            Self
        }

        pub(crate) fn settled(&self, _topic: &str, _: Outcome, _elapsed: Duration) {}

        pub(crate) fn dead_letter(&self, _topic: &str) {}

        pub(crate) fn buffered(&self, _change: isize) {}

        pub(crate) fn queue(&self, _: &TopicQueue, _: Figures) {}
    }

    pub(crate) struct UnreadQueues;

    impl UnreadQueues {
        pub(crate) fn new(_group: &str) -> Self {
            Self
        }

        pub(crate) fn add(&self, _change: isize) {}
    }
}
