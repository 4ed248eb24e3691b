//! Keeps one broker able to push replies to this client.
//!
//! A broker finds a requester's connection by client id. It notes that connection only when the
//! connection *joins* a producer group. It forgets it when the id leaves any group, or when any
//! connection with that id closes, even an old one that has since been replaced.
//!
//! So replies use a client id of their own, which never leaves a group. After a connection has
//! closed, the new one joins one more group, which restores the note without a moment's gap.

use std::time::Duration;

use rktmq_protocol::heartbeat::{Heartbeat, ProducerData};
use tokio::time::Instant;

/// A broker notices the end of a half-open connection within 120 s, and checks every 10 s.
/// The rest leaves time for a heartbeat after that.
const LATE_CLOSE: Duration = Duration::from_secs(170);

/// The client id that brokers push replies to.
pub(crate) fn reply_id(client_id: &str) -> String {
    format!("{client_id}#replies")
}

#[derive(Default)]
pub(super) struct ReplyPath {
    /// How many groups the current connection has joined. Each needs heartbeats from then on,
    /// or the broker closes the connection.
    groups: usize,
    /// Until then the broker may still notice that an old connection has ended.
    doubtful_until: Option<Instant>,
}

impl ReplyPath {
    /// `has_successor` says that a new connection may already have joined the groups.
    pub(super) fn connection_closed(&mut self, has_successor: bool, now: Instant) {
        if self.groups > 0 {
            self.doubtful_until = Some(now + LATE_CLOSE);
        }
        if !has_successor {
            self.groups = 0;
        }
    }

    /// Notes that there is no connection, so the next heartbeat is the first on a new one.
    pub(super) fn start_over(&mut self) {
        self.groups = self.groups.min(1);
    }

    pub(super) fn next_heartbeat(&mut self, client_id: &str, now: Instant) -> Heartbeat {
        if self.groups == 0 || self.doubtful_until.is_some_and(|until| now < until) {
            self.groups += 1;
        }
        let group = |number: usize| ProducerData { group: format!("rktmq-replies-{number}") };
        let producers: Vec<ProducerData> = (1..=self.groups).map(group).collect();
        Heartbeat { client_id: reply_id(client_id), producers, consumers: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_heartbeat_joins_a_new_group_only_while_an_old_connection_may_still_close() {
        let (mut path, start) = (ReplyPath::default(), Instant::now());
        let groups_at = |path: &mut ReplyPath, seconds: u64| {
            path.next_heartbeat("me", start + Duration::from_secs(seconds)).producers.len()
        };
        assert_eq!([0, 30].map(|at| groups_at(&mut path, at)), [1, 1]);
        path.connection_closed(true, start + Duration::from_secs(40));
        assert_eq!([40, 200, 230, 260].map(|at| groups_at(&mut path, at)), [2, 3, 3, 3]);
        path.connection_closed(false, start + Duration::from_secs(300));
        assert_eq!(groups_at(&mut path, 300), 1);
    }
}
