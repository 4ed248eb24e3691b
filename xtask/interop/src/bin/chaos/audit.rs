//! From what was sent and what was read back to the figures.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use rktmq_producer::{Outcome, SendError};
use xtask::java::Received;

use crate::faults::{HEALTHY_BROKER, Outage, Timeline};
use crate::figure::Figure;
use crate::load::Sent;

/// A send that takes longer is not flowing normally.
const NORMAL_LATENCY: Duration = Duration::from_millis(250);

/// Whether each result was true of what the brokers hold.
pub(crate) fn results(sends: &[Sent], stored: &[Received]) -> Vec<Figure> {
    let mut copies: HashMap<&str, usize> = HashMap::new();
    for message in stored {
        *copies.entry(&message.id).or_default() += 1;
    }
    let (mut missing, mut denied, mut found) = (0, 0, 0);
    let (mut unordered_duplicates, mut ordered_duplicates) = (0, 0);
    for sent in sends {
        let count = copies.get(sent.id.as_str()).copied().unwrap_or(0);
        found += count;
        match &sent.result {
            Ok(_) if count == 0 => missing += 1,
            Err(error) if count > 0 && error.outcome() == Outcome::NotStored => denied += 1,
            _ => {}
        }
        match sent.place {
            Some(_) => ordered_duplicates += count.saturating_sub(1),
            None => unordered_duplicates += count.saturating_sub(1),
        }
    }
    vec![
        Figure::shown("messages offered", sends.len()),
        Figure::zero("acknowledged but missing", missing),
        Figure::zero("reported not stored but found", denied),
        Figure::zero("found but never sent", stored.len() - found),
        Figure::shown("duplicates of unordered messages", unordered_duplicates),
        Figure::shown("duplicates of ordered messages", ordered_duplicates),
    ]
}

/// Everything of one order key.
#[derive(Default)]
struct Stream<'a> {
    /// How many different messages were offered.
    length: u32,
    /// Each stored copy, with its message's number.
    copies: Vec<(u32, &'a Received)>,
}

/// Whether each key stayed in one queue, where its first copies count 0, 1, 2 and so on.
pub(crate) fn order(sends: &[Sent], stored: &[Received]) -> Vec<Figure> {
    let mut streams: HashMap<u32, Stream<'_>> = HashMap::new();
    let mut places = HashMap::new();
    for sent in sends {
        let Some(place) = sent.place else { continue };
        places.insert(sent.id.as_str(), place);
        let stream = streams.entry(place.key).or_default();
        stream.length = stream.length.max(place.number + 1);
    }
    for message in stored {
        if let Some(place) = places.get(&*message.id) {
            streams.entry(place.key).or_default().copies.push((place.number, message));
        }
    }

    let (mut moved, mut healthy_moved, mut late, mut gaps) = (0, 0, 0, 0);
    for Stream { length, mut copies } in streams.into_values() {
        let queues: HashSet<(&str, u32)> =
            copies.iter().map(|(_, copy)| (&*copy.broker, copy.queue)).collect();
        if queues.len() > 1 {
            // Offsets of different queues do not compare, but all brokers here share one clock.
            copies.sort_by_key(|(_, copy)| (copy.store_millis, copy.offset));
            moved += 1;
            healthy_moved += usize::from(copies[0].1.broker == HEALTHY_BROKER.broker_name());
        } else {
            copies.sort_by_key(|(_, copy)| copy.offset);
        }
        let mut seen: HashSet<u32> = HashSet::new();
        let mut expected = 0;
        for (number, _) in copies {
            if seen.insert(number) {
                late += usize::from(number < expected);
                gaps += usize::from(number > expected);
                expected = expected.max(number + 1);
            }
        }
        gaps += usize::from(expected < length);
    }
    vec![
        Figure::zero("first copies out of key order", late),
        Figure::zero("gaps in a key's stream", gaps),
        Figure::zero("keys that moved to another queue", moved),
        Figure::zero("of those, keys of the healthy broker", healthy_moved),
    ]
}

/// How well unordered messages, which can go to any broker, got round the outages.
pub(crate) fn service(sends: &[Sent], timeline: &Timeline) -> Vec<Figure> {
    let Timeline { killed, frozen, return_limit } = timeline;
    let unordered = || sends.iter().filter(|sent| sent.place.is_none());
    let latency = |sent: &Sent| sent.ended - sent.offered;
    let in_freeze = unordered().filter(|sent| (frozen.start..frozen.end).contains(&sent.offered));
    let stalled = in_freeze.filter(|sent| latency(sent) > NORMAL_LATENCY);
    let stall = stalled.map(|sent| sent.offered - frozen.start).max().unwrap_or_default();
    let back_in_use = |outage: &Outage| {
        let later = unordered().filter(|sent| sent.offered >= outage.end);
        let there = later.filter(|sent| sent.result.as_deref().is_ok_and(|b| b == outage.broker));
        there.map(|sent| sent.ended - outage.end).min()
    };
    let seconds = Duration::from_secs;
    vec![
        Figure::zero("failed unordered sends", unordered().filter(|s| s.result.is_err()).count()),
        Figure::under("worst unordered latency", unordered().map(latency).max(), seconds(4)),
        Figure::under("new sends flow normally after the freeze", Some(stall), seconds(1)),
        Figure::under("killed broker in use after its return", back_in_use(killed), *return_limit),
        Figure::under("frozen broker in use after its return", back_in_use(frozen), *return_limit),
    ]
}

