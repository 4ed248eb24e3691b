//! What the transaction log, the outbox and the inbox share: the databases' dialects, statements
//! with a time limit, pruning, and the proof that a message is safely on its broker.

mod dialect;
mod error;
mod proof;
mod table;

pub use dialect::Dialect;
pub(crate) use dialect::Value;
pub use error::SqlError;
pub(crate) use proof::{Expected, Place, Proof, VERIFY_AFTER, Verifier, is_unreadable};
use sha2::{Digest, Sha256};
pub(crate) use table::{PAGE, Row, Table, is_open, millis, unindexed};

/// SHA-256 of the parts, each after its length as eight big-endian bytes. Stored formats use it.
pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

/// The first eight bytes of the [`digest`], as a big-endian number.
pub(crate) fn short_digest(parts: &[&[u8]]) -> i64 {
    let digest = digest(parts);
    i64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}

/// Lower-case hexadecimal digits.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
