//! Delay levels, and the handle that recalls a timer.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;

use crate::InvalidInput;

/// A position, from 1, in the broker's table of delays (`messageDelayLevel`).
///
/// The constants name the default table. A broker treats a level past its table as the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DelayLevel(pub u32);

macro_rules! default_levels {
    ($($name:ident = $level:literal $seconds:literal,)*) => {
        impl DelayLevel {
            $(#[doc = concat!("Level ", $level, ": ", $seconds, " s by default.")]
            pub const $name: Self = Self($level);)*

            /// The delay in the default table, for levels 1 to 18.
            pub fn default_duration(self) -> Option<Duration> {
                match self.0 {
                    $($level => Some(Duration::from_secs($seconds)),)*
                    _ => None,
                }
            }
        }
    };
}

default_levels! {
    SECONDS_1 = 1 1,
    SECONDS_5 = 2 5,
    SECONDS_10 = 3 10,
    SECONDS_30 = 4 30,
    MINUTES_1 = 5 60,
    MINUTES_2 = 6 120,
    MINUTES_3 = 7 180,
    MINUTES_4 = 8 240,
    MINUTES_5 = 9 300,
    MINUTES_6 = 10 360,
    MINUTES_7 = 11 420,
    MINUTES_8 = 12 480,
    MINUTES_9 = 13 540,
    MINUTES_10 = 14 600,
    MINUTES_20 = 15 1200,
    MINUTES_30 = 16 1800,
    HOURS_1 = 17 3600,
    HOURS_2 = 18 7200,
}

/// What withdraws a timer message. Store its text, and parse that to use it later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecallHandle {
    text: String,
    topic: String,
    broker: String,
}

impl RecallHandle {
    /// The handle that a broker gives for a message due at `deliver_ms`, in epoch milliseconds.
    pub fn new(topic: &str, broker: &str, deliver_ms: i64, id: &str) -> Self {
        let text = URL_SAFE.encode(format!("v1 {topic} {broker} {deliver_ms} {id}"));
        Self { text, topic: topic.into(), broker: broker.into() }
    }

    /// The topic as the broker knows it.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The name of the broker that holds the message.
    pub fn broker(&self) -> &str {
        &self.broker
    }
}

impl FromStr for RecallHandle {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let decoded = URL_SAFE.decode(text).unwrap_or_default();
        match String::from_utf8_lossy(&decoded).splitn(5, ' ').collect::<Vec<&str>>()[..] {
            ["v1", topic, broker, _, _] => {
                Ok(Self { text: text.into(), topic: topic.into(), broker: broker.into() })
            }
            _ => Err(InvalidInput::new("recall handle", "it is not one that a broker gave")),
        }
    }
}

impl fmt::Display for RecallHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
