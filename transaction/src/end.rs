//! Telling a broker a decision, and what its answer is worth.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;

use rktmq_producer::protocol::Frame;
use rktmq_producer::protocol::header::GetRoute;
use rktmq_producer::{Address, Error, Producer, ResponseCode, TransactionEnd, TransactionState};

use crate::lock;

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

/// The plain producer, and which of the addresses that it talks to are brokers themselves.
pub(crate) struct Ender {
    pub(crate) producer: Producer,
    direct: Mutex<HashMap<Address, bool>>,
}

impl Ender {
    pub(crate) fn new(producer: Producer) -> Self {
        Self { producer, direct: Mutex::default() }
    }

    /// Sends the decision once. `store_host` is the broker's own name for itself.
    pub(crate) async fn end(
        &self,
        end: TransactionEnd<'_>,
        store_host: Option<SocketAddr>,
    ) -> Result<Settlement, Error> {
        let (broker, topic, state) = (end.broker, end.topic, end.state);
        self.producer.end_transaction(end).await?;
        let confirmed =
            state != TransactionState::Unknown && self.is_direct(broker, store_host, topic).await;
        Ok(if confirmed { Settlement::Confirmed } else { Settlement::LeftToCheck })
    }

    /// True only on proof that no proxy stands between: the address is the broker's own, or it
    /// refuses to serve routes, which a proxy must do.
    pub(crate) async fn is_direct(
        &self,
        address: &Address,
        store_host: Option<SocketAddr>,
        topic: &str,
    ) -> bool {
        if store_host.is_some_and(|host| Address::from(host) == *address) {
            return true;
        }
        if let Some(&known) = lock(&self.direct).get(address) {
            return known;
        }
        let probe = Frame::request(&GetRoute { topic: topic.into() });
        let answer = self.producer.client().exchange(address, probe).await;
        let direct = match answer.map(|answer| answer.response_code()) {
            Ok(ResponseCode::REQUEST_CODE_NOT_SUPPORTED) => true,
            Ok(ResponseCode::SUCCESS) => false,
            _ => return false,
        };
        lock(&self.direct).insert(address.clone(), direct);
        direct
    }
}
