//! A native client for Apache RocketMQ 4.9 and 5.x. It sends, it consumes, and it keeps both
//! consistent with your SQL database.
//!
//! Everyday names are at the root. The modules [`producer`], [`consumer`] and [`transaction`] hold
//! all names, among them the `Outcome` and the `Interceptor` of each side. The programs below run
//! on the `testkit`, which is a cluster inside the process.
//!
//! # Send
//!
//! A [`Client`] holds the connections and the routes, and all producers and consumers of a process
//! can share one. A [`Producer`] tells you what became of each [`Message`]: you get a [`Receipt`],
//! or a [`SendError`] that says whether a broker may have the message all the same.
//!
//! ```
//! use rktmq::testkit::Cluster;
//! use rktmq::{Client, Message, Producer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = Cluster::start().await?;
//! let client = Client::connect(cluster.name_server()).await?; // or "ns-1:9876;ns-2:9876"
//! let producer = Producer::builder(&client, "order-service").build().await?;
//!
//! let receipt = producer.send(Message::new("orders", "created").key("order-42")).await?;
//! println!("{} is in queue {}", receipt.id(), receipt.queue());
//!
//! // `enqueue` waits only for room in memory. Messages with one order key keep their order.
//! for step in ["paid", "shipped"] {
//!     producer.enqueue(Message::new("orders", step).order_key("order-42")).await?;
//! }
//! producer.close().await?; // waits for them, and reports those that failed
//! assert_eq!(cluster.messages("orders").len(), 3);
//! # Ok(()) }
//! ```
//!
//! # Consume
//!
//! The members of a group divide a topic's queues among them. A [`Consumer`] is one member, and
//! delivers each message at least once. A message that you drop without an ack comes again.
//!
//! ```
//! use rktmq::{Consumer, Filter};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let cluster = rktmq::testkit::Cluster::start().await?;
//! # cluster.create_topic("orders", 2);
//! # cluster.put(rktmq::Message::new("orders", "order 42").tag("paid"));
//! # let client = rktmq::Client::connect(cluster.name_server()).await?;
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
//! [`Consumer::run`] calls a handler for many messages at once, and [`Order`] keeps those of one
//! queue or key in order.
//!
//! # The outbox and the inbox
//!
//! The [`Outbox`] is a table whose messages are sent if and only if your SQL transaction commits.
//! The [`Inbox`] is a table that makes a message's effects happen once, however often it is
//! delivered. Both need one of the database features.
//!
//! ```
//! use rktmq::sqlx::SqlitePool;
//! use rktmq::{Inbox, Message, Outbox};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let cluster = rktmq::testkit::Cluster::start().await?;
//! # cluster.create_topic("orders", 2);
//! # cluster.put(Message::new("orders", "order 42"));
//! # let client = rktmq::Client::connect(cluster.name_server()).await?;
//! # let producer = rktmq::Producer::builder(&client, "shipping").build().await?;
//! # let consumer = rktmq::Consumer::builder(&client, "shipping");
//! # let consumer = consumer.subscribe("orders", rktmq::Filter::all()).build().await?;
//! # let folder = tempfile::tempdir()?;
//! # let url = format!("sqlite://{}/db?mode=rwc", folder.path().display());
//! let pool = SqlitePool::connect(&url).await?;
//! let inbox = Inbox::new(&pool, "shipping");
//! inbox.create_table().await?;
//! let outbox = Outbox::new(&pool);
//! outbox.create_table().await?;
//! let relay = outbox.relay(&producer).await?; // sends the outbox's messages
//!
//! while let Some(order) = consumer.recv().await {
//!     let mut sql = pool.begin().await?;
//!     if inbox.claim(&mut sql, &order).await? {
//!         // Your own statements go here.
//!         outbox.add(&mut sql, Message::new("shipments", order.body.clone())).await?;
//!     }
//!     outbox.commit(sql).await?;
//!     order.ack();
//! #   break;
//! }
//! relay.close().await;
//! # assert_eq!(cluster.messages("shipments").len(), 1);
//! # Ok(()) }
//! ```
//!
//! For RocketMQ's own transactional messages, use [`LoggedProducer`] with a SQL database, and
//! [`TransactionProducer`] with any other kind of local transaction.
//!
//! # Features
//!
//! The default features build no C. Reading bodies in zlib, LZ4 and zstd needs no feature.
//!
//! | Feature | Adds |
//! |---|---|
//! | `consumer` (default) | [`Consumer`] |
//! | `transaction` (default) | [`TransactionProducer`] |
//! | `postgres`, `mysql`, `sqlite` | [`Outbox`], [`Inbox`] and [`LoggedProducer`] on that database, and `sqlx`. `mysql` covers MariaDB too, and `sqlite` needs a C compiler. |
//! | `sqlite-unbundled` | The same on SQLite, linked as your own `sqlx` features choose |
//! | `tls` | The `Tls` transport, on rustls. It needs a C compiler. |
//! | `discovery` | Name server discovery over HTTP |
//! | `lz4`, `zstd` | Sending in those [`Compression`] formats. `zstd` needs a C compiler. |
//! | `metrics` | Counters, gauges and histograms through the `metrics` facade |
//! | `opentelemetry` | The `TraceContext` interceptor, and spans at info level that lead from the sender to the handler |
//! | `testkit` | A cluster inside your tests, with scripted faults |

