//! The consumer groups that one server knows from heartbeats.

use std::collections::BTreeMap;

use rktmq_protocol::consumer::{Connections, Member};
use rktmq_protocol::heartbeat::{ConsumerData, MessageModel, Subscription};

/// A member is a connection, so a client that heartbeats on two is listed twice.
#[derive(Default)]
pub(crate) struct Membership {
    groups: BTreeMap<String, GroupTable>,
}

#[derive(Default)]
pub(crate) struct GroupTable {
    /// By connection.
    pub(crate) members: BTreeMap<u64, Member>,
    /// One for each topic, shared by all members.
    pub(crate) subscriptions: BTreeMap<String, Subscription>,
    last_heartbeat: ConsumerData,
}

impl Membership {
    pub(crate) fn group(&self, name: &str) -> Option<&GroupTable> {
        self.groups.get(name)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.groups.keys().cloned().collect()
    }

    /// The groups in which this connection is a member.
    pub(crate) fn groups_of(&self, link: u64) -> Vec<String> {
        let joined = self.groups.iter().filter(|(_, table)| table.members.contains_key(&link));
        joined.map(|(name, _)| name.clone()).collect()
    }

    /// Applies a heartbeat, and returns whether the members or the set of topics changed.
    /// A changed filter alone does not count.
    pub(crate) fn join(&mut self, link: u64, member: Member, data: ConsumerData) -> bool {
        let table = self.groups.entry(data.group.clone()).or_default();
        let is_new = table.members.insert(link, member).is_none();
        let mut old = std::mem::take(&mut table.subscriptions);
        let mut has_new_topic = false;
        for offered in &data.subscriptions {
            let known = old.remove(&offered.topic);
            has_new_topic |= known.is_none();
            let kept = known.filter(|known| known.version >= offered.version);
            let kept = kept.unwrap_or_else(|| offered.clone());
            table.subscriptions.insert(offered.topic.clone(), kept);
        }
        table.last_heartbeat = data;
        // What is left in `old` are the topics that this heartbeat did not list.
        is_new || has_new_topic || !old.is_empty()
    }

    /// The subscriptions go with the last member.
    pub(crate) fn leave(&mut self, link: u64, group: &str) {
        let Some(table) = self.groups.get_mut(group) else { return };
        table.members.remove(&link);
        if table.members.is_empty() {
            self.groups.remove(group);
        }
    }
}

impl GroupTable {
    pub(crate) fn ids(&self) -> Vec<String> {
        self.members.values().map(|member| member.client_id.clone()).collect()
    }

    pub(crate) fn link_of(&self, client_id: &str) -> Option<u64> {
        self.members.iter().find(|(_, member)| member.client_id == client_id).map(|(&link, _)| link)
    }

    pub(crate) fn is_broadcasting(&self) -> bool {
        self.last_heartbeat.message_model == MessageModel::Broadcasting
    }

    pub(crate) fn connections(&self) -> Connections {
        Connections {
            members: self.members.values().cloned().collect(),
            subscriptions: self.subscriptions.clone(),
            consume_type: self.last_heartbeat.consume_type,
            message_model: self.last_heartbeat.message_model,
            consume_from_where: self.last_heartbeat.consume_from_where,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beat(membership: &mut Membership, link: u64, topics: &[(&str, &str, i64)]) -> bool {
        let subscriptions = topics.iter().map(|t| Subscription::tags(t.0, t.1, t.2)).collect();
        let data = ConsumerData { group: "g".into(), subscriptions, ..Default::default() };
        membership.join(link, Member { client_id: "same".into(), ..Default::default() }, data)
    }

    #[test]
    fn only_a_higher_version_replaces_a_filter_and_nobody_is_told() {
        let mut membership = Membership::default();
        assert!(beat(&mut membership, 1, &[("t", "a", 5)]));
        assert!(!beat(&mut membership, 1, &[("t", "b", 5)]));
        assert_eq!(membership.group("g").unwrap().subscriptions["t"].expression, "a");
        assert!(!beat(&mut membership, 1, &[("t", "c", 6)]));
        assert_eq!(membership.group("g").unwrap().subscriptions["t"].expression, "c");
    }

    #[test]
    fn a_heartbeat_deletes_the_topics_that_it_leaves_out() {
        let mut membership = Membership::default();
        beat(&mut membership, 1, &[("t", "*", 1), ("u", "*", 1)]);
        beat(&mut membership, 2, &[("t", "*", 1), ("u", "*", 1)]);
        assert!(beat(&mut membership, 2, &[("u", "*", 1)]));
        let table = membership.group("g").unwrap();
        assert!(table.subscriptions.keys().eq(["u"]));
        assert_eq!(table.ids(), ["same", "same"]);
    }
}
