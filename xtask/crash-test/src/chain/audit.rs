//! The shipping tables against the events that the order service committed.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Context, Result, ensure};

use crate::database::{Instance, ask_once};
use crate::process::Events;

/// The committed events and timers that were not cancelled.
pub(super) const DUE: &str = "SELECT line FROM events WHERE kind <> 'cancelled'";

#[derive(Default, PartialEq, Eq)]
struct Faults {
    missing: usize,
    repeated: usize,
    unwanted: usize,
    out_of_order: usize,
}

impl Faults {
    /// `effects` are in the order in which they happened.
    fn find(due: &HashSet<String>, effects: &[String]) -> Result<Self> {
        let mut faults = Self::default();
        let mut seen: HashSet<&String> = HashSet::new();
        let mut last_numbers: HashMap<&str, u64> = HashMap::new();
        for line in effects {
            if !seen.insert(line) {
                faults.repeated += 1;
            } else if !due.contains(line) {
                faults.unwanted += 1;
            }
            let (_, rest) = line.split_once(' ').context("an event without a key")?;
            let (key, number) = rest.split_once(' ').context("an event without a number")?;
            let number: u64 = number.parse()?;
            // Timers have the number 0, and no order.
            let last = last_numbers.insert(key, number).unwrap_or(0);
            faults.out_of_order += usize::from(number != 0 && number != last + 1);
        }
        faults.missing = due.iter().filter(|line| !seen.contains(line)).count();
        Ok(faults)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { missing, repeated, unwanted, out_of_order } = self;
        write!(
            f,
            "{missing} effects missing, {repeated} repeated, {unwanted} of rolled-back or \
             cancelled events, {out_of_order} out of order"
        )
    }
}

pub(super) async fn run(title: &str, instance: &Instance, events: &Events) -> Result<()> {
    let due: HashSet<String> = ask_once(instance, DUE).await?.into_iter().collect();
    let cancelled =
        ask_once(instance, "SELECT line FROM events WHERE kind = 'cancelled'").await?.len();
    let timers = due.iter().filter(|line| line.contains(".timer")).count();
    let faults =
        Faults::find(&due, &ask_once(instance, "SELECT line FROM shipments ORDER BY n").await?)?;
    let naive = ask_once(instance, "SELECT line FROM naive_shipments ORDER BY n").await?;
    let naive = Faults::find(&due, &naive)?;

    // What the service was told must be what the database did.
    let committed: HashSet<&str> = due.iter().filter_map(|line| line.split('.').next()).collect();
    let mut misled = 0;
    for (result, is_kept) in [("commit", true), ("rollback", false)] {
        misled += events
            .all(result)
            .iter()
            .filter(|name| committed.contains(&***name) != is_kept)
            .count();
    }
    let count = |event| events.count(event);
    let numbers = |event| events.all(event).into_iter().filter_map(|text| text.parse::<u64>().ok());
    let lost: u64 = numbers("lost").sum();
    let takeover = numbers("takeover").max().map_or("not timed".into(), |ms| format!("{ms} ms"));
    println!(
        "{title}\n  \
         {} transactions: {} committed, {} rolled back, {} handlers dropped; {misled} wrong results\n  \
         {} messages, of which {timers} timers; {cancelled} more timers cancelled\n  \
         {} kills of the order service, {} of the shipping service, {} freezes\n  \
         {} broker outages; {lost} acknowledged messages lost by a broker and sent again\n  \
         the longest takeover: {takeover}; the inbox dropped {} duplicates\n  \
         with the inbox: {faults}\n  \
         without it: {naive}",
        count("transaction"),
        committed.len(),
        count("rollback"),
        count("disconnect"),
        due.len(),
        count("kill-Orders"),
        count("kill-Shipping"),
        count("freezing"),
        count("outage"),
        count("duplicate"),
    );
    ensure!(faults == Faults::default() && misled == 0, "the audit failed");
    ensure!(naive.repeated > 0, "the audit found no fault without the inbox");
    ensure!(lost > 0, "no acknowledged message was cut from the broker's log");
    ensure!(timers > 0 && cancelled > 0, "no timer fired, or none was cancelled");
    Ok(())
}
