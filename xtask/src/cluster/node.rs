//! The names of a cluster's servers.

use std::fmt;

/// One server of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// The real name server, also behind a proxy. In controller mode it holds the controller.
    NameServer,
    /// A master: 0 is `broker-a`, 1 is `broker-b`. Displays as that name.
    ///
    /// Where masters are elected, 0 is only the first replica of `broker-a`: see
    /// [`Cluster::leader`](crate::Cluster::leader).
    Broker(usize),
    /// A further replica of `broker-a` where masters are elected, counted from 1.
    Replica(usize),
    /// The slave of `broker-a`.
    Slave,
    /// The proxy.
    Proxy,
}

impl Node {
    /// The broker name under which a broker registers.
    pub fn broker_name(self) -> String {
        match self {
            Self::Slave | Self::Replica(_) => Self::Broker(0).to_string(),
            _ => self.to_string(),
        }
    }

    pub(super) fn is_broker(self) -> bool {
        !matches!(self, Self::NameServer | Self::Proxy)
    }

    /// Its place among the servers that can be the master of `broker-a`.
    pub(super) fn replica(self) -> Option<usize> {
        match self {
            Self::Broker(0) => Some(0),
            Self::Replica(number) => Some(number),
            _ => None,
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NameServer => f.write_str("name-server"),
            Self::Broker(index) => write!(f, "broker-{}", ('a'..='z').nth(*index).unwrap_or('?')),
            Self::Replica(number) => write!(f, "broker-a-{number}"),
            Self::Slave => f.write_str("broker-a-slave"),
            Self::Proxy => f.write_str("proxy"),
        }
    }
}
