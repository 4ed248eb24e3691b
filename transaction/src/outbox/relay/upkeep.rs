//! The active relay's work besides sending. Rows that it makes `ready` go to the dispatcher by number.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use rktmq_producer::Queue;
use sqlx::Result;
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep};

use super::Term;
use super::store::{Change, FIRST_TURN, MAX_ROWS, SentRow, Turn, Version};
use crate::sql::{Expected, Outage, Proof, Verifier};

/// A timer is at most this late, as on a broker.
const TIMER_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const MIN_VERIFY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_VERIFY_INTERVAL: Duration = Duration::from_secs(5);
/// A row that was missed before, and has failed this often, is not sent again.
const MAX_FAILURES: i64 = 8;

pub(super) async fn start_timers(term: &Term, passed: &Sender<Vec<i64>>) -> Infallible {
    let mut outage = Outage::default();
    let mut after = FIRST_TURN;
    loop {
        let started = term.store.start_timers(after).await;
        let started = outage.watch("start the outbox's timers", started).unwrap_or_default();
        let first = started.numbers.first().copied();
        if first.is_some() {
            let _ = passed.send(started.numbers).await;
        }
        after = started.next.unwrap_or(FIRST_TURN);
        match first.filter(|_| started.next.is_some()) {
            // A flood of timers starts only as it is sent, or new rows would wait behind it all.
            Some(seq) => wait_until_sent(term, seq).await,
            None => sleep(TIMER_INTERVAL).await,
        }
    }
}

/// Gives up soon, since the row's destination may be sick.
async fn wait_until_sent(term: &Term, seq: i64) {
    let deadline = Instant::now() + TIMER_INTERVAL;
    let is_ready = async || term.store.ready(seq..seq + 1, 1).await.is_ok_and(|it| it == [seq]);
    while Instant::now() < deadline && is_ready().await {
        sleep(Duration::from_millis(10)).await;
    }
}

/// Walks slowly over all `ready` rows, for any that the cursor cannot know of: one that an operator
/// has changed, or one whose statement had timed out and ran after all.
pub(super) async fn sweep(term: &Term, passed: &Sender<Vec<i64>>) -> Infallible {
    let mut outage = Outage::default();
    let mut from = i64::MIN + 1;
    let mut pause = SWEEP_INTERVAL;
    loop {
        sleep(pause).await;
        let started = Instant::now();
        let page = async {
            term.store.normalize().await?;
            term.store.prune(term.settings.retention).await?;
            term.store.ready(from..i64::MAX, MAX_ROWS).await
        };
        let numbers = outage.watch("sweep the outbox", page.await).unwrap_or_default();
        // It walks over deleted rows too, as many as an old snapshot keeps.
        pause = SWEEP_INTERVAL.max(20 * started.elapsed());
        from = numbers.get(MAX_ROWS - 1).map_or(i64::MIN + 1, |last| last + 1);
        if !numbers.is_empty() {
            let _ = passed.send(numbers).await;
        }
    }
}

pub(super) async fn verify(term: &Term, passed: &Sender<Vec<i64>>) -> Infallible {
    let verify_after = term.settings.verify_after;
    let mut verification = Verification {
        term,
        passed,
        verifier: Verifier::patient(term.producer.client(), verify_after),
        began: Instant::now(),
        after: FIRST_TURN,
        starts_over_at: Instant::now(),
        has_warned: false,
    };
    let mut outage = Outage::default();
    loop {
        let round = outage.watch("verify the outbox's deliveries", verification.round().await);
        // While rows keep coming due, small rounds hold up the sending less than large ones.
        let pause = verify_after / if round == Some(true) { 100 } else { 20 };
        sleep(pause.clamp(MIN_VERIFY_INTERVAL, MAX_VERIFY_INTERVAL)).await;
    }
}

struct Verification<'a> {
    term: &'a Term,
    passed: &'a Sender<Vec<i64>>,
    verifier: Verifier,
    began: Instant,
    /// The last row that was looked for.
    after: Turn,
    /// When to go back for the rows that got no proof. That walks over the deleted ones too.
    starts_over_at: Instant,
    has_warned: bool,
}

