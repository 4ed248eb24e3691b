//! Requests about a message that a broker already holds: recalling a timer, ending a transaction.

use rktmq_client::{Address, Error, ErrorKind};
use rktmq_protocol::header::{EndTransaction, RecallMessage};
use rktmq_protocol::{Frame, MessageId, Properties, RecallHandle, ResponseCode, sys_flag};

use crate::Producer;

/// What became of a local transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TransactionState {
    /// It committed: deliver the message.
    Commit,
    /// It will never commit: drop the message.
    Rollback,
    /// Not known yet: ask again.
    Unknown,
}

/// A decision on a half message, for [`Producer::end_transaction`] and interceptors.
#[derive(Clone, Debug)]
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
    /// From the receipt or the check.
    pub transaction_id: Option<&'a str>,
    /// The half message's queue offset, from the receipt or the newest check.
    pub queue_offset: i64,
    /// The half message's commit log offset, from the same source.
    pub commit_log_offset: i64,
    /// The decision.
    pub state: TransactionState,
    /// Whether this answers a check.
    pub from_check: bool,
    /// For the broker's log; empty for none.
    pub remark: String,
}

impl Producer {
    /// Withdraws a timer message that is not due yet, and returns its id. Needs 5.x brokers with
    /// `recallMessageEnable`. Success means that the broker has stored the withdrawal.
    pub async fn recall(&self, topic: &str, handle: &RecallHandle) -> Result<MessageId, Error> {
        let route = self.client().route(topic).await?;
        let broker = route.master(handle.broker()).ok_or_else(|| {
            let text = format!(
                "topic {topic} has no master {:?}, which holds the message",
                handle.broker()
            );
            Error::new(ErrorKind::NoMaster, text)
        })?;
        let request = RecallMessage {
            producer_group: Some(self.group().into()),
            topic: topic.into(),
            recall_handle: handle.to_string(),
            broker_name: Some(handle.broker().into()),
        };
        let id = self.client().call(broker, &request).await?.message_id;
        self.inner.setup.trace.iter().for_each(|trace| trace.recalled(topic, &id));
        Ok(id.as_str().into())
    }

    /// Tells a broker what became of a half message, once: each commit delivers a copy.
    /// `rktmq-transaction` is built on this, and is what services should use.
    ///
    /// A commit or rollback waits for the broker's answer. "Unknown" gets none.
    pub async fn end_transaction(&self, mut end: TransactionEnd<'_>) -> Result<(), Error> {
        let interceptors = &self.inner.setup.options.interceptors;
        let mut remark = end.remark.clone();
        let allowed = interceptors.ask(|hook| hook.before_end(&end, &mut remark));
        end.remark = remark;
        let result = match allowed {
            Ok(()) => self.send_end(&end).await,
            refused => refused,
        };
        interceptors.tell(|hook| hook.after_end(&end, result.as_ref().copied()));
        result
    }

    async fn send_end(&self, end: &TransactionEnd<'_>) -> Result<(), Error> {
        let mut frame = Frame::request(&EndTransaction {
            producer_group: self.group().into(),
            topic: Some(end.topic.into()),
            queue_offset: end.queue_offset,
            commit_log_offset: end.commit_log_offset,
            decision: match end.state {
                TransactionState::Commit => sys_flag::COMMIT,
                TransactionState::Rollback => sys_flag::ROLLBACK,
                TransactionState::Unknown => 0,
            },
            from_check: end.from_check,
            message_id: end.id.into(),
            transaction_id: end.transaction_id.map(Into::into),
            broker_name: end.broker_name.map(Into::into),
        });
        // The remark ends up as one line of the broker's log.
        frame.remark = end.remark.replace(char::is_control, " ").chars().take(1000).collect();
        if end.state == TransactionState::Unknown {
            frame = frame.oneway();
        }
        let response = self.client().exchange(end.broker, frame).await?;
        match response.response_code() {
            ResponseCode::SUCCESS => Ok(()),
            _ => Err(Error::from_response(end.broker, &response)),
        }
    }
}
