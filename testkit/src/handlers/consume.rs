//! A consumer group's requests about its members, offsets and locks.

use rktmq_protocol::consumer::{
    CheckFilter, CommitOffset, GetConnections, GetMembers, GetProgress, GetTopicGroups,
    GroupConfig, GroupConfigs, Groups, LockQueues, Locked, Member, Members, Progress, QueryOffset,
    QueueProgress, TopicQueue, UnlockQueues,
};
use rktmq_protocol::header::OffsetResponse;
use rktmq_protocol::heartbeat::ConsumerData;
use rktmq_protocol::route::perm;
use rktmq_protocol::{Frame, ResponseCode, name};

use super::filter::Filter;
use super::step::{Handled, success};
use crate::state::{GroupQueue, Peer, Refusal, Role, World};

/// The group of operators' tools, which every broker has from its start.
const TOOLS_GROUP: &str = "TOOLS_CONSUMER";

impl World {
    /// One group of a heartbeat. The proxy keeps heartbeats from the brokers, so behind it a group
    /// begins at its first pull, and its retry topic at its first retry.
    pub(crate) fn join(&mut self, peer: Peer, request: &Frame, id: &str, data: ConsumerData) {
        let (group, node) = (data.group.clone(), &self.nodes[peer.node]);
        let (role, master, is_5x) = (node.role, node.master, node.is_5x());
        let exists = role == Role::Proxy || self.find_or_create_group(master, &group).is_ok();
        if !exists && is_5x {
            return;
        } else if exists && role == Role::Master {
            self.ensure_topic(master, &format!("{}{group}", name::RETRY_PREFIX));
        }
        let member = Member {
            client_id: id.into(),
            address: peer.address.to_string(),
            language: request.language.name().unwrap_or("OTHER").into(),
            version: request.version.0,
        };
        let node = &mut self.nodes[peer.node];
        if node.membership.join(peer.link, member, data) {
            node.notify_members(&group);
        }
    }

    pub(crate) fn has_group(&self, master: usize, group: &str) -> bool {
        group == TOOLS_GROUP || self.nodes[master].groups.contains(group)
    }

    pub(crate) fn find_or_create_group(
        &mut self,
        master: usize,
        group: &str,
    ) -> Result<(), Refusal> {
        if self.has_group(master, group) {
            return Ok(());
        } else if !self.settings.auto_create_groups {
            let remark = format!("subscription group [{group}] does not exist");
            return Err(Refusal(ResponseCode::SUBSCRIPTION_GROUP_NOT_EXIST, remark));
        }
        self.nodes[master].groups.insert(group.into());
        Ok(())
    }

    /// Whether the account may pull as the request's group, and the group may pull at all.
    pub(crate) fn check_puller(&self, master: usize, pull: &Frame) -> Result<(), Refusal> {
        let node = &self.nodes[master];
        let key = pull.fields.get("AccessKey").unwrap_or("");
        let group = pull.fields.get("consumerGroup").unwrap_or("");
        let is_denied = node.read_rules.denied.contains(&(key.into(), group.into()));
        if is_denied && node.is_5x() {
            let remark = format!("User:{key} has no permission to access Group:{group}");
            Err(Refusal(ResponseCode::NO_PERMISSION, remark))
        } else if is_denied {
            Err(Refusal::system(format!("AclException: No default permission for group:{group}")))
        } else if node.read_rules.disabled.contains(group) {
            let remark = format!("subscription group no permission, {group}");
            Err(Refusal(ResponseCode::NO_PERMISSION, remark))
        } else {
            Ok(())
        }
    }

    pub(crate) fn all_groups(&self, master: usize, request: &Frame) -> Handled {
        let names = self.nodes[master].groups.iter().map(String::as_str).chain([TOOLS_GROUP]);
        let rules = &self.nodes[master].read_rules;
        let mut all = GroupConfigs::default();
        for name in names {
            let mut config = GroupConfig::default();
            config.may_consume = !rules.disabled.contains(name);
            all.groups.insert(name.into(), config);
        }
        for (group, topic) in &rules.forbidden {
            all.forbidden.entry(group.clone()).or_default().insert(topic.clone(), perm::READ);
        }
        success(request, &all)
    }

    pub(crate) fn members(&mut self, peer: Peer, request: &Frame) -> Handled {
        let group = request.parse::<GetMembers>()?.consumer_group;
        match self.nodes[peer.node].membership.group(&group) {
            Some(table) => success(request, &Members { ids: table.ids() }),
            None => Err(Refusal::system(format!("no consumer for this group, {group}"))),
        }
    }

    pub(crate) fn connections(&mut self, peer: Peer, request: &Frame) -> Handled {
        let group = request.parse::<GetConnections>()?.consumer_group;
        match self.nodes[peer.node].membership.group(&group) {
            Some(table) => success(request, &table.connections()),
            None => {
                let remark = format!("the consumer group[{group}] not online");
                Err(Refusal(ResponseCode::CONSUMER_NOT_ONLINE, remark))
            }
        }
    }

    pub(crate) fn check_filter(&self, request: &Frame) -> Handled {
        let CheckFilter { subscription, .. } = request.parse()?;
        self.check_sql_allowed(&subscription)?;
        if Filter::of(&subscription).is_none() {
            let remark = format!("Invalid MessageSelector {}", subscription.expression);
            return Err(Refusal(ResponseCode::SUBSCRIPTION_PARSE_FAILED, remark));
        }
        success(request, &())
    }

