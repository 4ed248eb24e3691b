//! What the end of an attempt means: whether the message may be stored, and what to do next.

use rktmq_client::{Address, Error, ErrorKind};
use rktmq_protocol::header::SendResponse;
use rktmq_protocol::{DecodeError, Frame, ResponseCode};

use super::health::Health;
use crate::receipt::Durability;

pub(super) enum Verdict {
    Stored(SendResponse, Durability),
    /// A one-way request has been written.
    Written,
    /// The answer to a [question](super::question): the batch may be sent.
    NeedsNoKeys,
    Failed(FailedAttempt),
}

pub(super) struct FailedAttempt {
    pub(super) error: Error,
    pub(super) maybe_stored: bool,
    pub(super) next: Next,
    /// What it says of the broker as a whole, for all topics.
    pub(super) health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// Back off from this broker, and try again wherever the message may go.
    Retry,
    /// Try each of the other brokers, and hold nothing against this one.
    Elsewhere,
    GiveUp,
    /// Try an automatic batch's members singly, since only some may be at fault.
    Split,
    /// The proxy wants order keys sent as on a FIFO topic, or not.
    SetFifo(bool),
}

/// Code 1 can follow a write, as after a quorum or proxy timeout. These remarks prove that it did not.
const REFUSALS: [(&str, Next, Health); 9] = [
    ("request queueId[", Next::Retry, Health::Good),
    // "message size exceeded" or "message body size exceeded", by release and kind of store.
    ("size exceeded", Next::Split, Health::Good),
    ("accurate timer message is not enabled", Next::GiveUp, Health::Good),
    ("[LMQ_CONSUME_QUEUE_NUM_EXCEEDED]", Next::GiveUp, Health::Good),
    ("timer message is under flow control", Next::Retry, Health::Good),
    ("create mapped file failed", Next::Retry, Health::Down),
    ("create maped file failed", Next::Retry, Health::Down),
    // The proxy could not reach the broker.
    ("connect to ", Next::Retry, Health::Down),
    ("broker unable to service", Next::Retry, Health::Down),
];

impl Verdict {
    /// `with_details` keeps the fields that only trace, timers and transactions need.
    pub(super) fn of_response(
        broker: &Address,
        name: &str,
        response: &Frame,
        with_details: bool,
    ) -> Self {
        let durability = match response.response_code() {
            ResponseCode::SUCCESS => Durability::Ok,
            ResponseCode::FLUSH_DISK_TIMEOUT => Durability::FlushDiskTimeout,
            ResponseCode::FLUSH_SLAVE_TIMEOUT => Durability::FlushSlaveTimeout,
            ResponseCode::SLAVE_NOT_AVAILABLE => Durability::SlaveNotAvailable,
            _ => return Self::Failed(refusal(broker, name, response)),
        };
        let fields: Result<SendResponse, DecodeError> =
            if with_details { response.parse() } else { SendResponse::read_position(response) };
        match fields {
            Ok(fields) => Self::Stored(fields, durability),
            Err(problem) => {
                let text = format!("cannot read the acknowledgement of {broker}: {problem}");
                let error = Error::new(ErrorKind::BrokenResponse, text).with_source(problem);
                let (next, health) = (Next::GiveUp, Health::Down);
                Self::Failed(FailedAttempt { error, maybe_stored: true, next, health })
            }
        }
    }

    /// For an attempt that got no response.
    pub(super) fn of_error(error: Error) -> Self {
        let (next, health) = match error.kind() {
            ErrorKind::Invalid => (Next::GiveUp, Health::Good),
            _ => (Next::Retry, Health::Down),
        };
        Self::Failed(FailedAttempt { maybe_stored: error.maybe_sent(), error, next, health })
    }

    /// For an acknowledgement from a master that the route has replaced meanwhile. It may become
    /// a slave and drop the message.
    pub(super) fn of_replaced_master(address: &Address) -> Self {
        let text = format!("{address} acknowledged it after another master had taken over");
        let error = Error::new(ErrorKind::NoMaster, text);
        Self::Failed(FailedAttempt {
            error,
            maybe_stored: true,
            next: Next::Retry,
            health: Health::Good,
        })
    }

    /// Whether the broker has dealt with the request, for better or worse.
    pub(super) fn is_final(&self) -> bool {
        !matches!(self, Self::Failed(failure) if failure.next == Next::Retry)
    }
}

impl FailedAttempt {
    pub(super) fn is_timeout(&self) -> bool {
        self.error.kind() == ErrorKind::Timeout
    }
}

