//! A producer for Apache RocketMQ 4.9 and 5.x that tells you what became of each message.
//!
//! ```
//! use rktmq_producer::{Client, Message, Producer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = rktmq_testkit::Cluster::start().await?; // or a real address list
//! let client = Client::connect(cluster.name_server()).await?;
//! let producer = Producer::builder(&client, "order-service").build().await?;
//!
//! let receipt = producer.send(Message::new("orders", "paid").tag("payment").key("order-42")).await?;
//! println!("{} is in queue {}", receipt.id(), receipt.queue());
//!
//! // `enqueue` waits for room, and its delivery for the broker.
//! let delivery = producer.enqueue(Message::new("orders", "shipped").order_key("order-42")).await?;
//! delivery.await?;
//!
//! producer.close().await?;
//! assert_eq!(cluster.messages("orders").len(), 2);
//! # Ok(()) }
//! ```
//!
//! Order, delay and the choice of a queue are set on the [`Message`], so they work with every
//! way to send. A busy producer batches by itself; an idle one sends at once.
//!
//! This crate re-exports all of `rktmq-client`. Applications usually depend on `rktmq`, which has
//! both the producer and the consumer.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | The `Tls` transport |
//! | `discovery` | Name server discovery over HTTP |
//! | `lz4`, `zstd` | Sending in those [`Compression`] formats. `zstd` needs a C compiler. |
//! | `metrics` | Counters, gauges and histograms through the `metrics` facade |
//! | `opentelemetry` | The `TraceContext` interceptor, and each send's span at info level |

mod builder;
mod config;
mod control;
mod delivery;
mod engine;
mod error;
mod failure;
mod intake;
mod interceptor;
mod meters;
mod pipeline;
mod producer;
mod receipt;
mod record;
mod relaying;
mod request;
mod settings;
mod shared;
mod spans;
mod trace;
#[cfg(feature = "opentelemetry")]
mod trace_context;
mod transaction_end;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use builder::ProducerBuilder;
pub use bytes::Bytes;
pub use config::{CompressionName, ProducerConfig};
pub use delivery::Delivery;
pub use error::{Outcome, SendError, Undelivered};
pub use interceptor::{Interceptor, Refusal, Sent};
#[cfg(feature = "metrics")]
pub use metrics;
pub use producer::Producer;
pub use receipt::{Durability, Receipt};
pub use relaying::Interception;
pub use request::RequestError;
pub use rktmq_client::*;
pub use rktmq_protocol::{Compression, DelayLevel, InvalidInput, Message, MessageId, OffsetId};
pub use rktmq_protocol::{OrderKey, Properties, RecallHandle, ResponseCode, SendForm, reply_to};
#[cfg(feature = "opentelemetry")]
pub use trace_context::TraceContext;
pub use transaction_end::{TransactionEnd, TransactionState};

/// Longer than any sensible wait, and short enough to add to any instant.
const MAX_WAIT: std::time::Duration = std::time::Duration::from_secs(86_400);

fn epoch_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

/// No user's code runs under these locks, and what they guard is whole between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
