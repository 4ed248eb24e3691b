//! Why a request got no response.

use std::sync::Arc;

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
#[derive(Clone, Debug, thiserror::Error)]
#[error("{} {address}: {reason}", match kind {
    ErrorKind::Connect => "cannot connect to",
    ErrorKind::Closed => "lost the connection to",
    ErrorKind::Timeout => "no answer from",
    ErrorKind::Invalid => "cannot send to",
})]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) address: Address,
    pub(crate) reason: Arc<str>,
    pub(crate) maybe_sent: bool,
}

impl Error {
    pub(crate) fn unsent(kind: ErrorKind, address: &Address, reason: impl ToString) -> Self {
        Self {
            kind,
            address: address.clone(),
            reason: reason.to_string().into(),
            maybe_sent: false,
        }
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
