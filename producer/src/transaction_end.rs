//! The decision on a half message, as interceptors see it.

use rktmq_client::Address;
use rktmq_protocol::Properties;

/// What became of a local transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TransactionState {
    /// It committed: deliver the message.
    Commit,
    /// It will never commit: drop the message.
    Rollback,
    /// The result is not known yet: the broker should ask again.
    Unknown,
}

/// A decision to commit or roll back a half message, on its way to a broker. A half message is a
/// stored message that consumers see only once it is committed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionEnd<'a> {
    /// The broker that holds the half message.
    pub broker: &'a Address,
    /// That broker's name, if it is known.
    pub broker_name: Option<&'a str>,
    /// The message's topic.
    pub topic: &'a str,
    /// The message's id.
    pub id: &'a str,
    /// The message's properties.
    pub properties: Properties<'a>,
    /// The transaction's id, from the receipt or from the broker's check.
    pub transaction_id: Option<&'a str>,
    /// The half message's queue offset, from the receipt or the newest check.
    pub queue_offset: i64,
    /// The half message's commit log offset, from the same source.
    pub commit_log_offset: i64,
    /// The decision.
    pub state: TransactionState,
    /// Whether this answers a check, which is a broker's question about an undecided transaction.
    pub from_check: bool,
    /// A remark for the broker's log. It is empty if there is none.
    pub remark: String,
}

impl<'a> TransactionEnd<'a> {
    /// A decision whose other members are empty or zero, for the transaction crate to fill in.
    #[doc(hidden)]
    pub fn new(broker: &'a Address, topic: &'a str, id: &'a str, state: TransactionState) -> Self {
        Self {
            broker,
            broker_name: None,
            topic,
            id,
            properties: Properties::new(""),
            transaction_id: None,
            queue_offset: 0,
            commit_log_offset: 0,
            state,
            from_check: false,
            remark: String::new(),
        }
    }
}
