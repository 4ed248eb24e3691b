//! Why a request got no response.

use std::sync::Arc;
use std::{fmt, io};

use crate::Address;

/// What kept a request from being answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No connection could be made.
    Connect,
    /// The connection ended.
    Closed,
    /// The deadline passed.
    Timeout,
    /// The frame cannot be written, for instance because it is too large.
    Invalid,
}

/// A request that got no response.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    address: Address,
    cause: Arc<io::Error>,
    maybe_sent: bool,
}

impl Error {
    pub(crate) fn unsent(kind: ErrorKind, address: &Address, cause: io::Error) -> Self {
        Self { kind, address: address.clone(), cause: cause.into(), maybe_sent: false }
    }

    pub(crate) fn timed_out(kind: ErrorKind, address: &Address) -> Self {
        Self::unsent(kind, address, io::Error::new(io::ErrorKind::TimedOut, "the time ran out"))
    }

    pub(crate) fn after_writing(&self) -> Self {
        Self { maybe_sent: true, ..self.clone() }
    }

    /// What happened.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The server.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether the server may have got the request. `false` is certain.
    pub fn maybe_sent(&self) -> bool {
        self.maybe_sent
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            ErrorKind::Connect => "cannot connect to",
            ErrorKind::Closed => "lost the connection to",
            ErrorKind::Timeout => "no answer from",
            ErrorKind::Invalid => "cannot send to",
        };
        write!(f, "{what} {}: {}", self.address, self.cause)
    }
}

/// The source is always an [`io::Error`]: the transport's own, if the transport failed.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.cause)
    }
}
