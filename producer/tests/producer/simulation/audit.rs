//! Holds each message's result against what the brokers have. A failure starts with the name of
//! the guarantee that broke.

use std::collections::BTreeMap;

use rktmq_producer::protocol::property::SHARDING_KEY;
use rktmq_producer::{OrderKey, Outcome, Receipt, StoredMessage};
use rktmq_testkit::Cluster;

use super::book::{Book, Entry, Pages, Told};
use super::{Limits, TOPICS};
use crate::rig::{ms, sends};

pub(super) const KINDS: [&str; 26] = [
    "Ok",
    "FlushDiskTimeout",
    "FlushSlaveTimeout",
    "SlaveNotAvailable",
    "written",
    "NotStored",
    "MaybeStored and stored",
    "MaybeStored and not stored",
    "duplicate",
    "batch on the wire",
    "compression on the wire",
    "key moved",
    "FIFO topic",
    "Invalid",
    "NameServerUnreachable",
    "TopicReadOnly",
    "NoMaster",
    "BrokenResponse",
    "BrokerUnreachable",
    "ConnectionLost",
    "Timeout",
    "Busy",
    "Unsupported",
    "Illegal",
    "EarlierFailed",
    "Closed",
];

pub(super) fn run(book: &Book, cluster: &Cluster) {
    let Pages { limits, entries, seen, .. } = &mut *book.lock();
    let mut saw = |kind: &str| _ = seen.insert(kind.into());
    let mut copies = vec![Vec::new(); entries.len()];
    for stored in TOPICS.iter().flat_map(|topic| cluster.messages(topic)).filter(|m| m.flag > 0) {
        copies[stored.flag as usize - 1].push(stored);
    }
    let mut keys: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (entry, copies) in entries.iter().zip(&copies) {
        let Some(told) = one_result(entry, copies, limits) else { continue };
        check_copies(entry, told, copies, limits);
        match &told.result {
            Ok(Some(receipt)) => {
                check_receipt(entry, receipt, copies);
                saw(&format!("{:?}", receipt.durability()));
            }
            Ok(None) => saw("written"),
            Err((kind, outcome)) => {
                saw(&format!("{kind:?}"));
                saw(match (outcome, copies.len()) {
                    (Outcome::NotStored, 0) => "NotStored",
                    (Outcome::NotStored, _) => panic!("not stored: a broker has {entry:?}"),
                    (Outcome::MaybeStored, 0) => "MaybeStored and not stored",
                    (Outcome::MaybeStored, _) => "MaybeStored and stored",
                });
            }
        }
        if let Some(key) = copies.first().and_then(|copy| copy.properties().get(SHARDING_KEY)) {
            assert_eq!(Some(key), entry.message.ordered_by().map(OrderKey::as_str), "content");
            saw("FIFO topic");
        }
        if copies.len() > 1 {
            saw("duplicate");
        }
        if let Some(key) = entry.message.ordered_by() {
            let key = (entry.message.topic(), key.as_str());
            keys.entry(key).or_default().push((entry, told, copies.first()));
        }
    }
    for messages in keys.values() {
        check_order(messages, &mut saw);
    }
    for request in cluster.brokers().iter().flat_map(|broker| sends(broker)) {
        request.batch.then(|| saw("batch on the wire"));
        (request.sys_flag != 0).then(|| saw("compression on the wire"));
    }
}

/// There is none for a message whose caller gave up before admission.
fn one_result<'a>(entry: &'a Entry, copies: &[StoredMessage], limits: &Limits) -> Option<&'a Told> {
    let (least, most) = (usize::from(entry.accepted.is_some()), usize::from(!entry.withdrawn));
    assert!((least..=most).contains(&entry.results.len()), "one result: {entry:?}");
    let Some(told) = entry.results.first() else {
        assert!(copies.is_empty(), "cancellation: a broker has {entry:?}");
        return None;
    };
    if let Some(accepted) = entry.accepted {
        assert!(told.at.time - accepted.time <= limits.timeout + ms(5), "deadline: {entry:?}");
    }
    Some(told)
}

fn check_copies(entry: &Entry, told: &Told, copies: &[StoredMessage], limits: &Limits) {
    let is_oneway = matches!(told.result, Ok(None));
    let may_duplicate = limits.may_duplicate && !is_oneway;
    assert!(may_duplicate || copies.len() <= 1, "no duplicates: {entry:?}");
    for copy in copies {
        assert_eq!(copy.id(), told.id, "one id: {entry:?}");
        let is_same = copy.topic == entry.message.topic()
            && copy.body == entry.message.body()
            && copy.properties().tag() == entry.message.properties().tag();
        assert!(is_same, "content: {entry:?} became {copy:?}");
    }
}

fn check_receipt(entry: &Entry, receipt: &Receipt, copies: &[StoredMessage]) {
    let is_named = |copy: &StoredMessage| {
        // A delayed message's receipt describes the broker's internal topic.
        copy.queue_id as u32 == receipt.queue().id
            && (entry.message.is_delayed()
                || copy.queue_offset == receipt.queue_offset()
                    && Some(copy.offset_id()) == receipt.offset_id())
    };
    assert!(copies.iter().any(is_named), "acknowledged: no broker has {entry:?} there");
    let chosen = entry.message.chosen_queue();
    assert!(chosen.is_none_or(|queue| queue == receipt.queue()), "chosen queue: {entry:?}");
}

/// One key's messages in the order of admission, each with its first copy.
fn check_order(messages: &[(&Entry, &Told, Option<&StoredMessage>)], saw: &mut impl FnMut(&str)) {
    let mut last: Option<&StoredMessage> = None;
    let mut failed_at = 0;
    for &(entry, told, first_copy) in messages {
        if told.result.is_err() {
            // A message that was refused at the door holds up no other.
            failed_at = failed_at.max(entry.accepted.map_or(0, |_| told.at.step));
            continue;
        }
        let was_waiting = entry.accepted.is_some_and(|accepted| accepted.step < failed_at);
        assert!(!was_waiting, "order: {entry:?} went on although one before it failed");
        let copy = first_copy.unwrap_or_else(|| panic!("acknowledged: no broker has {entry:?}"));
        if let Some(last) = last.replace(copy) {
            // The testkit's brokers share one log, so its offsets order all copies.
            assert!(last.commit_log_offset < copy.commit_log_offset, "order: {entry:?} overtook");
            if (last.store_host, last.queue_id) != (copy.store_host, copy.queue_id) {
                saw("key moved");
            }
        }
    }
}
