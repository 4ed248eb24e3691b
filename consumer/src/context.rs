//! What a consumer's handles and tasks share.

use std::sync::Arc;

use rktmq_protocol::BodyPool;
use tokio::sync::Semaphore;

use crate::brokers::Brokers;
use crate::budget::Budget;
use crate::dispatcher::Dispatcher;
use crate::event::Events;
use crate::health::Troubles;
use crate::meters::Meters;
use crate::settings::Settings;

pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) brokers: Brokers,
    pub(crate) budget: Arc<Budget>,
    /// What it keeps idle is outside the budget.
    pub(crate) bodies: BodyPool,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) events: Arc<Events>,
    pub(crate) troubles: Troubles,
    pub(crate) meters: Meters,
    /// Where answers may be discarded, each request that hands a failed message back takes one.
    pub(crate) send_back_turns: Semaphore,
}
