//! When waiting records run out of time.
//!
//! A record's timeout does not run while it only waits for its turn at a broker that is working
//! through earlier messages. So a backlog may be much older than the timeout, and still fails
//! within the timeout once it stops draining.

use rktmq_client::{Error, ErrorKind};
use tokio::time::Instant;

use super::context::Context;
use super::lanes::{Entry, Lanes};
use super::routing::Routing;
use super::target::Target;
use crate::record::Record;
use crate::settings::Settings;

#[derive(Default)]
pub(super) struct Timeouts {
    /// No waiting record runs out of time before this.
    pub(super) earliest: Option<Instant>,
}

impl Timeouts {
    /// Must be called for each record that starts to wait.
    pub(super) fn watch(&mut self, record: &Record, settings: &Settings) {
        let expiry = expiry(record, None, settings);
        self.earliest = Some(self.earliest.map_or(expiry, |earliest| earliest.min(expiry)));
    }

    /// Takes out the records that have too little time left for an attempt, each with its error.
    pub(super) fn take_late(
        &mut self,
        lanes: &mut Lanes,
        routing: &mut Routing,
        context: &Context,
    ) -> Vec<(Record, Error)> {
        note_progress(lanes, routing, context);
        let (now, settings) = (context.now, &context.shared.settings);
        let mut late: Vec<(Record, Error)> = Vec::new();
        if self.earliest.take_if(|earliest| *earliest <= now).is_none() {
            return late;
        }
        // Records that will be late in a moment go too, so that this scan stays rare.
        let soon: Instant = now + 2 * settings.least_useful_time();
        for &lane in &lanes.occupied {
            let (entry, mut records) = (&mut lanes.all[lane], Vec::new());
            let progress_at = entry.progress_at;
            entry.lane.extract(&mut records, |record| {
                record.clock(progress_at) + settings.timeout <= soon
                    || record.submission.start_by.is_some_and(|limit| limit <= now)
            });
            let expiries = entry.lane.iter().map(|record| expiry(record, progress_at, settings));
            self.earliest = expiries.chain(self.earliest).min();
            for record in records {
                let error = why_late(&record, entry, routing, context);
                late.push((record, error));
            }
        }
        late
    }
}

/// When it becomes too late for a record's next attempt.
fn expiry(record: &Record, progress_at: Option<Instant>, settings: &Settings) -> Instant {
    let expiry = record.clock(progress_at) + settings.timeout - settings.least_useful_time();
    record.submission.start_by.map_or(expiry, |limit| limit.min(expiry))
}

/// Stops the clock of each lane that waits for a broker that is making progress.
fn note_progress(lanes: &mut Lanes, routing: &mut Routing, context: &Context) {
    let Context { brokers, now, .. } = context;
    if !routing.is_current {
        return;
    }
    for target in &mut routing.targets.all {
        let broker = &brokers[target.broker];
        target.note_progress(broker.progress_at(*now), broker.is_uploading(*now));
    }
    for &lane in &lanes.occupied {
        let entry = &mut lanes.all[lane];
        // A pinned lane whose own request hangs or fails gains nothing from other lanes' answers.
        let has_failed = entry.lane.head().is_some_and(Record::has_failed);
        let is_stuck = entry.pin.is_some() && (entry.in_flight || has_failed);
        let counts = |target: &&Target| !is_stuck || brokers[target.broker].is_uploading(*now);
        let targets = routing.targets_of(entry, brokers).filter(counts);
        entry.progress_at =
            targets.filter_map(|target| target.progress_at).max().max(entry.progress_at);
    }
}

/// The record's own last error, or else the newest one that has kept its lane from moving.
fn why_late(record: &Record, entry: &Entry, routing: &Routing, context: &Context) -> Error {
    let targets = || routing.targets_of(entry, &context.brokers);
    let errors =
        targets().filter_map(|target| target.last_error.as_ref()).chain(&routing.last_error);
    let newest = errors.max_by_key(|(at, _)| *at).filter(|(at, _)| *at >= record.admitted);
    if let Some(error) = record.last_error().or(newest.map(|(_, error)| error)) {
        return error.clone();
    }
    let waited = context.now - record.admitted;
    let mut brokers = targets().map(|target| &context.brokers[target.broker]);
    if let Some(dialling) = brokers.find(|broker| broker.dial_wait_end().is_some()) {
        let text = format!("it waited {waited:.1?} for a connection to {}", dialling.address);
        return Error::new(ErrorKind::BrokerUnreachable, text);
    }
    let reason = if routing.is_current { "a broker to take it" } else { "a route" };
    let text = format!("it waited {waited:.1?} for {reason}; check the servers' health");
    Error::new(ErrorKind::Timeout, text)
}
