//! What the client with a SQL database is asked to do.
//!
//! It gets a job as one line of JSON, prepares it, and prints `ready`. At the next line it starts,
//! and then it prints an [`Outcome`](crate::Outcome).

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A use of the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum SqlMode {
    /// 16 callers, whose transactions insert the body twice
    #[value(hide = true)]
    BareAndInsert,
    /// 16 callers, whose transactions insert the body and add a message, beside the relay
    Outbox,
    /// 16 callers, whose transactions claim a message and insert the body
    Inbox,
    /// 16 callers, whose transactions insert the body and have a logged message
    Logged,
    /// A backlog is read and deleted in pages, and nothing is sent
    #[value(hide = true)]
    SelectAndDelete,
    /// A backlog is sent, verified and deleted
    RelayDrain,
    /// The same while another connection holds a snapshot
    RelayDrainOldSnapshot,
    /// The same beside a million timers and 100,000 failed rows
    RelayDrainBallast,
    /// Lone commits, whose relay only the database can wake
    RelayWake,
}

impl SqlMode {
    /// Whether it empties a backlog.
    pub fn drains(self) -> bool {
        use SqlMode::{RelayDrain, RelayDrainBallast, RelayDrainOldSnapshot, SelectAndDelete};
        matches!(self, SelectAndDelete | RelayDrain | RelayDrainOldSnapshot | RelayDrainBallast)
    }

    /// Whether its messages reach a broker.
    pub fn stores(self) -> bool {
        !matches!(self, Self::BareAndInsert | Self::Inbox | Self::SelectAndDelete)
    }
}

impl fmt::Display for SqlMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One measurement.
#[derive(Serialize, Deserialize)]
pub struct SqlJob {
    /// What to do.
    pub mode: SqlMode,
    /// Where messages go.
    pub topic: String,
    /// The bytes of each body.
    pub size: usize,
    /// How long callers go on.
    pub window: Duration,
    /// The length of a backlog.
    pub rows: u64,
    /// The setting of the outbox and the transaction log.
    pub verify_after: Duration,
}