// The tour links to names that only some features add.
#![cfg_attr(
    not(all(feature = "consumer", feature = "sqlite")),
    allow(rustdoc::broken_intra_doc_links)
)]

#[cfg(feature = "consumer")]
pub use rktmq_consumer::{
    BoxError, Consumer, ConsumerBuilder, ConsumerConfig, Envelope, Order, Received, Subscription,
};
#[cfg(feature = "metrics")]
pub use rktmq_producer::metrics;
pub use rktmq_producer::{
    Address, Bytes, Client, ClientBuilder, ClientConfig, Compression, Credentials, DelayLevel,
    Delivery, Durability, Error, ErrorKind, Filter, InvalidInput, Message, MessageId, MessageType,
    NewTopic, OrderKey, Producer, ProducerBuilder, ProducerConfig, Properties, Queue, RecallHandle,
    Receipt, Reply, RequestError, SendError, Start, StoredMessage, Stream, Tcp, Transport,
    Undelivered, async_trait,
};
#[cfg(feature = "tls")]
pub use rktmq_producer::{Tls, TlsBuilder};
#[cfg(feature = "opentelemetry")]
pub use rktmq_producer::{TraceContext, opentelemetry, tracing_opentelemetry};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
pub use rktmq_transaction::{
    CommitError, Inbox, LoggedProducer, LoggedTransaction, Outbox, Relay, SqlError, SqlValue,
    Statement, TransactionLog, sqlx,
};
#[cfg(feature = "transaction")]
pub use rktmq_transaction::{Settlement, Transaction, TransactionProducer, TransactionState};

/// All names for sending, and the client's. They are those of the crate `rktmq-producer`.
pub mod producer {
    pub use rktmq_producer::*;
}

/// All names for consuming in groups, and the client's. They are those of the crate
/// `rktmq-consumer`.
#[cfg(feature = "consumer")]
pub mod consumer {
    pub use rktmq_consumer::*;
}

/// All names for transactional messages, the outbox and the inbox, and the producer's. They are
/// those of the crate `rktmq-transaction`.
#[cfg(feature = "transaction")]
pub mod transaction {
    pub use rktmq_transaction::*;
}

/// The wire format, with no I/O. The names are those of the crate `rktmq-protocol`.
pub mod protocol {
    pub use rktmq_protocol::*;
}

/// A cluster inside your tests, with scripted faults. Start with [`Cluster`](testkit::Cluster). The
/// names are those of the crate `rktmq-testkit`.
#[cfg(feature = "testkit")]
pub mod testkit {
    pub use rktmq_testkit::*;
}
