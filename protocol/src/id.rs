//! The two ids of a message: the sender's, and its place in a broker's log.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::quoted;
use crate::{DecodeError, InvalidInput};

const MAX_BYTES: usize = 128;

/// The id that the sender gives a message (`UNIQ_KEY`). Every copy of the message has it.
#[derive(Clone)]
pub struct MessageId(Text);

#[derive(Clone)]
enum Text {
    Generated([u8; 32]),
    Given(Arc<str>),
}

impl MessageId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Text::Generated(hex) => str::from_utf8(hex).expect("hex digits are UTF-8"),
            Text::Given(text) => text,
        }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        match &self.0 {
            Text::Generated(hex) => hex,
            Text::Given(text) => text.as_bytes(),
        }
    }

    /// The text, unless a generator made it.
    pub(crate) fn given(&self) -> Option<&str> {
        match &self.0 {
            Text::Generated(_) => None,
            Text::Given(text) => Some(text),
        }
    }
}

/// Checks an id that no generator made.
pub(crate) fn check(id: &str) -> Result<(), InvalidInput> {
    if (1..=MAX_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(());
    }
    let rule = "printable ASCII characters without spaces";
    Err(InvalidInput::new("id", format_args!("{} is not 1 to {MAX_BYTES} {rule}", quoted(id))))
}

impl From<&str> for MessageId {
    fn from(text: &str) -> Self {
        Self(Text::Given(text.into()))
    }
}

impl FromStr for MessageId {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        check(text).map(|()| text.into())
    }
}

impl AsRef<str> for MessageId {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl PartialEq for MessageId {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for MessageId {}

impl std::hash::Hash for MessageId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// Makes ids of 32 hex digits, laid out as the Java client's.
///
/// Where Java has an address, a process id and a short counter, this has a 96-bit counter with a
/// random start. So ids stay unique between equal containers, and when the clock steps back.
#[derive(Debug)]
pub struct IdGenerator {
    start: u128,
    count: AtomicU64,
}

impl IdGenerator {
    /// A generator with its own random start.
    pub fn new() -> Self {
        let mut start = [0; 16];
        getrandom::fill(&mut start[4..]).expect("the system has a source of randomness");
        Self { start: u128::from_be_bytes(start), count: AtomicU64::new(0) }
    }

    /// A fresh id for a message made at `now_ms`, in epoch milliseconds.
    pub fn next(&self, now_ms: i64) -> MessageId {
        let count = self.start + u128::from(self.count.fetch_add(1, Ordering::Relaxed));
        let time = u128::from(since_month_began(now_ms));
        let id: u128 = (count >> 16) << 48 | time << 16 | count & 0xFFFF;
        let mut hex = [0; 32];
        for (pair, byte) in hex.chunks_exact_mut(2).zip(id.to_be_bytes()) {
            pair[0] = b"0123456789ABCDEF"[usize::from(byte >> 4)];
            pair[1] = b"0123456789ABCDEF"[usize::from(byte & 15)];
        }
        MessageId(Text::Generated(hex))
    }
}

impl Default for IdGenerator {
    fn default() -> Self {
        Self::new()
    }
}

/// Apache's tools add this to the start of their own local month, and search from there on.
/// Counting in the last time zone, UTC-12, keeps that point before the message in every zone.
fn since_month_began(now_ms: i64) -> u32 {
    const DAY_MS: u64 = 86_400_000;
    let local = (now_ms.max(0) as u64).saturating_sub(DAY_MS / 2);
    // Days since 1 March 1968. Every fourth year is a leap year until 2100, and from March
    // the months' lengths repeat in fives of 153 days.
    let in_cycle = (local / DAY_MS + 671) % 1461;
    let in_year = in_cycle - (in_cycle / 365).min(3) * 365;
    let in_month = (5 * in_year + 2) % 153 / 5;
    (in_month * DAY_MS + local % DAY_MS) as u32
}

/// Where one copy of a message lies: a broker and a position in its commit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OffsetId {
    /// The broker's advertised address.
    pub host: SocketAddr,
    /// The byte position in its commit log.
    pub commit_log_offset: i64,
}

impl fmt::Display for OffsetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.ip() {
            IpAddr::V4(ip) => write!(f, "{:08X}", ip.to_bits())?,
            IpAddr::V6(ip) => write!(f, "{:032X}", ip.to_bits())?,
        }
        write!(f, "{:08X}{:016X}", self.host.port(), self.commit_log_offset)
    }
}

impl FromStr for OffsetId {
    type Err = DecodeError;

    fn from_str(text: &str) -> Result<Self, DecodeError> {
        let bad = || DecodeError::new(format_args!("{} is not an offset id", quoted(text)));
        if ![32, 56].contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(bad());
        }
        let (ip, rest) = text.split_at(text.len() - 24);
        let (port, offset) = rest.split_at(8);
        let bits = |hex: &str| u128::from_str_radix(hex, 16).map_err(|_| bad());
        let ip = match ip.len() {
            8 => IpAddr::V4((bits(ip)? as u32).into()),
            _ => IpAddr::V6(bits(ip)?.into()),
        };
        let port = u16::try_from(bits(port)?).map_err(|_| bad())?;
        Ok(Self { host: SocketAddr::new(ip, port), commit_log_offset: bits(offset)? as i64 })
    }
}
