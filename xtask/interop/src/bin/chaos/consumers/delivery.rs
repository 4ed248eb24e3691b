//! The line that a member prints for each message that it has handled.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use anyhow::{Error, Result, bail};

/// Members run on one machine, so this clock orders the deliveries of them all.
pub(crate) fn epoch_micros() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

#[derive(Clone, Debug)]
pub(crate) struct Delivery {
    /// Which of the member's two groups got it.
    pub(crate) ordered: bool,
    pub(crate) key: u32,
    /// The message's place among those of its key.
    pub(crate) number: u32,
    pub(crate) stored_millis: i64,
    pub(crate) handled_micros: i64,
    /// The broker, queue and offset. A message that the producer sent twice has two.
    pub(crate) record: Arc<str>,
}

impl Delivery {
    /// The broker and the queue.
    pub(crate) fn queue(&self) -> &str {
        self.record.rsplit_once('/').map_or(&self.record, |(queue, _)| queue)
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, number, stored_millis, handled_micros, record, .. } = self;
        let group = if self.ordered { "ordered" } else { "unordered" };
        write!(f, "{group} {key} {number} {stored_millis} {handled_micros} {record}")
    }
}

impl FromStr for Delivery {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let words: Vec<&str> = line.split(' ').collect();
        let [group, key, number, stored, handled, record] = words[..] else {
            bail!("a delivery has six words");
        };
        Ok(Self {
            ordered: group == "ordered",
            key: key.parse()?,
            number: number.parse()?,
            stored_millis: stored.parse()?,
            handled_micros: handled.parse()?,
            record: record.into(),
        })
    }
}

/// The deliveries of all members of one run.
#[derive(Clone, Default)]
pub(crate) struct Deliveries(Arc<Mutex<Vec<Delivery>>>);

impl Deliveries {
    pub(crate) fn push(&self, delivery: Delivery) {
        self.0.lock().expect("pushing does not panic").push(delivery);
    }

    /// One group's, in the order in which they were handled.
    pub(crate) fn of_group(&self, ordered: bool) -> Vec<Delivery> {
        let mut deliveries = self.0.lock().expect("pushing does not panic").clone();
        deliveries.retain(|delivery| delivery.ordered == ordered);
        deliveries.sort_by_key(|delivery| delivery.handled_micros);
        deliveries
    }
}
