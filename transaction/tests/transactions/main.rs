//! Transactions on the testkit. Those of the log need the feature `sqlite`.

mod checks;
#[cfg(feature = "sqlite")]
mod log;
mod protocol;
mod support;
