//! Server addresses, in every form that people and brokers write.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use rktmq_protocol::InvalidInput;

/// A host and a port.
///
/// Parses `host:port`, `[::1]:port`, IPv6 without brackets as brokers advertise it, Java's
/// `name/ip:port`, and the `http://host:port` that cloud consoles show.
///
/// ```
/// let address: rktmq_remoting::Address = "0:0:0:0:0:0:0:1:10911".parse()?;
/// assert_eq!(address.to_string(), "[::1]:10911");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    port: u16,
    host: Arc<str>,
    ip: Option<IpAddr>,
}

impl Address {
    /// `host` is a name, or an IP address without brackets.
    pub fn new(host: &str, port: u16) -> Self {
        match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).into(),
            Err(_) => Self { port, host: host.into(), ip: None },
        }
    }

    /// One of the servers behind this host name. TLS still verifies the name.
    pub fn resolved_to(&self, ip: IpAddr) -> Self {
        Self { ip: Some(ip), ..self.clone() }
    }

    /// The name, or the IP address without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The IP address to dial, unless the host has to be resolved first.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { port: address.port(), host: address.ip().to_string().into(), ip: Some(address.ip()) }
    }
}

impl FromStr for Address {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let bad = || InvalidInput::new("address", format_args!("{text:?} is not host:port"));
        let last_part = text.trim().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let (host, port) = last_part.rsplit_once(':').ok_or_else(bad)?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let without_zone = host.split('%').next().unwrap_or_default();
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"._-%:".contains(&byte);
        let is_host = !host.is_empty()
            && host.bytes().all(is_name)
            && (!host.contains(':') || without_zone.parse::<Ipv6Addr>().is_ok());
        match port.parse() {
            Ok(port @ 1..) if is_host => Ok(Self::new(host, port)),
            _ => Err(bad()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, ip } = self;
        match ip.filter(|_| host.parse::<IpAddr>().is_err()) {
            Some(ip) => write!(f, "{host}/{}", SocketAddr::new(ip, *port)),
            None if host.contains(':') => write!(f, "[{host}]:{port}"),
            None => write!(f, "{host}:{port}"),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