impl Verification<'_> {
    /// Deletes the rows whose messages are found on their brokers, and has the lost ones sent again.
    /// Returns whether more rows had come due.
    async fn round(&mut self) -> Result<bool> {
        self.verifier.begin_round();
        let last_round_ended_at = self.after;
        let mut starts_over = self.starts_over_at <= Instant::now();
        if starts_over {
            self.after = FIRST_TURN;
        }
        loop {
            let asked_at = Instant::now();
            let rows = self.term.store.sent(self.after, self.term.settings.verify_after).await?;
            if std::mem::take(&mut starts_over) {
                self.starts_over_at = asked_at + 50 * asked_at.elapsed();
            }
            let proofs = self.look_for(&rows, asked_at - self.began).await;
            self.settle(&rows, proofs).await?;
            self.after = rows.last().map_or(self.after, SentRow::turn);
            if rows.len() < MAX_ROWS {
                return Ok(self.after > last_round_ended_at);
            }
        }
    }

    /// The rows that are younger than `own_age` were noted in this term, so their times tell the runs.
    async fn look_for(&mut self, rows: &[SentRow], own_age: Duration) -> Vec<Proof> {
        let mut runs: HashMap<(&str, &Queue, i64), Vec<usize>> = HashMap::new();
        for (index, row) in
            rows.iter().enumerate().filter(|(_, row)| row.age < own_age && row.sent_ms % 2 == 0)
        {
            runs.entry((&row.message.topic, &row.message.place.queue, row.sent_ms))
                .or_default()
                .push(index);
        }
        let runs: Vec<Vec<usize>> = runs.into_values().collect();
        let last_of = |run: &Vec<usize>| {
            run.iter().map(|&index| &rows[index].message).max_by_key(|it| it.place.offset)
        };
        let witnesses: Vec<&Expected> = runs.iter().filter_map(last_of).collect();

        let mut proofs: Vec<Option<Proof>> = vec![None; rows.len()];
        for (run, proof) in runs.iter().zip(self.verifier.verify(&witnesses).await) {
            if !matches!(proof, Proof::Lost | Proof::BeyondEnd) {
                for &index in run {
                    proofs[index] = Some(proof.clone());
                }
            }
        }
        let open = rows.iter().zip(&proofs).filter(|(_, proof)| proof.is_none());
        let open: Vec<&Expected> = open.map(|(row, _)| &row.message).collect();
        let mut rest = self.verifier.verify(&open).await.into_iter();
        proofs.into_iter().filter_map(|proof| proof.or_else(|| rest.next())).collect()
    }

    async fn settle(&mut self, rows: &[SentRow], proofs: Vec<Proof>) -> Result<()> {
        let mut delivered: Vec<Version> = Vec::new();
        let mut lost: Vec<Version> = Vec::new();
        let mut parked: Vec<Version> = Vec::new();
        for (row, proof) in rows.iter().zip(proofs) {
            match proof {
                Proof::Found => delivered.push(row.version),
                // The broker's acknowledgement is then the best proof there is.
                Proof::Unreadable => {
                    delivered.push(row.version);
                    if row.message.place.offset >= 0
                        && !std::mem::replace(&mut self.has_warned, true)
                    {
                        let topic = &row.message.topic;
                        tracing::warn!(
                            topic,
                            "cannot verify deliveries; let the account read the topic"
                        );
                    }
                }
                Proof::Unknown(_) => {}
                Proof::GivenUp if row.was_missed => parked.push(row.version),
                _ if row.was_missed && row.version.failures >= MAX_FAILURES => {
                    parked.push(row.version)
                }
                Proof::Lost | Proof::BeyondEnd | Proof::GivenUp => lost.push(row.version),
            }
        }
        self.term.change(Change::Delivered(&delivered)).await?;
        self.term.mark_lost(Change::Parked(&parked), parked.len()).await?;
        self.term.mark_lost(Change::Lost(&lost), lost.len()).await?;
        if !lost.is_empty() {
            let mut numbers: Vec<i64> = lost.iter().map(|row| row.seq).collect();
            numbers.sort();
            let _ = self.passed.send(numbers).await;
        }
        Ok(())
    }
}
