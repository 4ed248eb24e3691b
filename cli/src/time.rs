//! Times as operators type and read them.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use rktmq_producer::Start;

pub(crate) const TIME_HELP: &str = "A TIME is an age such as 10m, a local time such as '2026-12-31 09:30', a time \
with its zone such as 2026-12-31T09:30Z, or epoch milliseconds.";

pub(crate) fn parse_start(text: &str) -> Result<Start> {
    Ok(match text.trim() {
        "earliest" | "start" => Start::Earliest,
        "latest" | "end" => Start::Latest,
        _ => Start::At(parse_time(text)?),
    })
}

pub(crate) fn parse_time(text: &str) -> Result<SystemTime> {
    let text = text.trim();
    if text == "now" {
        return Ok(SystemTime::now());
    }
    if let Ok(number) = text.parse::<i64>() {
        // Any other number is more likely an offset, a year or an age without its unit.
        return match text.len() {
            10 => Ok(Timestamp::from_second(number)?.into()),
            13 => Ok(Timestamp::from_millisecond(number)?.into()),
            _ => bail!("a number needs a unit, or the 13 digits of epoch milliseconds"),
        };
    }
    if let Ok(age) = humantime::parse_duration(text.trim_end_matches("ago").trim_end()) {
        return SystemTime::now().checked_sub(age).context("that is too long ago");
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(time.into());
    }
    let local: DateTime = text.parse().ok().context(TIME_HELP)?;
    let zone =
        TimeZone::try_system().context("the local time zone is unknown; end the time in Z")?;
    let time = zone.to_ambiguous_timestamp(local).unambiguous();
    Ok(time.ok().context("the clocks change at that time; add its offset, such as +02:00")?.into())
}

/// Epoch milliseconds, shown in UTC.
pub(crate) struct Utc(pub(crate) i64);

impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Timestamp::from_millisecond(self.0) {
            Ok(time) => write!(f, "{time:.3}"),
            Err(_) => write!(f, "{}ms", self.0),
        }
    }
}

/// An age in its two largest units, such as `3h12m`.
pub(crate) fn short_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
