//! The shared Apache RocketMQ [`Client`]: name servers, routes, heartbeats, signing and topic
//! admin. Producers and consumers are built on it.
//!
//! ```
//! use rktmq_client::{Client, NewTopic};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = rktmq_testkit::Cluster::start().await?;
//! let client = Client::connect(cluster.name_server()).await?;
//!
//! client.create_topic(NewTopic::new("orders").queues(2)).await?;
//! for queue in client.read_queues("orders").await? {
//!     assert_eq!(client.offsets("orders", &queue).await?, 0..0);
//! }
//! client.close().await;
//! # Ok(()) }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | The `Tls` transport |
//! | `discovery` | Name server discovery over HTTP |
//! | `lz4`, `zstd` | Those compression formats |

mod admin;
mod builder;
mod client;
mod credentials;
mod diagnose;
#[cfg(feature = "discovery")]
mod discovery;
mod error;
#[doc(hidden)]
pub mod link;
mod membership;
mod name_servers;
mod namespace;
mod read;
mod replies;
mod requester;
mod routes;
mod settings;
mod tasks;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use admin::{MessageType, NewTopic, Permission};
pub use builder::ClientBuilder;
pub use client::{Client, ConsumerRegistration};
pub use credentials::Credentials;
pub use diagnose::{Finding, FindingKind, Severity};
pub use error::{Error, ErrorKind, TopicReport};
pub use read::Pulled;
pub use replies::Reply;
pub use rktmq_protocol as protocol;
pub use rktmq_protocol::{Encoding, Queue, StoredMessage};
pub use rktmq_remoting::{Address, Stream, Tcp, Transport, async_trait};
#[cfg(feature = "tls")]
pub use rktmq_remoting::{Tls, TlsBuilder, TlsError, TlsErrorKind, rustls};
pub use routes::Route;

/// Every table here is whole between any two statements, so a panic elsewhere spoils none.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
