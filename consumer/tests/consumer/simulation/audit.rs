//! The journal of a simulated run, and the consumer's guarantees as checks on it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rktmq_consumer::{Outcome, TopicQueue};

/// A member learns that a broker has forgotten its lock at the next renewal, at the latest.
const RENEWAL_TIME: Duration = Duration::from_secs(8);

/// A queue and an offset in it.
pub(crate) type Spot = (TopicQueue, i64);

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    /// `lane` is the key or the queue whose messages must keep their order, if any.
    Sent {
        number: u32,
        spot: Spot,
        lane: Option<u32>,
        is_damaged: bool,
    },
    Delivered {
        member: u32,
        number: u32,
        spot: Spot,
        attempt: u32,
    },
    Settled {
        member: u32,
        number: u32,
        spot: Spot,
        outcome: Outcome,
    },
    /// The handler has ended without settling the message.
    Dropped {
        member: u32,
        number: u32,
        spot: Spot,
    },
    /// A broker has stored a copy for a retry or as a dead letter, with this count of failures.
    Copied {
        number: u32,
        failures: i32,
        is_dead: bool,
    },
    Committed(Spot),
    Reset(Spot),
    /// A member has handed a queue over at this offset.
    GaveUp(Spot),
    /// The member has crashed, or is closing and cannot cancel its handlers.
    Abandons {
        member: u32,
    },
    /// The member has lost a lock or a lease.
    Lost {
        member: u32,
    },
    LocksForgotten {
        broker: String,
    },
    TopicDeleted,
    /// Until now, members may have committed offsets of the old topic.
    NewTopicIsKnown,
    ReportedDamage(Spot),
}

pub(crate) struct Rules {
    pub(crate) pops: bool,
    /// There were no crashes, resets or lost answers.
    pub(crate) is_planned: bool,
    pub(crate) max_attempts: u32,
    /// How long a message may wait for its first delivery.
    pub(crate) max_wait: Option<Duration>,
    /// What lies at each offset of the retry queues: a message's number and its failures.
    pub(crate) retry_queues: BTreeMap<Spot, (u32, i32)>,
}

#[derive(Default)]
struct History {
    sent_at: Duration,
    spot: Spot,
    lane: Option<u32>,
    /// The message before this one in its lane.
    follows: Option<u32>,
    is_damaged: bool,
    deliveries: u32,
    /// The highest that a member was told.
    attempt: u32,
    acks: u32,
    failures: u32,
    was_given_up: bool,
    /// The highest count of failures on any copy.
    copied: i32,
    copies: u32,
    is_dead: bool,
    /// A reset moved the group past it, or its topic was deleted.
    is_skipped: bool,
    /// Its queue was handed over while an earlier message waited for its next attempt.
    may_repeat: bool,
}

impl History {
    fn is_finished(&self) -> bool {
        self.acks > 0 || self.is_dead || self.is_skipped
    }
}

