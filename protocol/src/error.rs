//! The two ways in which this crate says no.

use std::fmt::Display;

/// Bytes from a peer are not what the protocol allows.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(String);

impl DecodeError {
    /// An error with this explanation.
    pub fn new(problem: impl Display) -> Self {
        Self(problem.to_string())
    }
}

/// A value that must not be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid {field}: {problem}")]
pub struct InvalidInput {
    field: String,
    problem: String,
}

impl InvalidInput {
    /// An error that blames `field` for `problem`.
    pub fn new(field: impl Display, problem: impl Display) -> Self {
        Self { field: field.to_string(), problem: problem.to_string() }
    }

    /// What was wrong, such as `topic`, `body` or `property "region"`.
    pub fn field(&self) -> &str {
        &self.field
    }
}

/// Outside text as it may appear in an error: escaped, and cut short.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
