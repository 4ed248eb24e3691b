//! Apache RocketMQ's remoting wire format, for 4.9 and 5.x. No I/O and no async runtime.
//!
//! A [`Frame`] is one request or response. The types in [`header`], [`heartbeat`] and [`route`]
//! and [`SendRequest`] are typed views of what a frame carries.
//!
//! ```
//! use rktmq_protocol::{Frame, IdGenerator, Message, Prepared, Queue, SendRequest};
//! use rktmq_protocol::bytes::BytesMut;
//!
//! let now_ms = 1_800_000_000_000;
//! let message = Message::new("orders", "paid").tag("payment").key("order-42");
//! let message = Prepared::new(message, IdGenerator::new().next(now_ms));
//! let queue = Queue::new("broker-a", 0);
//! let request = SendRequest::new("order-service", &queue, now_ms, [&message])?;
//!
//! let mut wire = BytesMut::new();
//! Frame::request(&request).encode(&mut wire)?;
//!
//! let frame = Frame::decode(&mut wire)?.expect("the frame is whole");
//! assert_eq!(frame.parse::<SendRequest>()?.topic, "orders");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every build reads bodies in zlib, LZ4 and zstd. The features `lz4` and `zstd` add those
//! [`Compression`] formats for writing. `zstd` needs a C compiler, and also reads faster.

mod as_text;
pub mod batch;
mod body_pool;
mod code;
mod compression;
pub mod consumer;
mod damaged;
mod decompressor;
mod delay;
mod encode;
mod error;
mod fields;
mod frame;
pub mod header;
pub mod heartbeat;
mod id;
#[cfg(feature = "sqlx")]
mod in_sql;
mod json;
mod lz4;
mod message;
pub mod name;
pub mod operator;
mod order;
mod payload;
pub mod pop;
mod prepared;
pub mod property;
mod pulled;
mod reader;
mod records;
mod reply;
pub mod route;
mod send;
mod shipment;
mod stored;
pub mod topic_config;

pub use body_pool::BodyPool;
pub use bytes;
pub use bytestring::ByteString;
pub use code::{Language, RequestCode, ResponseCode, Version};
pub use compression::Compression;
pub use damaged::{Damage, DamagedRecord};
pub use decompressor::Decompressor;
pub use delay::{DelayLevel, RecallHandle};
pub use encode::{BodySink, Encode, Head};
pub use error::{DecodeError, InvalidInput};
pub use fields::Fields;
pub use frame::{Encoding, Frame};
pub use id::{IdGenerator, MessageId, OffsetId};
pub use message::Message;
pub use order::OrderKey;
pub use payload::{Payload, Request};
pub use prepared::Prepared;
pub use property::Properties;
pub use pulled::PulledRecords;
pub use records::Records;
pub use reply::reply_to;
pub use route::Queue;
pub use send::{SendForm, SendRequest};
pub use shipment::{Envelope, Shipment};
pub use stored::{StoredMessage, sys_flag};
