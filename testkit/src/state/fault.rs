//! What can go wrong with one request.

use std::time::Duration;

use bytes::Bytes;
use rktmq_protocol::{Frame, Payload, RequestCode, ResponseCode};

/// What a server does with one request, in place of handling and answering it at once.
///
/// ```
/// # use std::time::Duration;
/// # use rktmq_testkit::{Fault, ResponseCode};
/// let lost_answer = Fault::disconnect().after_storing();
/// let slow_disk = Fault::error(ResponseCode::FLUSH_DISK_TIMEOUT, "")
///     .after_storing()
///     .after(Duration::from_secs(5));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    pub(crate) wait_before: Duration,
    pub(crate) handled: bool,
    pub(crate) wait_after: Duration,
    pub(crate) ending: Ending,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Answer,
    Error(ResponseCode, String),
    Body(Bytes),
    Frame(Box<Frame>),
    Short(usize),
    Damage(usize),
    Hang,
    StopReading,
    Disconnect,
}

impl Fault {
    /// Handles and answers the request at once. Use it to let one request through in a list of
    /// faults.
    pub fn none() -> Self {
        Self::ending(Ending::Answer).after_storing()
    }

    /// Answers with this code and remark. [After storing](Self::after_storing), the answer keeps
    /// the fields of a success, as a real broker's answers for weaker durability do (codes 10, 11
    /// and 12).
    pub fn error(code: ResponseCode, remark: &str) -> Self {
        Self::ending(Ending::Error(code, remark.into()))
    }

    /// Refuses as an overloaded broker does.
    pub fn busy() -> Self {
        let remark = "[TIMEOUT_CLEAN_QUEUE]broker busy, start flow control for a while";
        Self::error(ResponseCode::SYSTEM_BUSY, remark)
    }

    /// Refuses as a 5.x server does while it shuts down.
    pub fn go_away() -> Self {
        Self::error(ResponseCode::GO_AWAY, "please go away")
    }

    /// Answers with success, no fields and this body, such as a broken route.
    pub fn body(body: impl Into<Bytes>) -> Self {
        Self::ending(Ending::Body(body.into()))
    }

    /// Answers with this code, remark and payload, such as a pull's offsets.
    pub fn answer(code: ResponseCode, remark: &str, payload: &impl Payload) -> Self {
        let frame = Frame::new(RequestCode(0)).response(code, payload);
        Self::ending(Ending::Frame(Frame { remark: remark.into(), ..frame }.into()))
    }

    /// Ends a pull's answer after this many `records`, and tells the client to go on from the next.
    pub fn short(records: usize) -> Self {
        Self::ending(Ending::Short(records)).after_storing()
    }

    /// Makes the record at `index` in a pull's answer fail its CRC check, this once.
    pub fn damage(index: usize) -> Self {
        Self::ending(Ending::Damage(index)).after_storing()
    }

    /// Never answers. Other requests on the connection are served.
    pub fn hang() -> Self {
        Self::ending(Ending::Hang)
    }

    /// Never answers, and reads no more from this connection, which stays open.
    pub fn stop_reading() -> Self {
        Self::ending(Ending::StopReading)
    }

    /// Closes the connection.
    pub fn disconnect() -> Self {
        Self::ending(Ending::Disconnect)
    }

    /// Stores at once, and answers after `wait`.
    pub fn delay(wait: Duration) -> Self {
        Self::none().after(wait)
    }

    /// Stores and answers after `wait`, even if the client has gone. Later requests overtake it.
    pub fn reorder(wait: Duration) -> Self {
        Self { wait_before: wait, ..Self::none() }
    }

    /// Handles the request before the fault takes effect, so a send is stored.
    pub fn after_storing(self) -> Self {
        Self { handled: true, ..self }
    }

    /// Waits before the answer or the disconnection.
    pub fn after(self, wait: Duration) -> Self {
        Self { wait_after: wait, ..self }
    }

    fn ending(ending: Ending) -> Self {
        Self { wait_before: Duration::ZERO, handled: false, wait_after: Duration::ZERO, ending }
    }
}