/// Returns the first rule that the journal breaks.
pub(crate) fn audit(journal: &[(Duration, Entry)], rules: &Rules) -> Result<(), String> {
    let mut messages: BTreeMap<u32, History> = BTreeMap::new();
    let mut contents = rules.retry_queues.clone();
    let mut last_in_lane: BTreeMap<u32, u32> = BTreeMap::new();
    let mut acked: BTreeSet<(Spot, u32)> = BTreeSet::new();
    let mut reported: BTreeSet<Spot> = BTreeSet::new();
    // Each handler's member, message and start.
    let mut running: Vec<(u32, u32, Duration)> = Vec::new();
    let mut abandoning: BTreeSet<u32> = BTreeSet::new();
    let mut forgotten_at: BTreeMap<String, Duration> = BTreeMap::new();
    let mut is_topic_new = false;
    // A broker counts each lease that runs out as an attempt, whether or not a handler has seen it.
    let counts_lapses = rules.pops && !rules.is_planned;
    let mut reset_queues: BTreeSet<TopicQueue> = BTreeSet::new();

    for (time, entry) in journal {
        let require = |holds: bool, rule: &str| match holds {
            true => Ok(()),
            false => Err(format!("{rule}: {entry:?} at {time:?}")),
        };
        match entry.clone() {
            Entry::Sent { number, spot, lane, is_damaged } => {
                let follows = lane.and_then(|lane| last_in_lane.insert(lane, number));
                contents.insert(spot.clone(), (number, 0));
                let history = History {
                    sent_at: *time,
                    spot,
                    lane,
                    follows,
                    is_damaged,
                    ..History::default()
                };
                messages.insert(number, history);
            }
            Entry::Delivered { member, number, spot, attempt } => {
                require(messages.contains_key(&number), "the filter let a message through")?;
                if rules.pops && is_behind_a_failure(&messages, number) {
                    messages.get_mut(&number).unwrap().may_repeat = true;
                }
                let message = &messages[&number];
                // When a lease runs out, the broker's copy gets a checksum of its own.
                let is_copy = rules.pops && spot != message.spot;
                require(!message.is_damaged || is_copy, "a damaged record was delivered")?;
                require(
                    attempt <= rules.max_attempts || counts_lapses,
                    "there were too many attempts",
                )?;
                require(
                    !rules.is_planned || !message.is_finished() || message.may_repeat,
                    "a planned run repeated a message",
                )?;
                if let (Some(limit), 0) = (rules.max_wait, message.deliveries) {
                    require(*time - message.sent_at <= limit, "a message was held up")?;
                }
                if message.lane.is_some() {
                    require(spot == message.spot, "an ordered message left its queue")?;
                    let before = message.follows.map(|number| &messages[&number]);
                    require(before.is_none_or(History::is_finished), "a message overtook its key")?;
                    // Only a lock keeps two members apart.
                    let unlocked_until =
                        forgotten_at.get(&spot.0.broker_name).map(|at| *at + RENEWAL_TIME);
                    let is_guarded = |other: &u32, began: &Duration| {
                        !abandoning.contains(other)
                            && !reset_queues.contains(&spot.0)
                            && unlocked_until.is_none_or(|until| until < *began)
                    };
                    let is_busy = running.iter().any(|(other, its_message, began)| {
                        let its = &messages[its_message];
                        // The leases of a topic are deleted with it.
                        let is_unleased = rules.pops && its.is_skipped;
                        its.lane == message.lane
                            && (*other == member || is_guarded(other, began) && !is_unleased)
                    });
                    require(!is_busy, "two messages of one key ran at once")?;
                }
                let message = messages.get_mut(&number).unwrap();
                message.deliveries += 1;
                message.attempt = message.attempt.max(attempt);
                running.push((member, number, *time));
            }
            Entry::Settled { member, number, spot, outcome } => {
                running.retain(|one| (one.0, one.1) != (member, number));
                let message = messages.get_mut(&number).unwrap();
                if outcome == Outcome::Ack {
                    message.acks += 1;
                    acked.insert((spot, number));
                    require(
                        !rules.is_planned || message.acks == 1 || message.may_repeat,
                        "a planned run repeated a message",
                    )?;
                } else {
                    message.failures += 1;
                    message.was_given_up |= outcome == Outcome::DeadLetter;
                }
            }
            Entry::Dropped { member, number, .. } => {
                running.retain(|one| (one.0, one.1) != (member, number));
                messages.get_mut(&number).unwrap().failures += 1;
            }
            Entry::GaveUp(spot) => {
                let oldest = contents.get(&spot).and_then(|(number, _)| messages.get(number));
                if oldest.is_some_and(|it| it.lane.is_some() && it.failures > 0) {
                    let is_later = |it: &&mut History| it.spot.0 == spot.0 && it.spot.1 > spot.1;
                    for message in messages.values_mut().filter(is_later) {
                        message.may_repeat |= message.deliveries + message.copies > 0;
                    }
                }
            }
            Entry::Abandons { member } => drop(abandoning.insert(member)),
            // Brokers keep leases through a restart, and those are shorter than some handlers.
            Entry::Lost { member } => abandoning.extend(rules.pops.then_some(member)),
            Entry::LocksForgotten { .. } if rules.pops => {}
            Entry::LocksForgotten { broker } => drop(forgotten_at.insert(broker, *time)),
            Entry::TopicDeleted => {
                contents.retain(|spot, _| rules.retry_queues.contains_key(spot));
                for message in messages.values_mut() {
                    message.is_skipped = true;
                }
                is_topic_new = true;
            }
            Entry::NewTopicIsKnown => is_topic_new = false,
            Entry::Copied { number, failures, is_dead } => {
                let message = messages.get_mut(&number).unwrap();
                let deserves_death = message.is_damaged
                    || message.was_given_up
                    || message.failures >= rules.max_attempts
                    || counts_lapses && message.attempt >= rules.max_attempts;
                require(!is_dead || deserves_death, "a message became a dead letter too early")?;
                message.copies += 1;
                let has_multiplied = message.copies
                    > message.failures + u32::from(message.is_damaged)
                    && !message.may_repeat;
                require(!rules.is_planned || !has_multiplied, "a failure was sent back twice")?;
                message.copied = message.copied.max(failures);
                message.is_dead |= is_dead;
            }
            Entry::Reset((queue, offset)) => {
                // The broker frees the queue for the next pop, and tells nobody.
                reset_queues.extend(rules.pops.then(|| queue.clone()));
                for (_, (number, _)) in contents.range((queue.clone(), 0)..(queue, offset)) {
                    messages.get_mut(number).unwrap().is_skipped = true;
                }
            }
            Entry::Committed(_) if is_topic_new => {}
            // An unordered pop moves the offset at once.
            Entry::Committed(_) if rules.pops && last_in_lane.is_empty() => {}
            Entry::Committed((queue, offset)) => {
                for (spot, (number, failures)) in
                    contents.range((queue.clone(), 0)..(queue, offset))
                {
                    let message = &messages[number];
                    let is_safe = acked.contains(&(spot.clone(), *number))
                        || message.copied > *failures
                        || message.is_skipped;
                    require(is_safe, &format!("a commit passed the unfinished offset {}", spot.1))?;
                }
            }
            Entry::ReportedDamage(spot) => drop(reported.insert(spot)),
        }
    }

    for (number, message) in &messages {
        if !message.is_finished() {
            return Err(format!("message {number} at {:?} was lost", message.spot));
        } else if message.is_damaged && message.is_dead && !reported.contains(&message.spot) {
            return Err(format!("the damage to message {number} was not reported"));
        }
    }
    Ok(())
}

