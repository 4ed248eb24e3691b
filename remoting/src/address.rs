//! Server addresses, in every form that people and brokers write.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use rktmq_protocol::InvalidInput;

/// A host and a port.
///
/// Parses `host:port`, `[::1]:port`, IPv6 without brackets as brokers advertise it, Java's
/// `name/ip:port`, and the `http://host:port` that cloud consoles show. It refuses `https://`
/// and the like, because the [transport](crate::Transport) decides whether TLS is used.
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
        let ip: IpAddr = match (host.parse(), split_zone(host)) {
            (Ok(ip), _) => ip,
            // The system's resolver turns the zone into one of this machine's interfaces.
            (_, Some((ip, zone))) if ip.is_unicast_link_local() => {
                return Self { port, host: format!("{ip}%{zone}").into(), ip: None };
            }
            // Java appends the broker's own interface to any IPv6 address that it finds there.
            // Only a link-local address depends on one, and resolvers refuse it on the others.
            (_, Some((ip, _))) => ip.into(),
            (_, None) => return Self { port, host: host.into(), ip: None },
        };
        Self { port, host: ip.to_string().into(), ip: Some(ip) }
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
        let host = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self::new(&host, address.port())
    }
}

impl FromStr for Address {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let rest = without_scheme(text.trim())?;
        parse(rest.trim_end_matches('/')).ok_or_else(|| {
            // A URL's user and query may hold secrets.
            if text.contains(['@', '?']) {
                InvalidInput::new("address", "give host:port, without a user or a query")
            } else {
                InvalidInput::new("address", format_args!("{text:?} is not host:port"))
            }
        })
    }
}

fn without_scheme(text: &str) -> Result<&str, InvalidInput> {
    let Some((scheme, rest)) = text.split_once("://") else { return Ok(text) };
    let problem = match scheme.to_ascii_lowercase().as_str() {
        "http" | "tcp" => return Ok(rest),
        "https" | "ssl" | "tls" => {
            format!("{scheme}:// does not turn on TLS; give host:port, and turn TLS on separately")
        }
        _ => "it has an unknown scheme; give host:port".into(),
    };
    Err(InvalidInput::new("address", problem))
}

fn parse(text: &str) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    let port: u16 = port.parse().ok().filter(|&port| port != 0)?;
    match host.split_once('/') {
        None => parse_host(host, port),
        // The rest are the forms in which Java prints a socket address.
        Some((name, "<unresolved>")) => parse_host(name, port),
        Some(("", ip)) => parse_host(ip, port),
        Some((name, ip)) => Some(parse_host(name, port)?.resolved_to(parse_host(ip, port)?.ip?)),
    }
}

fn parse_host(host: &str, port: u16) -> Option<Address> {
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_host = is_name(host) || host.parse::<Ipv6Addr>().is_ok() || split_zone(host).is_some();
    is_host.then(|| Address::new(host, port))
}

/// An IPv6 address with a zone, as in `fe80::1%eth0`.
fn split_zone(host: &str) -> Option<(Ipv6Addr, &str)> {
    let (ip, zone) = host.split_once('%').filter(|(_, zone)| is_name(zone))?;
    Some((ip.parse().ok()?, zone))
}

fn is_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !text.is_empty() && text.bytes().all(is_allowed)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, ip } = self;
        match ip.filter(|&ip| host.parse() != Ok(ip)) {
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
