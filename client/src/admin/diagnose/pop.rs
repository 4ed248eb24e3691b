//! What the offsets of a group that pops, or has popped, cannot show.

use rktmq_protocol::pop::Store;

use super::group::{STUCK_FOR_CERTAIN, names};
use super::{Finding, FindingKind as Kind};
use crate::admin::group::{GroupMember, QueueLag, Servers};

pub(super) fn findings(
    subject: &str,
    servers: &Servers<'_>,
    members: &[GroupMember],
    queues: &[QueueLag],
) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for member in members {
        let oldest = member.report.iter().flat_map(|report| &report.oldest_unfinished).next();
        if let Some((id, age)) = oldest.filter(|(_, age)| *age >= STUCK_FOR_CERTAIN) {
            let detail = format!(
                "member {} has had a message for {} s; its id is {id}",
                member.id,
                age.as_secs()
            );
            findings.push(Kind::StuckMessage.about(subject, detail));
        }
    }
    let is_stranded = |queue: &&QueueLag| {
        Store::retried_topic(servers.group, &queue.topic).is_some()
            && queue.waiting() > 0
            && queue.owners.as_ref().is_some_and(Vec::is_empty)
    };
    let stranded: Vec<&QueueLag> = queues.iter().filter(is_stranded).collect();
    if !stranded.is_empty() {
        let count: i64 = stranded.iter().map(|queue| queue.waiting()).sum();
        let detail = format!("{count} retries wait in {}, which no member reads", names(&stranded));
        findings.push(Kind::StrandedRetries.about(subject, detail));
    }
    findings
}
