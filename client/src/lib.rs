//! The shared Apache RocketMQ [`Client`]: name servers, routes, heartbeats and signing. Producers
//! and consumers are built on it. It also manages topics and groups, and looks messages up.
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
mod config;
mod credentials;
mod error;
mod filter;
mod health;
#[doc(hidden)]
pub mod link;
mod start;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use admin::diagnose::{Finding, FindingKind, Severity};
pub use admin::group::{DeadLetter, OffsetMove, Overtaken, RedrivePlan, ResetPlan, SkipPlan};
pub use admin::group::{Group, GroupMember, GroupSummary, MemberReport, QueueLag};
pub use admin::listing::Listing;
pub use admin::read::{Found, Pulled, Scan, ScanBuilder};
pub use admin::topics::{MessageType, NewTopic, Permission, QueueInfo, TopicInfo};
pub use builder::ClientBuilder;
pub use client::{Client, ConsumerRegistration};
pub use config::ClientConfig;
pub use credentials::Credentials;
pub use error::{Error, ErrorKind, TopicReport};
pub use filter::Filter;
pub use link::replies::Reply;
pub use link::routes::Route;
pub use rktmq_protocol as protocol;
pub use rktmq_protocol::{Encoding, Queue, StoredMessage};
pub use rktmq_remoting::{Address, Stream, Tcp, Transport, async_trait};
#[cfg(feature = "tls")]
pub use rktmq_remoting::{Tls, TlsBuilder, TlsError, TlsErrorKind, rustls};
pub use start::Start;
#[cfg(feature = "opentelemetry")]
pub use {opentelemetry, tracing_opentelemetry};

/// Every table here is whole between any two statements, so a panic elsewhere spoils none.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
