//! What keeps a group from a queue, whatever its members do.

use super::group::names;
use super::{Finding, FindingKind as Kind};
use crate::admin::group::{GroupRules, QueueLag};

/// The faults that brokers' settings and stored offsets show.
pub(super) struct Obstacles<'a> {
    pub(super) rules: &'a [GroupRules],
    pub(super) queues: &'a [QueueLag],
}

impl Obstacles<'_> {
    /// Whether one of the findings explains why this queue stands still or has no owner.
    pub(super) fn block(&self, queue: &QueueLag) -> bool {
        let refuses = |rules: &GroupRules| {
            rules.config.as_ref().is_none_or(|config| !config.may_consume)
                || rules.forbidden.contains(&queue.topic)
        };
        let mut on_broker = self.rules.iter().filter(|rules| *rules.broker == *queue.queue.broker);
        queue.is_beyond_end() || on_broker.any(refuses)
    }

    /// `wanted` are the queues that running members should be reading.
    pub(super) fn findings(
        &self,
        subject: &str,
        topic: Option<&str>,
        wanted: &[&QueueLag],
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for GroupRules { broker, config, forbidden } in self.rules {
            match config {
                Some(config) if !config.may_consume => findings.push(
                    Kind::GroupDisabled.about(subject, format!("may not read from {broker}")),
                ),
                // Without members this is no fault: most brokers create a group for its first.
                None if wanted.iter().any(|it| *it.queue.broker == **broker) => {
                    let detail = format!("{broker} does not have the group, and serves it nothing");
                    findings.push(Kind::GroupNotOnBroker.about(subject, detail));
                }
                _ => {}
            }
            for name in forbidden.iter().filter(|name| topic.is_none_or(|topic| topic == *name)) {
                let detail = format!("may not read {name} from {broker}");
                findings.push(Kind::TopicForbidden.about(subject, detail));
            }
        }
        let beyond: Vec<&QueueLag> = self.queues.iter().filter(|it| it.is_beyond_end()).collect();
        if !beyond.is_empty() {
            let detail = format!("its offset is beyond the end of {}", names(&beyond));
            findings.push(Kind::OffsetBeyondEnd.about(subject, detail));
        }
        findings
    }
}
