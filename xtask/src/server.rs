//! The server versions that we test against.

use std::fmt;

use clap::ValueEnum;

/// A kind of Apache RocketMQ deployment. Displays as its command-line name.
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

    /// The pinned release.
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
