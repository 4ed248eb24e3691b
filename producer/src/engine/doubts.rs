//! Acknowledgements that count only once the route has been read again.
//!
//! A controller replaces a master that falls silent. If that master wakes, it goes on acknowledging
//! messages until it learns of the election, and then drops them as a slave. Its answers do not
//! show this, but the route does. So after a silence, whether of the broker or of the producer, a
//! topic holds the broker's acknowledgements until it has a route from the end of that silence.
//! The lookup starts together with the send, so a healthy master's answer does not wait for a second
//! round trip.

use std::time::Duration;

use futures_util::FutureExt;
use rktmq_protocol::Version;
use tokio::time::{Instant, timeout};

use super::broker::Broker;
use super::flight::Flight;
use super::routing::Routing;
use super::target::Target;
use super::verdict::Verdict;

/// No election fits into less. By default, a controller waits 10 s for a heartbeat.
pub(super) const LONG_SILENCE: Duration = Duration::from_secs(3);
/// A lookup still vouches for an answer that comes this long after its start. A new master needs
/// about as long to get into the route, so a later lookup would know little more.
const FRESH: Duration = Duration::from_millis(100);
/// Sending must outlast hung name servers, so after this the last route stands.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(500);

/// A request that has ended, and the place of the broker that it went to.
pub(super) struct Ended {
    pub(super) flight: Flight,
    pub(super) verdict: Verdict,
    pub(super) broker: usize,
}

#[derive(Default, PartialEq)]
enum Lookup {
    #[default]
    Idle,
    Wanted,
    Running,
}

#[derive(Default)]
pub(super) struct Doubts {
    /// The lookup is not idle while this has anything.
    pub(super) held: Vec<Ended>,
    lookup: Lookup,
    /// The last lookup vouches for the brokers that woke up to then.
    fresh_until: Option<Instant>,
}

impl Doubts {
    /// Whether `broker` may have been replaced without the topic knowing it.
    pub(super) fn cover(&self, broker: &Broker, target: &Target) -> bool {
        is_replaceable(broker, target) && broker.woke_at > self.fresh_until
    }

    /// Asks for a lookup if the answer to a request that leaves now would be held.
    pub(super) fn foresee(&mut self, broker: &Broker, target: &Target, now: Instant) {
        let woke_at = if broker.is_long_silent(now) { Some(now) } else { broker.woke_at };
        if is_replaceable(broker, target) && woke_at > self.fresh_until {
            self.want_lookup();
        }
    }

    pub(super) fn hold(&mut self, ended: Ended) {
        self.held.push(ended);
        self.want_lookup();
    }

    fn want_lookup(&mut self) {
        if self.lookup == Lookup::Idle {
            self.lookup = Lookup::Wanted;
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.lookup == Lookup::Idle
    }

    /// Starts the lookup if one is wanted. Call [`release`](Self::release) at its end.
    pub(super) fn look_up(
        &mut self,
        routing: &Routing,
    ) -> Option<impl Future<Output = ()> + use<>> {
        if self.lookup != Lookup::Wanted {
            return None;
        }
        self.lookup = Lookup::Running;
        Some(timeout(LOOKUP_PATIENCE, routing.refresh()).map(drop))
    }

    /// Notes the end of the lookup that began at `started`, and hands out what waited for it.
    pub(super) fn release(&mut self, started: Instant) -> Vec<Ended> {
        self.lookup = Lookup::Idle;
        self.fresh_until = Some(started + FRESH);
        std::mem::take(&mut self.held)
    }
}

/// There is no controller before 5.0, and a DLedger leader acknowledges only with a quorum.
fn is_replaceable(broker: &Broker, target: &Target) -> bool {
    target.has_replicas && broker.version.is_none_or(|version| version >= Version::V5_0_0)
}
