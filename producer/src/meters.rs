//! Metrics, or nothing at all without the feature `metrics`.

#[cfg(feature = "metrics")]
pub(crate) use with_metrics::Meters;
#[cfg(not(feature = "metrics"))]
pub(crate) use without_metrics::Meters;

#[cfg(feature = "metrics")]
mod with_metrics {
    use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

    use crate::{Durability, Outcome, Sent};

    /// Registered when the producer is built, so a result costs no lookup.
    #[derive(Clone)]
    pub(crate) struct Meters {
        group: String,
        results: [Counter; 5],
        retries: Counter,
        dropped_traces: Counter,
        latency: Histogram,
        batch_size: Histogram,
        buffered: Gauge,
    }

    impl Meters {
        pub(crate) fn new(group: &str) -> Self {
            let label = [("group", group.to_owned())];
            let result = |result: &'static str| counter!("rktmq_messages_total", "group" => group.to_owned(), "result" => result);
            Self {
                group: group.into(),
                results: ["stored", "stored_weakly", "written", "not_stored", "maybe_stored"]
                    .map(result),
                retries: counter!("rktmq_retries_total", &label),
                dropped_traces: counter!("rktmq_dropped_traces_total", &label),
                latency: histogram!("rktmq_send_seconds", &label),
                batch_size: histogram!("rktmq_request_messages", &label),
                buffered: gauge!("rktmq_buffered_bytes", &label),
            }
        }

        pub(crate) fn result(&self, sent: &Sent<'_>) {
            let index = match sent.result {
                Ok(Some(receipt)) if receipt.durability() == Durability::Ok => 0,
                Ok(Some(_)) => 1,
                Ok(None) => 2,
                Err((_, Outcome::NotStored)) => 3,
                Err((_, Outcome::MaybeStored)) => 4,
            };
            self.results[index].increment(1);
            self.latency.record(sent.elapsed);
        }

        pub(crate) fn retried(&self, messages: usize) {
            self.retries.increment(messages as u64);
        }

        pub(crate) fn dropped_traces(&self, records: u64) {
            self.dropped_traces.increment(records);
        }

        pub(crate) fn request(&self, messages: usize) {
            self.batch_size.record(messages as f64);
        }

        /// A change, so that the producers of one group add up.
        pub(crate) fn buffered(&self, change: isize) {
            self.buffered.increment(change as f64);
        }

        pub(crate) fn broker(&self, name: &str, state: u8) {
            gauge!("rktmq_broker_state", "group" => self.group.clone(), "broker" => name.to_owned()).set(state);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod without_metrics {
    #[derive(Clone)]
    pub(crate) struct Meters;

    impl Meters {
        pub(crate) fn new(_group: &str) -> Self {
            Self
        }

        pub(crate) fn result(&self, _: &crate::Sent<'_>) {}

        pub(crate) fn retried(&self, _messages: usize) {}

        pub(crate) fn dropped_traces(&self, _: u64) {}

        pub(crate) fn request(&self, _messages: usize) {}

        pub(crate) fn buffered(&self, _change: isize) {}

        pub(crate) fn broker(&self, _name: &str, _state: u8) {}
    }
}
