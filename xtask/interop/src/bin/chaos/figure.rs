//! One line of the report.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

pub(crate) struct Figure {
    pub(crate) name: &'static str,
    value: String,
    /// What is required, and whether that is met.
    limit: Option<(String, bool)>,
}

impl Figure {
    pub(crate) fn shown(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string(), limit: None }
    }

    pub(crate) fn zero(name: &'static str, count: usize) -> Self {
        Self { limit: Some(("0".into(), count == 0)), ..Self::shown(name, count) }
    }

    pub(crate) fn under(name: &'static str, time: Option<Duration>, limit: Duration) -> Self {
        let is_met = time.is_some_and(|time| time < limit);
        let value = time.map_or("never".into(), |time| format!("{:.2} s", time.as_secs_f64()));
        Self { name, value, limit: Some((format!("under {} s", limit.as_secs()), is_met)) }
    }

    pub(crate) fn at_least(name: &'static str, value: u64, least: u64) -> Self {
        Self {
            limit: Some((format!("at least {least}"), value >= least)),
            ..Self::shown(name, value)
        }
    }

    pub(crate) fn at_most(name: &'static str, count: usize, most: usize) -> Self {
        Self { limit: Some((format!("at most {most}"), count <= most)), ..Self::shown(name, count) }
    }

    pub(crate) fn between(name: &'static str, value: u64, range: RangeInclusive<u64>) -> Self {
        let limit = format!("{} to {}", range.start(), range.end());
        Self { limit: Some((limit, range.contains(&value))), ..Self::shown(name, value) }
    }

    /// For a figure that is shown only for comparison.
    pub(crate) fn without_limit(self) -> Self {
        Self { limit: None, ..self }
    }

    pub(crate) fn is_met(&self) -> bool {
        self.limit.as_ref().is_none_or(|limit| limit.1)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<44}{:>8}", self.name, self.value)?;
        let Some((limit, is_met)) = &self.limit else { return Ok(()) };
        write!(f, "  {} (required: {limit})", if *is_met { "ok" } else { "MISSED" })
    }
}
