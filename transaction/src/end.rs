//! Telling a broker a decision, and what its answer is worth.

use std::net::SocketAddr;

use rktmq_producer::{Address, Error, Producer, TransactionEnd, TransactionState};

use crate::proxy::Proxies;

/// What is known after a broker was told a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Settlement {
    /// The broker has carried it out.
    Confirmed,
    /// The broker may still ask, and then the checker's answer counts. So it is with "unknown",
    /// and with every decision sent through the 5.x proxy, which reports success for those that
    /// it drops.
    LeftToCheck,
}

/// The plain producer, and which of the addresses that it talks to are proxies.
pub(crate) struct DecisionSender {
    pub(crate) producer: Producer,
    pub(crate) proxies: Proxies,
}

impl DecisionSender {
    pub(crate) fn new(producer: Producer) -> Self {
        Self { producer, proxies: Proxies::default() }
    }

    /// Sends the decision once. `store_host` is the broker's own name for itself.
    pub(crate) async fn end(
        &self,
        end: TransactionEnd<'_>,
        store_host: Option<SocketAddr>,
    ) -> Result<Settlement, Error> {
        let (broker, topic, state) = (end.broker, end.topic, end.state);
        // The proxy forwards one decision for each check that it has passed on. "Unknown" would
        // use that up, and the real decision would have to wait for the next check.
        if state == TransactionState::Unknown && !self.is_direct(broker, store_host, topic).await {
            return Ok(Settlement::LeftToCheck);
        }
        self.producer.end_transaction(end).await?;
        let confirmed =
            state != TransactionState::Unknown && self.is_direct(broker, store_host, topic).await;
        Ok(if confirmed { Settlement::Confirmed } else { Settlement::LeftToCheck })
    }

    /// True only on proof that no proxy stands between.
    pub(crate) async fn is_direct(
        &self,
        address: &Address,
        store_host: Option<SocketAddr>,
        topic: &str,
    ) -> bool {
        store_host.is_some_and(|host| Address::from(host) == *address)
            || self.proxies.contain(self.producer.client(), address, topic).await == Some(false)
    }
}
