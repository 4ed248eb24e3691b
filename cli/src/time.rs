//! Times as operators type and read them.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{Disambiguation, TimeZone};
use rktmq_producer::Start;

pub(crate) const TIME_HELP: &str = "A TIME is an age such as 10m, a local time such as '2026-12-31 09:30', a time \
with its zone such as 2026-12-31T09:30Z, or epoch milliseconds. The local times 2026-12-31#09:30:00:000 \
and 20261231093000 of Apache's tools work too.";

/// A start in the future would skip all that is stored, and most likely comes from another zone.
pub(crate) fn parse_start(text: &str) -> Result<Start> {
    let time = match text.trim() {
        "earliest" | "start" => return Ok(Start::Earliest),
        "latest" | "end" => return Ok(Start::Latest),
        _ => parse_time(text)?,
    };
    if let Ok(ahead) = time.duration_since(SystemTime::now())
        && !ahead.is_zero()
    {
        bail!(
            "that is {}, which is {} in the future; add the time's zone, such as +08:00, or use \
             'latest'",
            Utc::of(time),
            short_age(ahead)
        );
    }
    Ok(Start::At(time))
}

/// A start as it was understood.
pub(crate) fn describe_start(start: Start) -> String {
    match start {
        Start::Earliest => "the earliest message".into(),
        Start::Latest => "the end".into(),
        Start::At(time) => {
            format!("{} ({} ago)", Utc::of(time), short_age(time.elapsed().unwrap_or_default()))
        }
    }
}

pub(crate) fn parse_time(text: &str) -> Result<SystemTime> {
    let text = text.trim();
    if text == "now" {
        return Ok(SystemTime::now());
    }
    if is_digits(text) {
        // Any other number is more likely an offset, a year or an age without its unit.
        return match text.len() {
            10 => Ok(Timestamp::from_second(text.parse()?)?.into()),
            13 => Ok(Timestamp::from_millisecond(text.parse()?)?.into()),
            14 => in_local_zone(DateTime::strptime("%Y%m%d%H%M%S", text)?),
            _ => bail!("a number needs a unit, or the 13 digits of epoch milliseconds"),
        };
    }
    if let Ok(age) = humantime::parse_duration(text.trim_end_matches("ago").trim_end()) {
        return SystemTime::now().checked_sub(age).context("that is too long ago");
    }
    if text.contains('#') {
        let has_millis = text.rsplit(':').next().is_some_and(|last| last.len() == 3);
        let local = DateTime::strptime("%Y-%m-%d#%H:%M:%S:%3f", text).ok().filter(|_| has_millis);
        return in_local_zone(local.context("mqadmin's form is 2026-12-31#09:30:00:000")?);
    }
    // In "14-10", the standard would take the minutes for a zone.
    let clock = text.split_once(['T', 't', ' ']).map_or("", |(_, clock)| clock);
    ensure!(clock.find('-') != Some(2), "write the time of day with a colon, such as 09:30");
    // The parsers below would ignore the name of a zone.
    if text.contains('[') {
        let parser = DateTimeParser::new().disambiguation(Disambiguation::Reject);
        return Ok(system_time(parser.parse_zoned(text)?.timestamp()));
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(system_time(time));
    }
    in_local_zone(text.parse().ok().context(TIME_HELP)?)
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn in_local_zone(local: DateTime) -> Result<SystemTime> {
    let zone =
        TimeZone::try_system().context("the local time zone is unknown; end the time in Z")?;
    let time = zone.to_ambiguous_timestamp(local).unambiguous();
    let time =
        time.ok().context("the clocks change at that time; add its offset, such as +02:00")?;
    Ok(system_time(time))
}

/// Brokers know no time before 1970, and on Windows one before 1601 would panic.
fn system_time(time: Timestamp) -> SystemTime {
    time.max(Timestamp::UNIX_EPOCH).into()
}

/// Epoch milliseconds, shown in UTC.
pub(crate) struct Utc(pub(crate) i64);

impl Utc {
    fn of(time: SystemTime) -> Self {
        Self(Timestamp::try_from(time).map_or(i64::MIN, Timestamp::as_millisecond))
    }
}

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
