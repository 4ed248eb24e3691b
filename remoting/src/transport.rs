//! How bytes reach a server.

use std::io;
use std::net::IpAddr;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

use crate::Address;

/// A two-way byte stream. Anything that tokio can read and write is one.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Opens streams to name servers and brokers: TCP, TLS, a tunnel, a pipe in memory.
///
/// ```
/// use rktmq_remoting::{Address, Stream, Tcp, Transport, async_trait};
///
/// /// Reaches every server through the same port on a gateway.
/// struct Gateway(String);
///
/// #[async_trait]
/// impl Transport for Gateway {
///     async fn connect(&self, address: &Address) -> std::io::Result<Box<dyn Stream>> {
///         Tcp.connect(&Address::new(&self.0, address.port())).await
///     }
/// }
/// ```
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// Opens a stream. The caller limits the time, by dropping the future.
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>>;

    /// The servers behind a name server's host name, so that each can be asked. The default is
    /// none, which leaves the name to [`connect`](Self::connect).
    async fn resolve(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        let _ = host;
        Ok(Vec::new())
    }
}

/// Plain TCP, with names resolved by the system at each dial.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

#[async_trait]
impl Transport for Tcp {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let stream = match address.ip() {
            Some(ip) => TcpStream::connect((ip, address.port())).await?,
            None => TcpStream::connect((address.host(), address.port())).await?,
        };
        // Connections gather their own writes.
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn resolve(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        Ok(lookup_host((host, 0)).await?.map(|address| address.ip()).collect())
    }
}
