//! What the end of an attempt means: whether the message may be stored, and what to do next.

use rktmq_client::{Address, Error, ErrorKind};
use rktmq_protocol::header::SendResponse;
use rktmq_protocol::{Frame, ResponseCode};

use super::health::Standing;
use crate::Durability;

pub(super) enum Verdict {
    Stored(SendResponse, Durability),
    Written,
    Failed(Failure),
}

pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) maybe_stored: bool,
    pub(super) next: Next,
    /// What it says of the broker as a whole, for all topics.
    pub(super) evidence: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Retry,
    /// Try the other brokers, and hold nothing against this one.
    Elsewhere,
    GiveUp,
    /// Try an automatic batch's members singly, since only some may be at fault.
    Split,
    /// The proxy wants the order key sent along, or left out.
    SetFifo(bool),
    /// Try a broker that has timers.
    NeedTimers,
}

/// Code 1 can follow a write, as after a quorum or proxy timeout. These remarks prove that it did not.
const REFUSALS: [(&str, Next, Standing); 8] = [
    ("request queueId[", Next::Retry, Standing::Good),
    ("message body size exceeded", Next::Split, Standing::Good),
    ("accurate timer message is not enabled", Next::GiveUp, Standing::Good),
    ("[LMQ_CONSUME_QUEUE_NUM_EXCEEDED]", Next::GiveUp, Standing::Good),
    ("timer message is under flow control", Next::Retry, Standing::Good),
    ("create mapped file failed", Next::Retry, Standing::Down),
    ("create maped file failed", Next::Retry, Standing::Down),
    ("broker unable to service", Next::Retry, Standing::Down),
];

impl Verdict {
    pub(super) fn of_response(broker: &Address, response: &Frame) -> Self {
        let durability = match response.response_code() {
            ResponseCode::SUCCESS => Durability::Ok,
            ResponseCode::FLUSH_DISK_TIMEOUT => Durability::FlushDiskTimeout,
            ResponseCode::FLUSH_SLAVE_TIMEOUT => Durability::FlushSlaveTimeout,
            ResponseCode::SLAVE_NOT_AVAILABLE => Durability::SlaveNotAvailable,
            _ => return Self::Failed(refusal(broker, response)),
        };
        match response.parse() {
            Ok(fields) => Self::Stored(fields, durability),
            Err(problem) => {
                let text = format!("cannot read the acknowledgement of {broker}: {problem}");
                let error = Error::new(ErrorKind::BrokenResponse, text);
                Self::Failed(Failure {
                    error,
                    maybe_stored: true,
                    next: Next::GiveUp,
                    evidence: Standing::Down,
                })
            }
        }
    }

    /// For an attempt that got no response.
    pub(super) fn of_error(error: Error, maybe_stored: bool) -> Self {
        let (next, evidence) = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Closed | ErrorKind::Denied => {
                (Next::GiveUp, Standing::Good)
            }
            ErrorKind::Unsupported => (Next::NeedTimers, Standing::Good),
            _ => (Next::Retry, Standing::Down),
        };
        Self::Failed(Failure { error, maybe_stored, next, evidence })
    }
}

fn refusal(broker: &Address, response: &Frame) -> Failure {
    use {ResponseCode as Code, Standing::*};
    let mut error = Error::from_response(broker, response);
    let says = |text: &str| response.remark.contains(text);
    let known = REFUSALS.iter().find(|(text, ..)| says(text));
    let (maybe_stored, next, evidence) = match (response.response_code(), known) {
        _ if error.kind() == ErrorKind::Denied => (false, Next::GiveUp, Good),
        (Code::SYSTEM_ERROR | Code::INVALID_PARAMETER, Some(&(_, next, evidence))) => {
            (false, next, evidence)
        }
        (Code::SYSTEM_BUSY | Code::FLOW_CONTROL, _) => (false, Next::Retry, Strained),
        (Code::SERVICE_NOT_AVAILABLE, _) => (false, Next::Retry, Down),
        // Also the proxy's answer while the broker that it asks for a topic's type is down.
        _ if error.kind() == ErrorKind::TopicNotFound => (false, Next::Retry, Good),
        (Code::MESSAGE_ILLEGAL, _) if says("TopicMessageType") => {
            error = error.context(
                "the proxy wants an order key on a FIFO topic, a delay on a DELAY topic, a \
                 transaction on a TRANSACTION topic, and neither of the last two elsewhere",
            );
            let next = match () {
                () if says("expected type is FIFO, but actual type is NORMAL") => {
                    Next::SetFifo(true)
                }
                () if says("expected type is NORMAL, but actual type is FIFO") => {
                    Next::SetFifo(false)
                }
                () => Next::GiveUp,
            };
            (false, next, Good)
        }
        (Code::MESSAGE_ILLEGAL, _) => (false, Next::Split, Good),
        (
            Code::GO_AWAY | Code::NO_PERMISSION | Code::NO_BUYER_ID | Code::NOT_IN_CURRENT_UNIT,
            _,
        ) => (false, Next::Retry, Good),
        (
            Code::REQUEST_CODE_NOT_SUPPORTED
            | Code::VERSION_NOT_SUPPORTED
            | Code::INVALID_PARAMETER
            | Code::ILLEGAL_OPERATION
            | Code::LMQ_QUOTA_EXCEEDED,
            _,
        ) => (false, Next::GiveUp, Good),
        // A static topic's broker checks that it leads the queue again after the write.
        (Code::NOT_LEADER_FOR_QUEUE, _) => (true, Next::Retry, Good),
        // The requester is gone, or known only to another broker.
        (Code::SYSTEM_ERROR, _) if says("push reply message") => (true, Next::Elsewhere, Good),
        _ => (true, Next::Retry, Down),
    };
    Failure { error, maybe_stored, next, evidence }
}