/// Whether an ordered message may have been popped with an earlier one that has failed. A member that
/// closes does not wait for that one's next attempt, and the broker then delivers the rest again.
fn is_behind_a_failure(messages: &BTreeMap<u32, History>, number: u32) -> bool {
    let (queue, offset) = &messages[&number].spot;
    let is_before =
        |it: &&History| it.spot.0 == *queue && (offset - 64..*offset).contains(&it.spot.1);
    messages.values().filter(is_before).any(|it| it.lane.is_some() && it.failures > 0)
}

#[test]
fn the_audit_catches_planted_faults() {
    let spot = |offset: u32| (TopicQueue::default(), i64::from(offset));
    let sent =
        |number| Entry::Sent { number, spot: spot(number), lane: Some(0), is_damaged: false };
    let got = |member, number| Entry::Delivered { member, number, spot: spot(number), attempt: 1 };
    let settle =
        |number, outcome| Entry::Settled { member: 0, number, spot: spot(number), outcome };
    let ack = |number| settle(number, Outcome::Ack);
    let dead = Entry::Copied { number: 0, failures: 1, is_dead: true };
    let cases = [
        (vec![got(0, 0), ack(0), got(0, 1), ack(1), Entry::Committed(spot(2))], None),
        (vec![got(0, 0), ack(0)], Some("was lost")),
        (vec![got(0, 0), Entry::Committed(spot(1))], Some("a commit passed")),
        (
            vec![got(0, 0), settle(0, Outcome::Retry), Entry::Committed(spot(1))],
            Some("a commit passed"),
        ),
        (vec![got(0, 0), settle(0, Outcome::Retry), got(0, 1)], Some("overtook")),
        (vec![got(0, 0), got(1, 0)], Some("ran at once")),
        (vec![got(0, 0), Entry::Abandons { member: 0 }, got(0, 0)], Some("ran at once")),
        (vec![got(0, 0), ack(0), got(1, 0)], Some("repeated")),
        (vec![got(0, 0), ack(0), Entry::GaveUp(spot(0)), got(1, 0)], Some("repeated")),
        (vec![got(0, 0), settle(0, Outcome::Retry), dead], Some("too early")),
    ];
    let rules = Rules {
        pops: false,
        is_planned: true,
        max_attempts: 3,
        max_wait: None,
        retry_queues: BTreeMap::new(),
    };
    for (entries, broken) in cases {
        let all = [sent(0), sent(1)].into_iter().chain(entries);
        let result = audit(&Vec::from_iter(all.map(|entry| (Duration::ZERO, entry))), &rules);
        match broken {
            Some(rule) => assert!(result.unwrap_err().contains(rule), "{rule}"),
            None => result.unwrap(),
        }
    }
}
