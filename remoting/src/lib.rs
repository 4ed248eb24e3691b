//! Multiplexed connections to Apache RocketMQ servers, over any [`Transport`]. Knows no topics.
//!
//! A [`Pool`] serves requests from any task. A task that makes very many owns a [`Connection`]
//! and polls it, which saves the trip to another task and back.
//!
//! ```
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use futures_util::{SinkExt, StreamExt};
//! use rktmq_remoting::protocol::{Frame, RequestCode, ResponseCode};
//! use rktmq_remoting::{Codec, Pool, Tcp};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // A server that agrees to one request.
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! let address = listener.local_addr()?.into();
//! tokio::spawn(async move {
//!     let mut frames = tokio_util::codec::Framed::new(listener.accept().await?.0, Codec);
//!     let request = frames.next().await.expect("a request")?;
//!     frames.send(request.response(ResponseCode::SUCCESS, &())).await
//! });
//!
//! let pool = Pool::new(Arc::new(Tcp), Arc::new(()), Duration::from_secs(3));
//! let deadline = tokio::time::Instant::now() + Duration::from_secs(3);
//! let response = pool.call(&address, Frame::new(RequestCode::HEART_BEAT), deadline).await?;
//! assert_eq!(response.response_code(), ResponseCode::SUCCESS);
//! # Ok(()) }
//! ```
//!
//! The feature `tls` adds the `Tls` transport.

mod address;
mod codec;
mod connection;
mod error;
mod output;
mod pending;
mod pool;
mod socket;
#[cfg(feature = "tls")]
mod tls;
mod tls_error;
mod transport;
mod wake;

pub use address::Address;
pub use async_trait::async_trait;
pub use codec::Codec;
pub use connection::{Connection, Event};
pub use error::{Error, ErrorKind};
pub use pending::{Encoded, Timeout};
pub use pool::{Handler, Pool, ServerRequest};
pub use rktmq_protocol as protocol;
#[cfg(feature = "tls")]
pub use tls::{Tls, TlsBuilder};
pub use tls_error::{TlsError, TlsErrorKind};
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;
pub use transport::{Stream, Tcp, Transport};
