//! Errors that name their cause and its remedy.

use std::fmt::{self, Display};
use std::sync::Arc;

use rktmq_protocol::route::BrokerData;
use rktmq_protocol::{DecodeError, Frame, InvalidInput, ResponseCode};
use rktmq_remoting::Address;

/// The cause of a failure in the client, a producer or a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value was refused before it reached the wire.
    Invalid,
    /// No name server answered.
    NameServerUnreachable,
    /// The topic does not exist.
    TopicNotFound,
    /// The consumer group does not exist.
    GroupNotFound,
    /// None of the topic's queues may be written.
    TopicReadOnly,
    /// The topic's brokers have no master.
    NoMaster,
    /// A server's answer could not be read.
    BrokenResponse,
    /// No connection could be made to an address from a route.
    BrokerUnreachable,
    /// The connection ended before the answer came.
    ConnectionLost,
    /// The time ran out.
    Timeout,
    /// The server is overloaded.
    Busy,
    /// The server refused the credentials, or the account lacks the permission.
    Denied,
    /// The server cannot do what was asked, such as a timer on 4.x or topic admin through the
    /// proxy.
    Unsupported,
    /// The broker found the message illegal.
    Illegal,
    /// The server answered with another error; see [`Error::code`].
    Server,
    /// An interceptor refused the message.
    Intercepted,
    /// An earlier message with the same order key failed, so the key is paused.
    EarlierFailed,
    /// A broadcasting consumer's offset store failed.
    OffsetStore,
    /// The client, the producer or the consumer was closed.
    Closed,
}

/// A failure, with the cause and the likely remedy in its text.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    text: Arc<str>,
    code: Option<ResponseCode>,
    maybe_sent: bool,
    report: Option<Arc<TopicReport>>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The text tells the whole story, so the source passes over rktmq's own wrappers, which would only
/// repeat it. What is left is the error of the system, the transport or the user's code, if any.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let cause = self.cause()?;
        let is_wrapper = cause.is::<Self>()
            || cause.is::<rktmq_remoting::Error>()
            || cause.is::<InvalidInput>()
            || cause.is::<DecodeError>();
        if is_wrapper { cause.source() } else { Some(cause) }
    }
}

/// How remarks under code 1 show a refusal by ACL 1.0, or by ACL 2.0 at the proxy.
const DENIALS: [&str; 7] = [
    "AclException",
    "Authentication failed",
    "Authorization failed",
    "check signature failed",
    "username cannot be null",
    "has no permission to access",
    "User:",
];