    /// A slave copies its master's offsets over its own, so its own count only while the master
    /// is down.
    pub(crate) fn stored_offset(&self, node: usize, place: &GroupQueue) -> Option<i64> {
        let master = &self.nodes[self.nodes[node].master];
        let own = self.nodes[node].offsets.get(place).filter(|_| !master.running);
        own.or_else(|| master.offsets.get(place))
    }

    pub(crate) fn store_offset(&mut self, node: usize, place: GroupQueue, offset: i64) {
        let server = &mut self.nodes[node];
        if server.role == Role::Master && self.settings.retention.is_none() {
            let queue = server.topic_queue(&place.topic, place.queue_id);
            self.commits.entry(place.group.clone()).or_default().push((queue, offset));
        }
        server.offsets.set(place, offset);
        self.changed.notify_waiters();
    }

    /// With nothing stored, a broker answers 0 for a queue that still has its first message.
    pub(crate) fn query_offset(&self, node: usize, request: &Frame) -> Handled {
        let QueryOffset { consumer_group, topic, queue_id, zero_if_not_found, .. } =
            request.parse()?;
        let stored = self.stored_offset(node, &GroupQueue::new(&consumer_group, &topic, queue_id));
        let (min, max) = self.log.bounds(self.nodes[node].master, &topic, queue_id);
        let answers_zero = !self.nodes[node].is_5x() || max > 0 && zero_if_not_found != Some(false);
        match stored.filter(|&offset| offset >= 0) {
            Some(offset) => success(request, &OffsetResponse { offset }),
            None if min == 0 && answers_zero => success(request, &OffsetResponse { offset: 0 }),
            None => {
                let remark = "Not found, maybe this group consumer boot first";
                Err(Refusal::new(ResponseCode::QUERY_NOT_FOUND, remark))
            }
        }
    }

    pub(crate) fn commit_offset(&mut self, node: usize, request: &Frame) -> Handled {
        let CommitOffset { consumer_group: group, topic, queue_id, offset, .. } =
            request.parse()?;
        let (master, is_5x) = (self.nodes[node].master, self.nodes[node].is_5x());
        if is_5x && !self.has_group(master, &group) {
            let remark = format!("Group {group} not exist!");
            return Err(Refusal(ResponseCode::SUBSCRIPTION_GROUP_NOT_EXIST, remark));
        } else if is_5x && !self.nodes[master].topics.contains_key(&topic) {
            return Err(Refusal(
                ResponseCode::TOPIC_NOT_EXIST,
                format!("Topic {topic} not exist!"),
            ));
        }
        let place = GroupQueue::new(&group, &topic, queue_id);
        if self.nodes[node].offsets.is_resetting(&place) {
            return Err(Refusal::new(ResponseCode::SUCCESS, "Offset has been previously reset"));
        }
        self.store_offset(node, place, offset);
        success(request, &())
    }

    pub(crate) fn lock_queues(&mut self, node: usize, request: &Frame) -> Handled {
        let LockQueues { consumer_group, client_id, mut queues } = request.parse()?;
        queues.retain(|queue| self.nodes[node].locks.lock(&consumer_group, queue, &client_id));
        success(request, &Locked { queues: queues.into_iter().collect() })
    }

    pub(crate) fn unlock_queues(&mut self, node: usize, request: &Frame) -> Handled {
        let UnlockQueues { consumer_group, client_id, queues } = request.parse()?;
        for queue in &queues {
            self.nodes[node].locks.unlock(&consumer_group, queue, &client_id);
        }
        success(request, &())
    }

    /// A group with members shows only the topics that it subscribes to now.
    pub(crate) fn progress(&self, node: usize, request: &Frame) -> Handled {
        let GetProgress { consumer_group: group, topic } = request.parse()?;
        let (master, table) = (self.nodes[node].master, self.nodes[node].membership.group(&group));
        let mut topics = match topic {
            Some(topic) => [topic].into(),
            None => self.nodes[master].offsets.topics(&group),
        };
        topics.retain(|topic| table.is_none_or(|table| table.subscriptions.contains_key(topic)));
        let mut progress = Progress::default();
        for queue in topics.iter().flat_map(|topic| self.nodes[master].read_queues(topic)) {
            let TopicQueue { topic, queue_id, .. } = &queue;
            let place = GroupQueue::new(&group, topic, *queue_id);
            let offset = self.stored_offset(node, &place).unwrap_or(0);
            let mut handled = self.log.read(master, topic, *queue_id, offset - 1);
            let last = handled.next().filter(|message| message.queue_offset == offset - 1);
            let entry = QueueProgress {
                broker_offset: self.log.bounds(master, topic, *queue_id).1,
                consumer_offset: offset,
                pull_offset: offset,
                last_timestamp: last.map_or(0, |message| message.store_timestamp),
            };
            drop(handled);
            progress.queues.insert(queue, entry);
        }
        success(request, &progress)
    }

    /// The groups that have a stored offset for the topic, or a member that subscribes to it.
    pub(crate) fn topic_groups(&self, node: usize, request: &Frame) -> Handled {
        let GetTopicGroups { topic } = request.parse()?;
        let membership = &self.nodes[node].membership;
        let mut names = self.nodes[self.nodes[node].master].offsets.groups(&topic);
        names.extend(membership.names().into_iter().filter(|name| {
            membership.group(name).is_some_and(|table| table.subscriptions.contains_key(&topic))
        }));
        success(request, &Groups { names })
    }
}
