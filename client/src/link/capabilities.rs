//! All that depends on whether the 5.x proxy stands between the client and the brokers.

use super::Link;
use crate::error::{Error, ErrorKind};

/// What the servers that the client talks to can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub(super) is_proxy: bool,
}

impl Capabilities {
    /// A producer's most bytes of outstanding answers on one connection, where they [may be
    /// discarded](Self::may_discard_answers). That leaves room for one more automatic batch's.
    pub const MAX_SEND_ANSWER_BYTES: usize = 30 << 10;
    /// There, each queue that a consumer reads has a connection of its own, up to so many a broker.
    pub const MAX_PULL_CONNECTIONS: usize = 32;
    /// There, a consumer hands back so many failed messages at once.
    pub const MAX_SEND_BACKS: usize = 100;

    /// The proxy silently discards an answer while 64 KiB of earlier ones are waiting to be written
    /// to that connection. So behind it, callers must not have that much outstanding.
    pub fn may_discard_answers(self) -> bool {
        self.is_proxy
    }

    /// Whether a pop reaches a broker. The proxy serves pop only over gRPC.
    pub fn carries_pops(self) -> bool {
        !self.is_proxy
    }

    /// Whether a reply can reach the sender of a request message.
    pub fn carries_replies(self) -> bool {
        !self.is_proxy
    }

    /// Whether a group's members are told when another joins or leaves.
    pub fn notifies_members(self) -> bool {
        !self.is_proxy
    }

    /// Whether an operator's question can reach a group's member.
    pub fn reaches_members(self) -> bool {
        !self.is_proxy
    }

    /// Whether brokers can be listed, and asked about their settings, groups and indexes.
    pub fn shows_brokers(self) -> bool {
        !self.is_proxy
    }

    /// Whether a pull and its refusal are passed on as they are. The proxy adds a filter to every
    /// pull, and denies a topic that only the name servers have forgotten.
    pub fn passes_pulls_unchanged(self) -> bool {
        !self.is_proxy
    }

    /// Whether a send to a missing topic can create it. The proxy lends such a topic a route too.
    pub fn creates_topics(self) -> bool {
        !self.is_proxy
    }

    /// Whether success for a transaction's end means that a broker has it.
    pub fn confirms_decisions(self) -> bool {
        !self.is_proxy
    }

    /// Whether a transaction's checks go to any member of the group, and not only to recent senders.
    pub fn checks_idle_producers(self) -> bool {
        !self.is_proxy
    }
}

impl Link {
    /// Asks a server, unless that has been done. Only a definite answer is remembered.
    pub async fn capabilities(&self) -> Result<Capabilities, Error> {
        self.name_servers.capabilities().await
    }

    /// The proxy's, until it is certain that there is none. The first call starts finding that out.
    pub fn assumed_capabilities(&self) -> Capabilities {
        if let Some(known) = self.name_servers.known_capabilities() {
            return known;
        }
        self.asks_for_proxy.call_once(|| {
            let name_servers = self.name_servers.clone();
            let pause = self.settings.route_interval;
            self.tasks.spawn(async move {
                while name_servers.capabilities().await.is_err() {
                    tokio::time::sleep(pause).await;
                }
            });
        });
        Capabilities { is_proxy: true }
    }

    /// Fails unless the servers [show their brokers](Capabilities::shows_brokers), as `what` needs.
    pub(crate) async fn refuse_proxy(&self, what: &str) -> Result<(), Error> {
        if !self.capabilities().await?.shows_brokers() {
            let text = format!("the 5.x proxy cannot {what}; connect to the name servers");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }
}
