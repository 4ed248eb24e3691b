//! An Apache RocketMQ cluster inside your test: name servers and brokers that store messages in
//! memory and fail on demand. It behaves as real servers do, even where that is inconvenient. It is
//! not a production broker.
//!
//! Give [`Cluster::name_server`] to any client. The client in this example sends raw frames:
//!
//! ```
//! use std::{sync::Arc, time::Duration};
//!
//! use rktmq_remoting::Pool;
//! use rktmq_testkit::protocol::{Frame, Message, Prepared, Queue, ResponseCode, SendRequest};
//! use rktmq_testkit::{Cluster, Fault};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = Cluster::start().await?;
//! let broker = cluster.broker(0);
//! broker.fail_sends([Fault::busy()]);
//!
//! let message = Prepared::new(Message::new("orders", "paid"), "id-1".into());
//! let queue = Queue::new(broker.name(), 0);
//! let request = Frame::request(&SendRequest::new("order-service", &queue, 0, [&message])?);
//!
//! let pool = Pool::new(Arc::new(cluster.transport()), Arc::new(()), Duration::from_secs(3));
//! let deadline = tokio::time::Instant::now() + Duration::from_secs(10);
//! for expected in [ResponseCode::SYSTEM_BUSY, ResponseCode::SUCCESS] {
//!     let response = pool.call(&broker.address(), request.clone(), deadline).await?;
//!     assert_eq!(response.response_code(), expected);
//! }
//! assert_eq!(cluster.messages("orders")[0].body, "paid");
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose the servers, their version, ACL or the proxy | [`Cluster::builder`] |
//! | Run under paused time, with no sockets | [`Builder::in_memory`], [`Cluster::transport`] |
//! | Read what was stored | [`Cluster::messages`], [`Cluster::follow`] |
//! | Give a consumer messages, or lose some | [`Cluster::put`], [`Cluster::queues`] |
//! | See a group's members, offsets and dead letters, or reset it | [`Cluster::group`] |
//! | Fail single requests | [`Server::fail_sends`], [`Server::script`], [`Fault`] |
//! | Fail a whole server | [`Server::stop`], [`Server::freeze`], [`Server::restart`] |
//! | Limit bandwidth, add a round trip | [`SlowLink`] |
//! | Change routes | [`Broker::create_topic`], [`Broker::advertise`], [`NameServer::set_route`] |
//! | Test a transaction checker | [`Cluster::check_transactions`] |
//! | See the wire | [`Server::requests`] |
//!
//! The features `lz4` and `zstd` let [`Cluster::messages`] decompress those formats.

mod handlers;
mod handles;
mod net;
mod state;

pub use handles::{Arrivals, Broker, Builder, Cluster, Group, NameServer, QueueLog, Server};
pub use net::SlowLink;
pub use rktmq_protocol as protocol;
pub use rktmq_protocol::consumer::TopicQueue;
pub use rktmq_protocol::{
    Frame, Message, Queue, RequestCode, ResponseCode, StoredMessage, Version,
};
pub use rktmq_remoting::{Address, Transport};
pub use state::Fault;
