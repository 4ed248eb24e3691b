//! One topic, and how its messages are handled.

use rktmq_client::Filter;

use crate::order::Order;

/// One topic of a consumer, for [`ConsumerBuilder::subscription`](crate::ConsumerBuilder::subscription).
/// What it does not set comes from the builder.
///
/// ```
/// # use rktmq_consumer::{Client, Consumer, Filter, Order, Subscription};
/// # async fn example(client: Client) -> Result<(), rktmq_consumer::Error> {
/// let consumer = Consumer::builder(&client, "shipping")
///     .subscription(Subscription::new("orders").filter(Filter::tags(["paid"])).order(Order::Key))
///     .subscription(Subscription::new("timeouts").max_attempts(5))
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription {
    pub(crate) topic: String,
    pub(crate) filter: Filter,
    pub(crate) order: Option<Order>,
    pub(crate) max_attempts: Option<u32>,
}

impl Subscription {
    /// Every message of this topic.
    pub fn new(topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), filter: Filter::all(), order: None, max_attempts: None }
    }

    /// Reads only the messages that pass this filter.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// Which of the topic's messages must wait for each other.
    ///
    /// If any topic has an order, the consumer retries the messages of all its topics in place.
    pub fn order(self, order: Order) -> Self {
        Self { order: Some(order), ..self }
    }

    /// As [`ConsumerBuilder::max_attempts`](crate::ConsumerBuilder::max_attempts), for this topic.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }
}