/// Whether the proxy has passed a request on, and got no answer in time.
pub(super) fn is_proxy_timeout(response: &Frame) -> bool {
    response.response_code() == ResponseCode::SYSTEM_ERROR
        && response.remark.contains("wait response on the channel")
}

/// Why the answer to a probe does not show the broker at work. Any answer of its own does, even a
/// refusal of an account that may only send. But the proxy also answers for a broker that is down.
pub(super) fn probe_error(broker: &Address, name: &str, response: &Frame) -> Option<Error> {
    let error = error_of(broker, name, response);
    let is_failure = response.response_code() == ResponseCode::SYSTEM_ERROR;
    let is_down = error.kind() == ErrorKind::BrokerUnreachable;
    (is_down || (is_failure && error.kind() != ErrorKind::Denied)).then_some(error)
}

fn error_of(broker: &Address, name: &str, response: &Frame) -> Error {
    let error = Error::from_response(broker, response);
    // The proxy looks a broker's address up as the route of a topic that has the broker's name.
    let missing = response.remark.split_once("No topic route info in name server for the topic: ");
    if missing.is_some_and(|(_, rest)| rest.split_whitespace().next() == Some(name)) {
        let text = format!("the proxy {broker} has no address for {name}; check that it runs");
        return Error::new(ErrorKind::BrokerUnreachable, text).with_source(error);
    }
    error
}

fn refusal(broker: &Address, name: &str, response: &Frame) -> FailedAttempt {
    use {Health::*, ResponseCode as Code};
    let mut error = error_of(broker, name, response);
    let says = |text: &str| response.remark.contains(text);
    let known = REFUSALS.iter().find(|(text, ..)| says(text));
    let (maybe_stored, next, health) = match (response.response_code(), known) {
        _ if error.kind() == ErrorKind::Denied => (false, Next::GiveUp, Good),
        _ if error.kind() == ErrorKind::BrokerUnreachable => (false, Next::Retry, Down),
        (Code::SYSTEM_ERROR | Code::INVALID_PARAMETER, Some(&(_, next, health))) => {
            (false, next, health)
        }
        // DLedger appends a batch member by member, and says this if it stops leading on the way.
        (Code::SYSTEM_BUSY, _) if says("[PC_SYNCHRONIZED]") => (true, Next::Retry, Degraded),
        (Code::SYSTEM_BUSY | Code::FLOW_CONTROL, _) => (false, Next::Retry, Degraded),
        (Code::SERVICE_NOT_AVAILABLE, _) => (false, Next::Retry, Down),
        // Also the proxy's answer while the broker that it asks for a topic's type is down.
        _ if error.kind() == ErrorKind::TopicNotFound => (false, Next::Retry, Good),
        (Code::MESSAGE_ILLEGAL, _) if says("TopicMessageType") => {
            error = error.context(
                "the proxy wants an order key on a FIFO topic, a delay on a DELAY topic, a \
                 transaction on a TRANSACTION topic, and neither of the last two elsewhere",
            );
            let next = if says("expected type is FIFO, but actual type is NORMAL") {
                Next::SetFifo(true)
            } else if says("expected type is NORMAL, but actual type is FIFO") {
                Next::SetFifo(false)
            } else {
                Next::GiveUp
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
            | Code::SUBSCRIPTION_GROUP_NOT_EXIST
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
    FailedAttempt { error, maybe_stored, next, health }
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::RequestCode;

    use super::*;

    #[test]
    fn only_an_answer_that_precedes_every_write_means_not_stored() {
        for (code, remark, maybe_stored, next) in [
            (2, "[TIMEOUT_CLEAN_QUEUE]broker busy", false, Next::Retry),
            (2, "[PC_SYNCHRONIZED]broker busy", true, Next::Retry),
            (1, "java.lang.RuntimeException: message size exceeded", false, Next::Split),
            (1, "java.lang.RuntimeException: message body size exceeded", false, Next::Split),
            (1, "in-sync replicas not enough", true, Next::Retry),
            (1, "connect to 127.0.0.1:10911 failed", false, Next::Retry),
            (17, "No topic route info in name server for the topic: a\nSee", false, Next::Retry),
            (9999, "", true, Next::Retry),
        ] {
            let response = Frame { remark: remark.into(), ..Frame::new(RequestCode(code)) };
            let failure = refusal(&Address::new("broker", 1), "a", &response);
            assert_eq!((failure.maybe_stored, failure.next), (maybe_stored, next), "{remark}");
        }
    }
}
