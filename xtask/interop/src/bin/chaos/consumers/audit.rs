//! What one group's deliveries show.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::delivery::Delivery;
use super::load::Sent;
use crate::figure::Figure;

const MIN_RATE: u64 = 1000;

/// Moments of the schedule, in epoch microseconds.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    /// Members join and leave in a planned way from here.
    pub(super) planned_from: i64,
    /// Until here nothing has failed.
    pub(super) faults_from: i64,
}

pub(super) fn rate(sent: &Sent) -> Figure {
    let total: u32 = sent.counts.iter().sum();
    let rate = f64::from(total) / sent.elapsed.as_secs_f64();
    Figure::at_least("messages sent in a second", rate as u64, MIN_RATE)
}

/// How many acknowledged messages have not been delivered.
pub(crate) fn missing(counts: &[u32], deliveries: &[Delivery]) -> usize {
    let acknowledged = deliveries.iter().filter(|d| d.number < counts[d.key as usize]);
    let delivered: HashSet<(u32, u32)> = acknowledged.map(|d| (d.key, d.number)).collect();
    counts.iter().sum::<u32>() as usize - delivered.len()
}

/// How many deliveries since the first fault were of a record that had been delivered before.
pub(super) fn repeats_from_faults(deliveries: &[Delivery], marks: Marks) -> usize {
    let mut seen: HashSet<&str> = HashSet::new();
    let repeats = deliveries.iter().filter(|delivery| !seen.insert(&delivery.record));
    repeats.filter(|delivery| delivery.handled_micros >= marks.faults_from).count()
}

/// `deliveries` are in the order in which they were handled.
pub(super) fn figures(
    sent: &Sent,
    deliveries: &[Delivery],
    ordered: bool,
    marks: Marks,
    pause_limit: Duration,
) -> Vec<Figure> {
    let mut seen: HashSet<&str> = HashSet::new();
    let mut planned_repeats = 0;
    let mut last_of_queue: HashMap<&str, i64> = HashMap::new();
    let (mut planned_pause, mut later_pause) = (Duration::ZERO, Duration::ZERO);
    for delivery in deliveries {
        // A queue is paused while it has a message waiting and delivers none.
        let (stored, handled) = (delivery.stored_millis * 1000, delivery.handled_micros);
        let before = last_of_queue.insert(delivery.queue(), handled).unwrap_or(0);
        let pause = Duration::from_micros((handled - stored.max(before)).max(0) as u64);
        let is_first = seen.insert(&delivery.record);
        if handled >= marks.faults_from {
            later_pause = later_pause.max(pause);
            continue;
        }
        planned_repeats += usize::from(!is_first);
        if handled >= marks.planned_from {
            planned_pause = planned_pause.max(pause);
        }
    }
    let mut figures = vec![
        Figure::shown("delivered", seen.len()),
        Figure::zero("lost", missing(&sent.counts, deliveries)),
        Figure::zero("duplicates from planned restarts", planned_repeats),
        Figure::under("longest pause in a planned hand-over", Some(planned_pause), pause_limit),
        Figure::shown("duplicates from the faults", repeats_from_faults(deliveries, marks)),
        Figure::shown("longest pause in the faults", format!("{:.1} s", later_pause.as_secs_f64())),
    ];
    if ordered {
        figures.push(Figure::zero("first deliveries out of order", out_of_order(deliveries)));
    }
    figures
}

/// Counts the first deliveries that came after a later message of their key.
pub(crate) fn out_of_order(deliveries: &[Delivery]) -> usize {
    let mut seen: HashSet<(u32, u32)> = HashSet::new();
    let mut highest: HashMap<u32, u32> = HashMap::new();
    let mut count = 0;
    for &Delivery { key, number, .. } in deliveries {
        let highest = highest.entry(key).or_default();
        if seen.insert((key, number)) && number < *highest {
            count += 1;
        }
        *highest = number.max(*highest);
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the figures that miss their limits. Faults begin at second 10.
    fn missed(deliveries: &[(u32, i64)]) -> Vec<&'static str> {
        let line = |(number, second): &(u32, i64)| {
            format!("ordered 0 {number} {} {} b/0/{number}", number * 1000, second * 1_000_000)
        };
        let deliveries: Vec<Delivery> =
            deliveries.iter().map(|d| line(d).parse().unwrap()).collect();
        let sent = Sent { counts: vec![2], elapsed: Duration::ZERO };
        let marks = Marks { planned_from: 0, faults_from: 10_000_000 };
        let late = deliveries.iter().filter(|delivery| delivery.handled_micros >= 10_000_000);
        assert_eq!(repeats_from_faults(&deliveries, marks), late.count());
        let figures = figures(&sent, &deliveries, true, marks, Duration::from_secs(3));
        figures.iter().filter(|figure| !figure.is_met()).map(|figure| figure.name).collect()
    }

    #[test]
    fn each_broken_rule_is_caught_and_a_replay_after_a_fault_is_allowed() {
        assert_eq!(missed(&[(0, 0), (1, 1), (0, 11), (1, 11)]), [""; 0]);
        assert_eq!(missed(&[(0, 0)]), ["lost"]);
        assert_eq!(missed(&[(0, 0), (1, 1), (1, 2)]), ["duplicates from planned restarts"]);
        assert_eq!(missed(&[(0, 0), (1, 5)]), ["longest pause in a planned hand-over"]);
        assert_eq!(missed(&[(1, 1), (0, 2)]), ["first deliveries out of order"]);
    }
}