impl Error {
    /// An error of this kind, about something that no server got.
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, text: impl Display) -> Self {
        let text: Arc<str> = text.to_string().into();
        Self { kind, text, code: None, maybe_sent: false, report: None, source: None }
    }

    /// The same error, with the error that caused it as its [source](std::error::Error::source).
    #[doc(hidden)]
    pub fn with_source(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }

    /// What it was made from, without any remedy.
    pub(crate) fn cause(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }

    /// The error that a server's response stands for.
    #[doc(hidden)]
    pub fn from_response(server: &Address, response: &Frame) -> Self {
        use ResponseCode as Code;
        const ACCESS: &str = "; check the access key, the secret key and their permissions";
        let (code, remark) = (response.response_code(), &response.remark);
        let says = |text: &str| remark.contains(text);
        let (kind, remedy) = match code {
            Code::SYSTEM_ERROR if DENIALS.into_iter().any(says) => (ErrorKind::Denied, ACCESS),
            Code::SYSTEM_ERROR if says("size exceeded") => {
                (ErrorKind::Illegal, "; send less at once, or raise the broker's maxMessageSize")
            }
            _ if says("MIXED message type is not supported") => {
                (ErrorKind::Unsupported, "; set the broker's enableMixedMessageType")
            }
            Code::SYSTEM_ERROR if says("accurate timer message is not enabled") => {
                (ErrorKind::Unsupported, "; turn that on, or use a delay level")
            }
            Code::NO_PERMISSION if says("recall failed, operation is forbidden") => {
                (ErrorKind::Unsupported, "; set the broker's recallMessageEnable")
            }
            Code::NO_PERMISSION if says("subscription group no permission") => (
                ErrorKind::Denied,
                "; the group is switched off, so set its consumeEnable with mqadmin updateSubGroup",
            ),
            Code::NO_PERMISSION if says("can not consume by broadcast") => (
                ErrorKind::Denied,
                "; set the group's consumeBroadcastEnable with mqadmin updateSubGroup",
            ),
            Code::NO_PERMISSION if says("is forbidden for topic") => {
                (ErrorKind::Server, "; an operator has forbidden this topic to the group")
            }
            Code::NO_PERMISSION if says("forbidden") => {
                (ErrorKind::Server, "; check the broker's settings and permission")
            }
            Code::NO_PERMISSION => (ErrorKind::Denied, ACCESS),
            Code::SYSTEM_BUSY | Code::FLOW_CONTROL => {
                (ErrorKind::Busy, "; send less, or add brokers")
            }
            Code::REQUEST_CODE_NOT_SUPPORTED => (ErrorKind::Unsupported, ""),
            // The proxy's word for a topic whose settings it could not get.
            Code::MESSAGE_ILLEGAL if says("expected type is UNSPECIFIED") => (
                ErrorKind::TopicNotFound,
                "; create the topic with a message type, and check that its brokers run",
            ),
            Code::MESSAGE_ILLEGAL => (ErrorKind::Illegal, ""),
            Code::TOPIC_NOT_EXIST => (ErrorKind::TopicNotFound, ""),
            Code::SUBSCRIPTION_GROUP_NOT_EXIST => (ErrorKind::GroupNotFound, ""),
            _ => (ErrorKind::Server, ""),
        };
        // A remark may echo anything, so it gets no say over a terminal or a log line.
        let shown: String = remark.chars().take(1000).collect();
        let text = format!("{server} answered {code} {shown:?}{remedy}");
        Self { code: Some(code), maybe_sent: true, ..Self::new(kind, text) }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The server's response code, if it answered.
    pub fn code(&self) -> Option<ResponseCode> {
        self.code
    }

    /// Whether a server may have got the request. If this is `false`, certainly none did.
    pub fn maybe_sent(&self) -> bool {
        self.maybe_sent
    }

    /// What each server did, if creating or deleting a topic failed on some.
    pub fn report(&self) -> Option<&TopicReport> {
        self.report.as_deref()
    }

    /// The same error, after some words on what was being done.
    #[doc(hidden)]
    pub fn context(self, context: impl Display) -> Self {
        Self { text: format!("{context}: {}", self.text).into(), ..self }
    }

    /// The same error, followed by what to do about it.
    #[doc(hidden)]
    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { text: format!("{}; {remedy}", self.text).into(), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    fn with_report(self, report: TopicReport) -> Self {
        Self { report: Some(report.into()), ..self }
    }

    pub(crate) fn broken(server: &Address, error: DecodeError) -> Self {
        let text = format!("cannot read the answer of {server}: {error}; is it a RocketMQ server?");
        Self { maybe_sent: true, ..Self::new(ErrorKind::BrokenResponse, text).with_source(error) }
    }

    /// The error for a failure on a data connection to a broker.
    #[doc(hidden)]
    pub fn from_broker(error: rktmq_remoting::Error) -> Self {
        Self::from(error).with_route_hint()
    }

    /// For a broker's address: tells where it came from.
    pub(crate) fn with_route_hint(self) -> Self {
        if self.kind != ErrorKind::BrokerUnreachable {
            return self;
        }
        let hint = "the address came from the name server's route: if the broker is up, set its \
                    brokerIP1 to an address that clients reach, or rewrite addresses in the client";
        self.with_remedy(hint)
    }
}

impl From<InvalidInput> for Error {
    fn from(error: InvalidInput) -> Self {
        Self::new(ErrorKind::Invalid, &error).with_source(error)
    }
}

impl From<rktmq_remoting::Error> for Error {
    fn from(error: rktmq_remoting::Error) -> Self {
        let kind = match error.kind() {
            rktmq_remoting::ErrorKind::Connect => ErrorKind::BrokerUnreachable,
            rktmq_remoting::ErrorKind::Timeout => ErrorKind::Timeout,
            rktmq_remoting::ErrorKind::Invalid => ErrorKind::Invalid,
            _ => ErrorKind::ConnectionLost,
        };
        Self { maybe_sent: error.maybe_sent(), ..Self::new(kind, &error).with_source(error) }
    }
}

/// What each server did when a topic or a group was created or deleted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopicReport {
    /// Each broker's name or name server's address, with its result.
    pub results: Vec<(String, Result<(), Error>)>,
}

impl TopicReport {
    pub(crate) fn of(brokers: &[BrokerData], results: Vec<Result<(), Error>>) -> Self {
        let names = brokers.iter().map(|broker| broker.broker_name.clone());
        Self { results: names.zip(results).collect() }
    }

    pub(crate) fn into_result(self, action: &str, remedy: &str) -> Result<Self, Error> {
        let failed =
            self.results.iter().filter_map(|(name, result)| Some((name, result.clone().err()?)));
        let (names, errors): (Vec<&str>, Vec<Error>) = failed.map(|(n, e)| (n.as_str(), e)).unzip();
        let Some(first) = errors.into_iter().next() else { return Ok(self) };
        let (count, total, names) = (names.len(), self.results.len(), names.join(", "));
        let context = format!("cannot {action} on {count} of {total} servers ({names}{remedy})");
        Err(first.context(context).with_report(self))
    }
}
