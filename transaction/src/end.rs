//! Telling a broker a decision, and what its answer is worth.

use rktmq_producer::{Error, Producer, TransactionEnd, TransactionState};

/// What is known after the producer has sent a decision to a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Settlement {
    /// The broker has carried the decision out.
    Confirmed,
    /// The broker may still ask, and then the checker's answer counts. This is the result of the
    /// decision "unknown". It is also the result of every decision that is sent through the 5.x
    /// proxy, because the proxy reports success even for those that it drops.
    LeftToCheck,
}

/// The plain producer, as it tells brokers of decisions.
pub(crate) struct DecisionSender {
    pub(crate) producer: Producer,
}

impl DecisionSender {
    /// Sends the decision once.
    pub(crate) async fn end(&self, end: TransactionEnd<'_>) -> Result<Settlement, Error> {
        let is_unknown = end.state == TransactionState::Unknown;
        // The proxy forwards one decision for each check that it has passed on. "Unknown" would
        // use that up, and the real decision would have to wait for the next check.
        if is_unknown && !self.is_direct().await {
            return Ok(Settlement::LeftToCheck);
        }
        self.producer.end_transaction(end).await?;
        let is_confirmed = !is_unknown && self.is_direct().await;
        Ok(if is_confirmed { Settlement::Confirmed } else { Settlement::LeftToCheck })
    }

    /// True only on proof that no proxy stands between the client and the brokers.
    pub(crate) async fn is_direct(&self) -> bool {
        self.producer.client().link().capabilities().await.is_ok_and(|it| it.confirms_decisions())
    }
}
