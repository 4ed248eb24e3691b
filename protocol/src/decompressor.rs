//! Decompressing the messages of one pull with a bounded amount of work.

use bytes::Bytes;

use crate::compression::with_scratch;
use crate::{BodyPool, Compression, Damage, DamagedRecord, StoredMessage, sys_flag};

/// Decompresses messages, and counts the work against a budget.
///
/// A few kilobytes can decompress to many megabytes, so a pull's size does not bound its cost.
/// Stop when the budget [is spent](Self::is_spent), and go on later from the next message.
///
/// ```
/// use rktmq_protocol::{Compression, Decompressor, StoredMessage};
///
/// let mut message = StoredMessage::new("logs", Compression::Zlib.compress(&[0; 600]).unwrap());
/// message.sys_flag = Compression::Zlib.sys_flag();
///
/// let mut decompressor = Decompressor::new(1000, 500);
/// assert_eq!(decompressor.decompress(message)?.body.len(), 600);
/// assert!(decompressor.is_spent());
/// # Ok::<(), rktmq_protocol::DamagedRecord>(())
/// ```
#[derive(Debug)]
pub struct Decompressor {
    body_limit: usize,
    budget: usize,
    pool: Option<BodyPool>,
}

impl Decompressor {
    /// A body that grows past `body_limit` bytes counts as damaged. `budget` is in bytes of
    /// output, and the last message may exceed it by up to `body_limit`.
    pub fn new(body_limit: usize, budget: usize) -> Self {
        Self { body_limit, budget, pool: None }
    }

    /// Takes the memory for bodies from a pool, which pays in a reader that runs for long.
    pub fn pool(self, pool: BodyPool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    /// Whether the output so far, including that of failed attempts, has reached the budget.
    pub fn is_spent(&self) -> bool {
        self.budget == 0
    }

    /// The message with a plain body. One that is not compressed passes at no cost.
    pub fn decompress(
        &mut self,
        mut message: StoredMessage,
    ) -> Result<StoredMessage, DamagedRecord> {
        if !message.is_compressed() {
            return Ok(message);
        }
        let result = with_scratch(|plain| {
            let flags = message.sys_flag;
            let result = Compression::decompress_into(flags, &message.body, self.body_limit, plain);
            self.budget = self.budget.saturating_sub(plain.len());
            result.map(|()| match &self.pool {
                Some(pool) => pool.copy(plain),
                None => Bytes::copy_from_slice(plain),
            })
        });
        message.body = match result {
            Ok(body) => body,
            Err(error) => {
                let mut raw = Vec::new();
                message.encode(&mut raw);
                return Err(DamagedRecord::of(message, Damage::Compression, raw.into(), error));
            }
        };
        message.sys_flag &= !(sys_flag::COMPRESSED | sys_flag::CODEC_MASK);
        Ok(message)
    }
}
