//! From what was sent and what was read back to the figures.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::{Duration, Instant};

use rktmq_producer::Outcome;
use xtask::java::Received;

use crate::load::Sent;

/// A send that takes longer is not flowing normally.
const NORMAL_LATENCY: Duration = Duration::from_millis(250);

pub(crate) struct Outage {
    pub(crate) name: String,
    pub(crate) start: Instant,
    /// When the server ran again and was registered.
    pub(crate) end: Instant,
}

pub(crate) struct Timeline {
    pub(crate) killed: Outage,
    pub(crate) frozen: Outage,
}

pub(crate) struct Figure {
    name: &'static str,
    value: String,
    /// What is required, and whether that is met.
    limit: Option<(String, bool)>,
}

impl Figure {
    fn shown(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string(), limit: None }
    }

    fn zero(name: &'static str, count: usize) -> Self {
        Self { limit: Some(("0".into(), count == 0)), ..Self::shown(name, count) }
    }

    fn under(name: &'static str, time: Option<Duration>, seconds: u64) -> Self {
        let is_met = time.is_some_and(|time| time < Duration::from_secs(seconds));
        let value = time.map_or("never".into(), |time| format!("{:.2} s", time.as_secs_f64()));
        Self { name, value, limit: Some((format!("under {seconds} s"), is_met)) }
    }

    pub(crate) fn is_met(&self) -> bool {
        self.limit.as_ref().is_none_or(|limit| limit.1)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<44}{:>8}", self.name, self.value)?;
        let Some((limit, is_met)) = &self.limit else { return Ok(()) };
        write!(f, "  {} (required: {limit})", if *is_met { "ok" } else { "MISSED" })
    }
}

/// `sends` are in the order offered.
pub(crate) fn figures(sends: &[Sent], stored: &[Received], timeline: &Timeline) -> Vec<Figure> {
    let mut first_copies: HashMap<&str, &Received> = HashMap::new();
    for message in stored {
        let first = first_copies.entry(&message.id).or_insert(message);
        if is_before(message, first) {
            *first = message;
        }
    }
    let is_stored = |sent: &Sent| first_copies.contains_key(sent.id.as_str());
    let count = |test: &dyn Fn(&Sent) -> bool| sends.iter().filter(|sent| test(sent)).count();
    let is_denied =
        |sent: &Sent| sent.result.as_ref().is_err_and(|e| e.outcome() == Outcome::NotStored);

    let mut last_of_key: HashMap<u32, &Received> = HashMap::new();
    let ordered = sends.iter().filter(|sent| sent.result.is_ok());
    let ordered =
        ordered.filter_map(|sent| Some((sent.key?, *first_copies.get(sent.id.as_str())?)));
    let overtakers = ordered.filter(|&(key, message)| {
        last_of_key.insert(key, message).is_some_and(|earlier| is_before(message, earlier))
    });

    let unordered = || sends.iter().filter(|sent| sent.key.is_none());
    let latency = |sent: &Sent| sent.ended - sent.offered;
    let Timeline { killed, frozen } = timeline;
    let in_freeze = unordered().filter(|sent| (frozen.start..frozen.end).contains(&sent.offered));
    let stalled = in_freeze.filter(|sent| latency(sent) > NORMAL_LATENCY);
    let stall = stalled.map(|sent| sent.offered - frozen.start).max().unwrap_or_default();
    // Ordered messages would prove less: they have no other broker to go to.
    let back_in_use = |outage: &Outage| {
        let later = unordered().filter(|sent| sent.offered >= outage.end);
        let there = later.filter(|sent| sent.result.as_deref().is_ok_and(|b| b == outage.name));
        there.map(|sent| sent.ended - outage.end).min()
    };
    vec![
        Figure::shown("messages offered", sends.len()),
        Figure::zero("acknowledged but missing", count(&|s| s.result.is_ok() && !is_stored(s))),
        Figure::zero("reported not stored but found", count(&|s| is_denied(s) && is_stored(s))),
        Figure::zero("acknowledged out of key order", overtakers.count()),
        Figure::zero("failed unordered sends", count(&|s| s.key.is_none() && s.result.is_err())),
        Figure::under("worst unordered latency", unordered().map(latency).max(), 4),
        Figure::under("new sends flow normally after the freeze", Some(stall), 1),
        Figure::under("killed broker in use after its return", back_in_use(killed), 10),
        Figure::under("frozen broker in use after its return", back_in_use(frozen), 10),
        Figure::shown("duplicates", stored.len() - first_copies.len()),
        Figure::shown("failed ordered sends", count(&|s| s.key.is_some() && s.result.is_err())),
    ]
}

/// A key moves when its broker leaves the route. All brokers here share one clock.
fn is_before(a: &Received, b: &Received) -> bool {
    match (&a.broker, a.queue) == (&b.broker, b.queue) {
        true => a.offset < b.offset,
        false => a.store_millis < b.store_millis,
    }
}

/// Counts the failures by kind and outcome.
pub(crate) fn print_failures(sends: &[Sent]) {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for error in sends.iter().filter_map(|sent| sent.result.as_ref().err()) {
        *counts.entry(format!("{:?}, {:?}", error.kind(), error.outcome())).or_default() += 1;
    }
    counts.iter().for_each(|(cause, count)| println!("    {cause:<42}{count:>8}"));
}

#[cfg(test)]
mod tests {
    use rktmq_producer::protocol::Prepared;
    use rktmq_producer::{Error, ErrorKind, Message, SendError};

    use super::*;

    fn copy(id: &str, offset: u64) -> Received {
        let (id, broker) = (id.into(), "a".into());
        Received { id, broker, offset, ..Received::default() }
    }

    #[test]
    fn each_broken_promise_is_a_miss() {
        let zero = Instant::now();
        let at = |second: u64| zero + Duration::from_secs(second);
        let outage =
            |name: &str, start, end| Outage { name: name.into(), start: at(start), end: at(end) };
        let timeline = Timeline { killed: outage("a", 0, 1), frozen: outage("b", 2, 9) };
        let acked = |id: &str, key, offered, ended, broker: &str| Sent {
            id: id.into(),
            key,
            offered: at(offered),
            ended: at(ended),
            result: Ok(broker.into()),
        };
        let misses = |sends: &[Sent], stored: &[Received]| {
            figures(sends, stored, &timeline).iter().filter(|figure| !figure.is_met()).count()
        };
        let keyed = || [acked("1", Some(0), 0, 0, "a"), acked("2", Some(0), 0, 0, "a")];

        let mut sends = Vec::from(keyed());
        sends.extend([acked("3", None, 2, 5, "a"), acked("4", None, 9, 9, "b")]);
        let stored = [copy("1", 0), copy("2", 1), copy("1", 2), copy("3", 3), copy("4", 4)];
        assert_eq!(misses(&sends, &stored), 0);

        let message = Prepared::new(Message::new("t", "x"), "4".into());
        let result = Err(SendError::refused(Error::new(ErrorKind::Busy, "busy"), message));
        let mut sends = Vec::from(keyed());
        sends
            .extend([acked("3", None, 4, 12, "a"), Sent { result, ..acked("4", None, 9, 9, "b") }]);
        assert_eq!(misses(&sends, &[copy("2", 0), copy("1", 1), copy("4", 2)]), 8);
    }
}
