//! From a request to the server that handles it, and what can come of that.

use std::time::Duration;

use rktmq_protocol::{DecodeError, Encoding, Frame, Payload, RequestCode, ResponseCode};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::operator::members_answer;
use crate::pull::HeldPull;
use crate::world::{Peer, Role, Shared, World};

pub(crate) type Handled = Result<Step, Refusal>;

pub(crate) enum Step {
    Answer(Frame),
    Silence,
    /// A long poll found nothing.
    Hold(Box<HeldPull>),
    /// The request went on to a consumer, whose answer is passed back.
    Relayed(oneshot::Receiver<Frame>),
    /// A reply was pushed to the requester. Its sender gets this answer if the requester agrees.
    Pushed(oneshot::Receiver<Frame>, Frame),
}

pub(crate) struct Refusal(pub(crate) ResponseCode, pub(crate) String);

impl Refusal {
    pub(crate) fn new(code: ResponseCode, remark: impl Into<String>) -> Self {
        Self(code, remark.into())
    }

    pub(crate) fn system(remark: impl Into<String>) -> Self {
        Self::new(ResponseCode::SYSTEM_ERROR, remark)
    }

    pub(crate) fn unsupported(request: &Frame) -> Self {
        let remark = format!(" request type {} not supported", request.code);
        Self(ResponseCode::REQUEST_CODE_NOT_SUPPORTED, remark)
    }

    pub(crate) fn answering(self, request: &Frame) -> Frame {
        let mut response = Frame { remark: self.1, ..request.response(self.0, &()) };
        // On 4.9 these do not pass the code that mirrors the request's encoding.
        if matches!(self.0, ResponseCode::SYSTEM_BUSY | ResponseCode::REQUEST_CODE_NOT_SUPPORTED) {
            response.encoding = Encoding::Json;
        }
        response
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::system(error.to_string())
    }
}

pub(crate) fn success(request: &Frame, payload: &impl Payload) -> Handled {
    Ok(Step::Answer(request.response(ResponseCode::SUCCESS, payload)))
}

pub(crate) fn is_send(code: RequestCode) -> bool {
    matches!(
        code,
        RequestCode::SEND_MESSAGE
            | RequestCode::SEND_MESSAGE_V2
            | RequestCode::SEND_BATCH_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE
            | RequestCode::SEND_REPLY_MESSAGE_V2
    )
}

impl Shared {
    pub(crate) async fn answer(&self, peer: Peer, request: &Frame) -> Option<Frame> {
        let mut step = self.lock().handle(peer, request);
        if let Ok(Step::Hold(held)) = step {
            step = self.finish_pull(*held, request).await;
        }
        let mut response = match step {
            Err(refusal) => refusal.answering(request),
            Ok(Step::Answer(response)) => response,
            Ok(Step::Silence | Step::Hold(_)) => return None,
            Ok(Step::Relayed(answer)) => match members_answer(answer).await {
                Ok(answer) => Frame { opaque: request.opaque, ..answer },
                Err(refusal) => refusal.answering(request),
            },
            Ok(Step::Pushed(ack, done)) => match timeout(Duration::from_secs(10), ack).await {
                Ok(Ok(ack)) if ack.response_code() == ResponseCode::SUCCESS => done,
                _ => {
                    Refusal::system("push reply message to the requester fail.").answering(request)
                }
            },
        };
        let is_proxy = self.lock().nodes[peer.node].role == Role::Proxy;
        let is_served = response.response_code() != ResponseCode::REQUEST_CODE_NOT_SUPPORTED;
        if is_served && (is_proxy || is_send(request.request_code())) {
            response.fields.set("MSG_REGION", "DefaultRegion");
            response.fields.set("TRACE_ON", if is_proxy { "false" } else { "true" });
        }
        Some(response)
    }
}

impl World {
    fn handle(&mut self, peer: Peer, request: &Frame) -> Handled {
        match self.nodes[peer.node].role {
            Role::NameServer => self.as_name_server(peer.node, request),
            Role::Proxy => self.as_proxy(peer, request),
            Role::Master | Role::Slave => {
                self.authenticate(peer.node, request)?;
                self.as_broker(peer.node, peer, request)
            }
        }
    }
}
