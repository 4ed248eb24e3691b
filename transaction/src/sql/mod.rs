//! What the transaction log, the outbox and the inbox share: the databases' dialects, statements
//! with a time limit, pruning, and the proof that a message is safely on its broker.

mod dialect;
mod proof;
mod table;

pub use dialect::Dialect;
pub(crate) use dialect::Value;
pub(crate) use proof::{Expected, Place, Proof, VERIFY_AFTER, Verifier, is_unreadable};
pub(crate) use table::{PAGE, Row, Table, is_open, millis};
