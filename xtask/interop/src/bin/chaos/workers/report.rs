//! How long healthy keys waited in each case, and how soon its cause was named.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use super::alarms::Alarms;
use crate::consumers::delivery::Delivery;
use crate::figure::Figure;

const NAMING_LIMIT: Duration = Duration::from_secs(30);

/// One stretch of the schedule.
pub(super) struct Case {
    pub(super) name: &'static str,
    /// In epoch microseconds.
    pub(super) times: Range<i64>,
    /// The longest that a healthy key may wait.
    pub(super) limit: Duration,
    /// An alarm names the cause if it has one of these. A healthy stretch has none.
    pub(super) causes: &'static [&'static str],
    /// A broker that is dead, so that its keys are not healthy.
    pub(super) dead_broker: Option<&'static str>,
}

impl Case {
    /// The longest time until the first delivery of a message that was stored in this stretch.
    fn longest_wait(&self, deliveries: &[Delivery]) -> Option<Duration> {
        let mut seen: HashSet<&str> = HashSet::new();
        let first = deliveries.iter().filter(|delivery| seen.insert(&delivery.record));
        let healthy = first.filter(|delivery| {
            self.times.contains(&(delivery.stored_millis * 1000))
                && self.dead_broker.is_none_or(|broker| !delivery.record.starts_with(broker))
        });
        healthy.map(|it| micros(it.handled_micros - it.stored_millis * 1000)).max()
    }

    /// Returns whether rktmq's figures met their limits.
    pub(super) fn print(&self, ours: &[Delivery], javas: &[Delivery], alarms: &Alarms) -> bool {
        let wait =
            |name, deliveries| Figure::under(name, self.longest_wait(deliveries), self.limit);
        let mut figures = vec![
            wait("longest wait of a healthy key", ours),
            wait("the same with Java", javas).without_limit(),
        ];
        let alarms = alarms.within(&self.times);
        let names_cause = |text: &str| self.causes.iter().any(|cause| text.contains(cause));
        let first = alarms.iter().find(|(_, text)| self.causes.is_empty() || names_cause(text));
        figures.push(match self.causes {
            [] => Figure::zero("alarms", alarms.len()),
            _ => {
                let delay = first.map(|(time, _)| micros(time - self.times.start));
                Figure::under("the cause was named after", delay, NAMING_LIMIT)
            }
        });
        println!("    {}:", self.name);
        for figure in &figures {
            println!("      {figure}");
        }
        for source in ["metric", "health", "doctor"] {
            let is_shown = |text: &str| self.causes.is_empty() || names_cause(text);
            let mut of_source = alarms.iter().filter(|(_, text)| text.starts_with(source));
            if let Some((time, text)) = of_source.find(|(_, text)| is_shown(text)) {
                println!("        after {:.1?}, {text}", micros(time - self.times.start));
            }
        }
        figures.iter().all(Figure::is_met)
    }
}

fn micros(count: i64) -> Duration {
    Duration::from_micros(count.max(0) as u64)
}
