//! What can come of a request.

use rktmq_protocol::header::PullMessage;
use rktmq_protocol::{Frame, Payload, ResponseCode};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::filter::Filter;
use crate::state::Refusal;

pub(crate) type Handled = Result<Step, Refusal>;

pub(crate) enum Step {
    Answer(Frame),
    Silence,
    /// A long poll found nothing.
    Hold(Box<HeldPull>),
    /// A pop or a watch found nothing, and waits until this time.
    Wait(Instant),
    /// The request went on to a consumer, whose answer is passed back.
    Relayed(oneshot::Receiver<Frame>),
    /// A reply was pushed to the requester. Its sender gets this answer if the requester agrees.
    Pushed(oneshot::Receiver<Frame>, Frame),
}

/// A long poll that has found nothing yet.
pub(crate) struct HeldPull {
    pub(super) node: usize,
    pub(super) pull: PullMessage,
    pub(super) filter: Filter,
    pub(super) expiry: Instant,
}

pub(crate) fn success(request: &Frame, payload: &impl Payload) -> Handled {
    Ok(Step::Answer(request.response(ResponseCode::SUCCESS, payload)))
}
