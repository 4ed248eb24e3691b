//! From a request to the server that handles it.

use std::time::Duration;

use rktmq_protocol::{Frame, ResponseCode};
use tokio::time::timeout;

use super::operator::members_answer;
use super::send::is_send;
use super::step::{Handled, Step};
use crate::state::{Peer, Refusal, Role, Shared, World};

impl Shared {
    pub(crate) async fn answer(&self, peer: Peer, request: &Frame) -> Option<Frame> {
        let mut step = self.lock().handle(peer, request);
        if let Ok(Step::Hold(held)) = step {
            step = self.finish_pull(*held, request).await;
        } else if let Ok(Step::Wait(expiry)) = step {
            step = self.finish_wait(peer, expiry, request).await;
        }
        let mut response = match step {
            Err(refusal) => refusal.answering(request),
            Ok(Step::Answer(response)) => response,
            Ok(Step::Silence | Step::Hold(_) | Step::Wait(_)) => return None,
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
