//! A consumer for Apache RocketMQ 4.9 and 5.x that can share a group with Java consumers and loses
//! no message.
//!
//! ```
//! use rktmq_consumer::{Client, Consumer, Filter};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = rktmq_testkit::Cluster::start().await?; // or a real address list
//! # cluster.create_topic("orders", 2);
//! # cluster.put(rktmq_protocol::Message::new("orders", "order 42").tag("paid"));
//! let client = Client::connect(cluster.name_server()).await?;
//! let consumer = Consumer::builder(&client, "shipping")
//!     .subscribe("orders", Filter::tags(["paid"]))
//!     .build()
//!     .await?;
//!
//! while let Some(message) = consumer.recv().await {
//!     println!("shipping {:?}", message.body);
//!     message.ack(); // or retry(), retry_after(delay) or dead_letter()
//! #   break;
//! }
//! consumer.close().await?;
//! # assert_eq!(cluster.group("shipping").lag("orders"), 0);
//! # Ok(()) }
//! ```
//!
//! The group's stored offset never passes a message that is neither acked nor stored for a retry. A
//! message that you drop without acking it is retried. After a crash, messages may be delivered
//! again.
//!
//! This crate re-exports all of `rktmq-client`. Applications usually depend on `rktmq`, which has
//! both the producer and the consumer.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | The `Tls` transport |
//! | `discovery` | Name server discovery over HTTP |
//! | `zstd` | A faster reader of zstd bodies, which needs a C compiler |
//! | `metrics` | Counters, gauges and histograms through the `metrics` facade |
//! | `opentelemetry` | Each message's span at info level, with the sender's span as its parent |

// `pull` or `pop` brings messages from the brokers, `prepare` makes them ready, `dispatcher` hands them
// to the application, and `retry` decides what an outcome leads to. Only `pull` commits and locks.

mod allocation;
mod batch;
mod brokers;
mod budget;
mod builder;
mod config;
mod consumer;
mod context;
mod dispatcher;
mod event;
mod health;
mod interceptor;
mod join;
mod keys;
mod meters;
mod mode;
mod operator;
mod order;
mod outcome;
mod places;
mod pop;
mod position;
mod prepare;
mod pull;
mod received;
mod retry;
mod roster;
mod run;
mod settings;
mod source;
mod status;
mod subscription;
mod telemetry;
mod trace;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

pub use allocation::{Allocation, CustomAllocation};
pub use async_trait::async_trait;
pub use builder::ConsumerBuilder;
pub use bytes::Bytes;
pub use config::{ConsumerConfig, OrderName, StartName};
pub use consumer::Consumer;
pub use event::{Event, ResetCause};
pub use interceptor::{Delivered, Interceptor};
#[cfg(feature = "metrics")]
pub use metrics;
pub use order::{CustomKey, Order};
pub use outcome::Outcome;
pub use position::Position;
pub use pull::offset_store::{FileOffsets, MemoryOffsets, OffsetStore};
pub use received::{Envelope, Received};
pub use rktmq_client::*;
pub use rktmq_protocol::Properties;
pub use rktmq_protocol::consumer::TopicQueue;
pub use status::QueueStatus;
pub use subscription::Subscription;

/// The error of a handler or an [`OffsetStore`]. The `?` operator turns any error into it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Longer than any sensible wait, and short enough to add to any instant.
const MAX_WAIT: Duration = Duration::from_secs(365 * 86_400);

/// What a close allows, beyond the drain, for the last requests.
const CLOSING_TIME: Duration = Duration::from_secs(10);
/// How long `run` gets to drop the handlers that it has been told to cancel.
const CANCELLING_TIME: Duration = Duration::from_secs(1);

/// No user's code runs under a lock of this crate, so poison carries no information.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the user's code, whose panic must not take other messages with it.
fn shielded<T>(code: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(code)).ok()
}

fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}

/// The pause after some failures in a row: from 50 ms, doubling up to 3.2 s.
fn backoff(failures: u32) -> Duration {
    Duration::from_millis(25 << failures.clamp(1, 7))
}

fn crashed() -> rktmq_client::Error {
    rktmq_client::Error::new(
        rktmq_client::ErrorKind::Closed,
        "the consumer's task has panicked, or its runtime has shut down",
    )
}
