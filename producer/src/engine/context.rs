//! What all of a producer's topics share.

use std::sync::Arc;

use slab::Slab;
use tokio::time::Instant;

use super::broker::Broker;
use super::ledger::Ledger;
use crate::shared::Shared;

pub(super) struct Context {
    pub(super) shared: Arc<Shared>,
    pub(super) brokers: Slab<Broker>,
    pub(super) ledger: Ledger,
    /// The time of the engine's current step.
    pub(super) now: Instant,
}
