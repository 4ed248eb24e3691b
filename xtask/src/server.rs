//! The servers that we test against.

use std::fmt;

use clap::ValueEnum;

/// A generation of Apache RocketMQ, as a client meets it. Displays as its command-line name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Server {
    /// RocketMQ 4.9.
    #[value(name = "4.9")]
    V4,
    /// RocketMQ 5.x.
    #[value(name = "5")]
    V5,
    /// RocketMQ 5.x behind its proxy in cluster mode.
    Proxy,
}

impl Server {
    /// Every kind, oldest first.
    pub const ALL: [Self; 3] = [Self::V4, Self::V5, Self::Proxy];

    /// The pinned release. The Java client that checks our work always has this version.
    pub fn version(self) -> &'static str {
        match self {
            Self::V4 => "4.9.7",
            Self::V5 | Self::Proxy => "5.5.1",
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().ok_or(fmt::Error)?;
        f.pad(value.get_name())
    }
}

/// A cluster that xtask can start: a [`Server`] as it is, an older release of one, or one that
/// elects its masters. Displays as its command-line name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Deployment {
    /// RocketMQ 4.9.7.
    #[value(name = "4.9")]
    V4,
    /// RocketMQ 5.5.1.
    #[value(name = "5")]
    V5,
    /// RocketMQ 5.5.1 behind its proxy in cluster mode.
    Proxy,
    /// RocketMQ 5.5.1, where broker-a is a DLedger group of three replicas.
    Dledger,
    /// RocketMQ 5.5.1, where a controller elects the master of broker-a's two replicas.
    Controller,
    /// RocketMQ 4.9.2.
    #[value(name = "4.9.2")]
    V492,
    /// RocketMQ 4.5.2 on Java 8, which micromamba installs.
    #[value(name = "4.5.2")]
    V452,
}

impl Deployment {
    /// The generation that it belongs to.
    pub fn server(self) -> Server {
        match self {
            Self::V4 | Self::V492 | Self::V452 => Server::V4,
            Self::V5 | Self::Dledger | Self::Controller => Server::V5,
            Self::Proxy => Server::Proxy,
        }
    }

    /// The release of its servers.
    pub fn version(self) -> &'static str {
        match self {
            Self::V492 => "4.9.2",
            Self::V452 => "4.5.2",
            _ => self.server().version(),
        }
    }

    /// How many servers hold `broker-a`. With more than one, they elect their master.
    pub fn replicas(self) -> usize {
        match self {
            Self::Dledger => 3,
            Self::Controller => 2,
            _ => 1,
        }
    }
}

impl From<Server> for Deployment {
    fn from(server: Server) -> Self {
        match server {
            Server::V4 => Self::V4,
            Server::V5 => Self::V5,
            Server::Proxy => Self::Proxy,
        }
    }
}

impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().ok_or(fmt::Error)?;
        f.pad(value.get_name())
    }
}
