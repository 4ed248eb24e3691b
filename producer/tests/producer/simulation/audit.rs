//! Holds each message's result against what the brokers have. A failure starts with the name of
//! the guarantee that broke.

use std::collections::BTreeSet;
use std::time::Duration;

use rktmq_producer::protocol::property::SHARDING_KEY;
use rktmq_producer::{ErrorKind, OrderKey, Outcome, Receipt, StoredMessage};
use rktmq_testkit::Cluster;

use super::book::{Book, Entry, Pages, Told};
use super::{Settings, TOPICS, Trouble, keys, reports};
use crate::rig::{ms, sends};

pub(super) const KINDS: [&str; 24] = [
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
    "FIFO topic",
    "Invalid",
    "NameServerUnreachable",
    "TopicReadOnly",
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

/// The longest that an answer spends on a link.
const ANSWER_TIME: Duration = ms(110);

pub(super) fn run(book: &Book, cluster: &Cluster) {
    let (mut pages, mut seen) = (book.lock(), BTreeSet::new());
    let Pages { settings, entries, resumes, flushes, closed_at, .. } = &*pages;
    let mut saw = |kind: &str| _ = seen.insert(kind.into());
    let mut copies = vec![Vec::new(); entries.len()];
    for stored in TOPICS.iter().flat_map(|topic| cluster.messages(topic)).filter(|m| m.flag > 0) {
        copies[stored.flag as usize - 1].push(stored);
    }
    for (entry, copies) in entries.iter().zip(&copies) {
        let Some(told) = one_result(entry, copies) else { continue };
        check_deadline(entry, told, &pages);
        check_copies(entry, told, copies, settings);
        if settings.trouble == Trouble::Slowness {
            check_no_failure(entry, told);
        }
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
    }
    keys::check(entries, &copies, resumes, settings, &mut saw);
    reports::check(entries, flushes, *closed_at);
    for request in cluster.brokers().iter().flat_map(|broker| sends(broker)) {
        if request.batch {
            saw("batch on the wire");
        }
        if request.sys_flag != 0 {
            saw("compression on the wire");
        }
    }
    pages.seen.append(&mut seen);
}

/// There is none for a message whose caller gave up before admission.
fn one_result<'a>(entry: &'a Entry, copies: &[StoredMessage]) -> Option<&'a Told> {
    let (least, most) = (usize::from(entry.accepted.is_some()), usize::from(!entry.withdrawn));
    assert!((least..=most).contains(&entry.results.len()), "one result: {entry:?}");
    let Some(told) = entry.results.first() else {
        assert!(copies.is_empty(), "cancellation: a broker has {entry:?}");
        return None;
    };
    Some(told)
}

/// A message's time runs out unless brokers are settling other requests, or taking uploads.
fn check_deadline(entry: &Entry, told: &Told, pages: &Pages) {
    let Some(accepted) = entry.accepted else { return };
    let (mut progress, mut backlog) = (accepted.time, 0);
    for other in pages.entries.iter().filter(|other| other.offered.step < told.at.step) {
        let Some(its) = other.results.first().filter(|its| its.at.step > accepted.step) else {
            continue;
        };
        backlog += other.message.body().len() + 200;
        let is_expiry =
            matches!(its.result, Err((ErrorKind::Timeout | ErrorKind::EarlierFailed, _)));
        if its.at.time < told.at.time && !is_expiry {
            progress = progress.max(its.at.time);
        }
    }
    // These answers settle a request and give no message its result.
    let repeats = pages.repeats.iter().filter(|at| at.time < told.at.time);
    progress = repeats.map(|at| at.time + ANSWER_TIME).fold(progress, Duration::max);
    let upload = upload_allowance(backlog);
    let mut limit = progress + pages.settings.timeout + upload + ms(5);
    // A request counts as having arrived when another on its connection is answered.
    let answers = pages.answers.iter().map(|at| at.time);
    if !matches!(told.result, Err((_, Outcome::NotStored))) {
        let overtaken = answers.filter(|at| (progress..limit).contains(at)).max();
        limit += overtaken.map_or(Duration::ZERO, |at| at + ANSWER_TIME - progress);
    }
    assert!(told.at.time <= limit, "deadline: {limit:?} for {entry:?}");
}

/// The producer allows a request 16 KiB at once and at least 16 KiB a second, in each attempt.
fn upload_allowance(bytes: usize) -> Duration {
    const ATTEMPTS: u32 = 4;
    ATTEMPTS * Duration::from_secs_f64(bytes.saturating_sub(16 << 10) as f64 / 16_384.0)
}

/// On a healthy cluster a message fails only if it cannot be sent at all, or at a close.
fn check_no_failure(entry: &Entry, told: &Told) {
    let Err((kind, _)) = told.result else { return };
    let is_excused = match kind {
        // `keys` finds the failure behind an `EarlierFailed`.
        ErrorKind::Closed | ErrorKind::EarlierFailed => true,
        ErrorKind::Invalid => entry.accepted.is_none(),
        // A timer on 4.9, or a message of the wrong type for the proxy.
        ErrorKind::Unsupported | ErrorKind::Illegal => entry.message.ordered_by().is_none(),
        _ => false,
    };
    assert!(is_excused, "slow is not failed: {entry:?}");
}

fn check_copies(entry: &Entry, told: &Told, copies: &[StoredMessage], settings: &Settings) {
    let is_oneway = matches!(told.result, Ok(None));
    let may_duplicate = settings.may_duplicate && !is_oneway;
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
