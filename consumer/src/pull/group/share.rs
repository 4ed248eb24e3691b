//! Which queues this member should read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rktmq_client::{Error, ErrorKind};
use rktmq_protocol::consumer::TopicQueue;
use tokio::time::Instant;

use crate::context::Context;
use crate::health::Stage;
use crate::meters::Figures;
use crate::shielded;

/// Brokers register every 30 s, so a name server that has restarted knows them all after this time.
const ABSENCE_TIME: Duration = Duration::from_secs(35);
/// Java's pull consumers end their ids so. They take a share of the retry topic and never read it.
const PULL_CONSUMER_SUFFIX: &str = "@STREAM";

#[derive(Clone, Default)]
pub(super) struct Share {
    pub(super) queues: BTreeSet<TopicQueue>,
    /// The queues that are some other member's.
    pub(super) of_others: BTreeSet<TopicQueue>,
    pub(super) is_alone: bool,
    /// Since when name servers have not listed the broker of one of our queues.
    absent_since: BTreeMap<TopicQueue, Instant>,
    /// The queues that were given up for that. Nobody reads the messages that they may hold.
    lost: BTreeSet<TopicQueue>,
}

/// The group's members, as far as the division of queues depends on them.
#[derive(Default)]
pub(super) struct Members {
    /// Sorted. Empty until a broker has listed this member.
    pub(super) ids: Vec<String>,
    /// Those that use another client than rktmq.
    pub(super) foreign: BTreeSet<String>,
}

impl Members {
    /// The ids of those that are known not to read their retry queues.
    fn pull_consumers(&self) -> impl Iterator<Item = &String> {
        self.ids.iter().filter(|id| id.ends_with(PULL_CONSUMER_SUFFIX))
    }

    /// Whether a retry queue falls to a member of another client, which may not read it.
    pub(super) fn may_strand_retries(&self, context: &Context) -> bool {
        let queues = context.brokers.queues(&context.settings.retry_topic()).unwrap_or_default();
        let gets_some = |id: &String| {
            let share = || context.settings.allocation.share(id, self.ids.clone(), queues.clone());
            shielded(share).is_some_and(|share| !share.is_empty())
        };
        self.pull_consumers().next().is_none() && self.foreign.iter().any(gets_some)
    }

    /// This member's part of a topic's queues.
    fn divide(&self, context: &Context, topic: &str, queues: &[TopicQueue]) -> Vec<TopicQueue> {
        let Context { settings, brokers, .. } = context;
        let me = brokers.client().id();
        let share_of = |id: &str| settings.allocation.share(id, self.ids.clone(), queues.to_vec());
        if settings.is_broadcast {
            return queues.to_vec();
        } else if !settings.is_retry_topic(topic) {
            return share_of(me);
        } else if self.ids.iter().filter(|id| *id == me).count() > 1 {
            // Members with one id read the same queues, so each retry would double the copies.
            return Vec::new();
        }
        // Java's push consumers keep to their own shares, so rktmq's members divide what is stranded.
        let mut share = share_of(me);
        let stranded: Vec<TopicQueue> = self.pull_consumers().flat_map(|id| share_of(id)).collect();
        if !stranded.is_empty() {
            let is_heir =
                |id: &&String| !self.foreign.contains(*id) && !id.ends_with(PULL_CONSUMER_SUFFIX);
            let heirs = self.ids.iter().filter(is_heir).cloned().collect();
            share.extend(settings.allocation.share(me, heirs, stranded));
        }
        share
    }
}

impl Share {
    /// The share that follows this one.
    pub(super) fn next(&self, context: &Context, members: &Members) -> Self {
        let Context { settings, brokers, events, .. } = context;
        let mut next = Self { is_alone: members.ids.len() == 1, ..Self::default() };
        for topic in settings.filters.keys() {
            let listed: Vec<TopicQueue> = brokers.queues(topic).unwrap_or_else(|error| {
                // A retry topic comes into being only when a broker first needs it.
                if !settings.is_retry_topic(topic) {
                    events.error(error);
                }
                Vec::new()
            });
            let own = shielded(|| members.divide(context, topic, &listed)).unwrap_or_else(|| {
                events.error(Error::new(ErrorKind::Invalid, "the custom allocation panicked"));
                listed.iter().filter(|queue| self.queues.contains(queue)).cloned().collect()
            });
            next.queues.extend(own);
            next.of_others.extend(listed.into_iter().filter(|it| !next.queues.contains(it)));
        }

        // A broker that is not listed may well be serving, and no other member gets its queues.
        for queue in self.queues.iter().filter(|queue| brokers.is_absent(queue)) {
            let since = self.absent_since.get(queue).copied().unwrap_or_else(Instant::now);
            if since.elapsed() < ABSENCE_TIME {
                next.queues.insert(queue.clone());
                next.absent_since.insert(queue.clone(), since);
            } else if brokers.was_writable(queue) {
                // A broker that is retired on purpose is made read-only first.
                next.lost.insert(queue.clone());
                let text = format!("name servers no longer list {}; start it", queue.broker_name);
                report(context, queue, Some(Error::new(ErrorKind::NoMaster, text)));
            }
        }
        for queue in &self.lost {
            if brokers.is_listed(queue) {
                report(context, queue, None);
            } else {
                next.lost.insert(queue.clone());
            }
        }
        next
    }
}

fn report(context: &Context, lost: &TopicQueue, error: Option<Error>) {
    context.meters.queue(lost, if error.is_some() { Figures::UNKNOWN } else { Figures::default() });
    context.troubles.set(Some(lost), Stage::Route, error);
}
