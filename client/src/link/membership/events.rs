//! What brokers say to a group's member, decoded.

use std::marker::PhantomData;

use bytes::Bytes;
use rktmq_protocol::header::{CheckTransaction, PushReply};
use rktmq_protocol::operator::{ConsumeDirectly, ConsumeReport, GetMemberOffsets};
use rktmq_protocol::operator::{MemberOffsets, NewOffsets, RunningInfo, SkipMessage};
use rktmq_protocol::{DecodeError, Frame, Payload, RequestCode, ResponseCode, StoredMessage};
use rktmq_remoting::{Address, ServerRequest};

/// What a member of a group is told. Names are wire names.
#[derive(Debug)]
#[non_exhaustive]
pub enum GroupEvent {
    /// This broker has accepted the group on a new connection, or after refusing it.
    Joined(Address),
    /// Another consumer has joined or left.
    MembersChanged,
    /// An operator has moved the group's offsets, on a broker that does not store that itself.
    Reset(Result<NewOffsets, DecodeError>),
    /// An operator's tool asks a consumer something.
    Question(Box<Question>),
    /// A broker asks a producer about a half message.
    Check(Box<Check>),
    /// This broker has pushed a reply to a request message, with this body.
    Reply(Address, Box<PushReply>, Bytes),
}

/// A broker's question about a half message. The answer is a request of its own.
#[derive(Clone, Debug)]
pub struct Check {
    /// The broker that asked, and must get the answer.
    pub broker: Address,
    /// The offsets and ids for the answer.
    pub header: CheckTransaction,
    /// The half message, under its real topic. Its body is still compressed.
    pub message: StoredMessage,
}

/// What an operator's tool asks of a running consumer.
#[derive(Debug)]
pub enum Question {
    /// Its offsets in a topic.
    Offsets(GetMemberOffsets, Answer<MemberOffsets>),
    /// Its settings and its queues.
    RunningInfo(Answer<RunningInfo>),
    /// To handle this message, whose body is still compressed.
    Handle(ConsumeDirectly, Box<StoredMessage>, Answer<ConsumeReport>),
    /// To make a message a dead letter.
    Skip(SkipMessage, Answer<ConsumeReport>),
}

/// The way back to whoever has asked a [`Question`].
#[derive(Debug)]
pub struct Answer<T>(ServerRequest, PhantomData<T>);

impl<T: Payload> Answer<T> {
    /// Sends the answer, or the reason why there is none.
    pub fn give(self, answer: Result<T, DecodeError>) {
        match answer {
            Ok(answer) => self.0.respond(self.0.frame.response(ResponseCode::SUCCESS, &answer)),
            Err(error) => refuse(&self.0, &error),
        }
    }
}

impl GroupEvent {
    /// Answers a request that cannot be an event.
    pub(super) fn of_request(request: ServerRequest) -> Option<Self> {
        let frame = &request.frame;
        let code = frame.request_code();
        let event = match code {
            RequestCode::NOTIFY_CONSUMER_IDS_CHANGED => Ok(Self::MembersChanged),
            RequestCode::RESET_CONSUMER_CLIENT_OFFSET => Ok(Self::Reset(frame.parse())),
            RequestCode::CHECK_TRANSACTION_STATE => check(&request),
            RequestCode::PUSH_REPLY_MESSAGE_TO_CLIENT => frame.parse().map(|header| {
                request.respond(frame.response(ResponseCode::SUCCESS, &()));
                Self::Reply(request.from.clone(), Box::new(header), frame.body.clone())
            }),
            _ => return Question::of_request(request).map(Box::new).map(Self::Question),
        };
        let Err(error) = event else { return event.ok() };
        tracing::warn!(broker = %request.from, %error, "cannot read a broker's request");
        // A check gets no response, even from the proxy, which forgets its one-way flag.
        if code != RequestCode::CHECK_TRANSACTION_STATE {
            refuse(&request, &error);
        }
        None
    }
}

impl Question {
    fn of_request(request: ServerRequest) -> Option<Self> {
        let frame = &request.frame;
        let error = match frame.request_code() {
            RequestCode::GET_CONSUMER_RUNNING_INFO => {
                return Some(Self::RunningInfo(Answer(request, PhantomData)));
            }
            RequestCode::GET_CONSUMER_STATUS_FROM_CLIENT => match frame.parse() {
                Ok(asked) => return Some(Self::Offsets(asked, Answer(request, PhantomData))),
                Err(error) => error,
            },
            RequestCode::CONSUME_MESSAGE_DIRECTLY if SkipMessage::is_in(frame) => {
                match frame.parse() {
                    Ok(asked) => return Some(Self::Skip(asked, Answer(request, PhantomData))),
                    Err(error) => error,
                }
            }
            RequestCode::CONSUME_MESSAGE_DIRECTLY => match (frame.parse(), only_message(frame)) {
                (Ok(asked), Ok(message)) => {
                    return Some(Self::Handle(asked, message.into(), Answer(request, PhantomData)));
                }
                (Err(error), _) | (_, Err(error)) => error,
            },
            _ => {
                request.respond(frame.response(ResponseCode::REQUEST_CODE_NOT_SUPPORTED, &()));
                return None;
            }
        };
        refuse(&request, &error);
        None
    }
}

fn check(request: &ServerRequest) -> Result<GroupEvent, DecodeError> {
    let header = request.frame.parse()?;
    let message = only_message(&request.frame)?;
    Ok(GroupEvent::Check(Box::new(Check { broker: request.from.clone(), header, message })))
}

fn only_message(frame: &Frame) -> Result<StoredMessage, DecodeError> {
    let mut messages = StoredMessage::decode_all(&frame.body)?;
    let message = messages.pop().filter(|_| messages.is_empty());
    message.ok_or_else(|| DecodeError::new("the request does not hold exactly one message"))
}

fn refuse(request: &ServerRequest, error: &DecodeError) {
    let mut refusal = request.frame.response(ResponseCode::SYSTEM_ERROR, &());
    refusal.remark = error.to_string();
    request.respond(refusal);
}