/// Counts the failures by kind and outcome, and shows the first of each.
pub(crate) fn print_failures(sends: &[Sent]) {
    let mut causes: BTreeMap<String, (usize, &SendError)> = BTreeMap::new();
    for sent in sends {
        let Err(error) = &sent.result else { continue };
        let sort = if sent.place.is_some() { "ordered" } else { "unordered" };
        let cause = format!("{sort}, {:?}, {:?}", error.kind(), error.outcome());
        causes.entry(cause).or_insert((0, error)).0 += 1;
    }
    for (cause, (count, first)) in causes {
        println!("  {cause:<44}{count:>8}\n    {first}");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;
    use std::time::Instant;

    use rktmq_producer::protocol::Prepared;
    use rktmq_producer::{Error, ErrorKind, Message};

    use super::*;
    use crate::load::Place;

    fn at(second: u64) -> Instant {
        static ZERO: LazyLock<Instant> = LazyLock::new(Instant::now);
        *ZERO + Duration::from_secs(second)
    }

    fn acknowledged(id: &str, offered: u64, ended: u64, broker: &str) -> Sent {
        let result = Ok(broker.into());
        Sent { id: id.into(), place: None, offered: at(offered), ended: at(ended), result }
    }

    fn refused(id: &str) -> Sent {
        let message = Prepared::new(Message::new("t", "x"), id.into());
        let result = Err(SendError::refused(Error::new(ErrorKind::Busy, "busy"), message));
        Sent { result, ..acknowledged(id, 0, 0, "") }
    }

    /// One character is one id, and they were stored in this order.
    fn queue(broker: &str, ids: &str) -> Vec<Received> {
        let copy = |(offset, id): (u64, char)| Received {
            id: id.into(),
            broker: broker.into(),
            offset,
            ..Received::default()
        };
        (0..).zip(ids.chars()).map(copy).collect()
    }

    fn misses(figures: Vec<Figure>) -> Vec<&'static str> {
        figures.iter().filter(|figure| !figure.is_met()).map(|figure| figure.name).collect()
    }

    #[test]
    fn each_untrue_result_is_a_miss() {
        let sends = [acknowledged("1", 0, 0, "a"), refused("2")];
        let audit = |ids| misses(results(&sends, &queue("a", ids)));
        assert!(audit("11").is_empty());
        assert_eq!(audit(""), ["acknowledged but missing"]);
        assert_eq!(audit("12"), ["reported not stored but found"]);
        assert_eq!(audit("19"), ["found but never sent"]);
    }

    #[test]
    fn each_fault_in_a_keys_stream_is_a_miss() {
        // `b` is message 1 sent again.
        let sends = [("0", 0), ("1", 1), ("b", 1), ("2", 2)].map(|(id, number)| Sent {
            place: Some(Place { key: 7, number }),
            ..acknowledged(id, 0, 0, "a")
        });
        let audit = |stored: &[Received]| misses(order(&sends, stored));
        let (late, gap) = ("first copies out of key order", "gaps in a key's stream");
        assert!(audit(&queue("broker-a", "0b210")).is_empty());
        assert_eq!(audit(&queue("broker-a", "021")), [late, gap]);
        for ids in ["12", "02", "01", ""] {
            assert_eq!(audit(&queue("broker-a", ids)), [gap]);
        }

        let moved_from = |broker| {
            let mut stored = queue(broker, "012");
            stored[2].queue = 1;
            audit(&stored)
        };
        assert_eq!(moved_from("broker-a"), ["keys that moved to another queue"]);
        assert_eq!(moved_from("broker-c")[1], "of those, keys of the healthy broker");
    }

    #[test]
    fn each_lapse_in_service_is_a_miss() {
        let outage = |broker: &str, start, end| Outage {
            broker: broker.into(),
            start: at(start),
            end: at(end),
        };
        let return_limit = Duration::from_secs(10);
        let timeline =
            Timeline { killed: outage("a", 0, 1), frozen: outage("b", 2, 9), return_limit };
        let good = [acknowledged("1", 2, 5, "a"), acknowledged("2", 9, 9, "b")];
        assert!(misses(service(&good, &timeline)).is_empty());
        let bad = [acknowledged("1", 4, 12, "a"), refused("2")];
        assert_eq!(misses(service(&bad, &timeline)).len(), 5);
    }
}
