//! `rktmq group list`, `members` and `lag`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rktmq_producer::{Client, Group, GroupMember, Listing, QueueLag};
use serde::Serialize;

use crate::output::{Output, note, note_errors};
use crate::signal::exit_when_stopped;
use crate::table::{self, TableRow, UNKNOWN, or_dash, or_unknown};
use crate::time::short_age;

pub(super) async fn list(client: &Client, output: &mut Output) -> Result<ExitCode> {
    let groups = client.groups().await?;
    let rows = groups.items.into_iter().map(|group| GroupRow {
        group: group.name,
        members: (!group.is_members_unknown).then_some(group.members),
        lag: (!group.is_lag_unknown).then_some(group.lag),
        dead_letters: group.dead_letters,
        topics: group.topics,
    });
    table::print(output, &rows.collect::<Vec<GroupRow>>())?;
    Ok(note_errors(&groups.errors))
}

pub(super) async fn members(group: &Group, output: &mut Output) -> Result<ExitCode> {
    let members = group.members().await?;
    table::print(output, &members.items.iter().map(MemberRow::new).collect::<Vec<MemberRow>>())?;
    let mut reasons: Vec<String> =
        members.items.iter().filter_map(|it| Some(it.report.as_ref().err()?.to_string())).collect();
    reasons.dedup();
    reasons.iter().for_each(note);
    Ok(note_errors(&members.errors))
}

pub(super) async fn lag(
    group: &Group,
    topic: Option<&str>,
    output: &mut Output,
) -> Result<ExitCode> {
    print_lag(&group.lag(topic).await?, output)
}

/// Only a failure of the first look ends it.
pub(super) async fn watch_lag(
    group: &Group,
    topic: Option<&str>,
    interval: Duration,
    output: &mut Output,
) -> Result<ExitCode> {
    exit_when_stopped()?;
    let mut look = Ok(group.lag(topic).await?);
    loop {
        output.clear_screen()?;
        output.flush()?;
        match look {
            Ok(queues) => drop(print_lag(&queues, output)?),
            Err(error) => drop(note_errors(&[error])),
        }
        tokio::time::sleep(interval).await;
        look = group.lag(topic).await;
    }
}

fn print_lag(queues: &Listing<QueueLag>, output: &mut Output) -> Result<ExitCode> {
    let rows: Vec<LagRow<'_>> = queues.items.iter().map(LagRow::new).collect();
    table::print(output, &rows)?;
    let lag: i64 = rows.iter().filter_map(|row| row.lag).sum();
    let expired: i64 = rows.iter().map(|row| row.expired).sum();
    let total = if queues.errors.is_empty() {
        lag.to_string()
    } else {
        format!("unknown, and at least {lag}")
    };
    match expired {
        0 => note(format_args!("total lag: {total}")),
        _ => note(format_args!("total lag: {total}, of which {expired} have expired unread")),
    }
    if queues.items.iter().any(|queue| queue.is_popped) {
        note(
            "the group pops, so this leaves out what its members have and the retries that are not yet due",
        );
    }
    Ok(note_errors(&queues.errors))
}

#[derive(Serialize)]
struct GroupRow {
    group: String,
    members: Option<usize>,
    lag: Option<i64>,
    dead_letters: Option<i64>,
    topics: Vec<String>,
}

impl TableRow for GroupRow {
    const HEADINGS: &[&str] = &["GROUP", "MEMBERS", "LAG", "DEAD", "TOPICS"];

    fn cells(&self) -> Vec<String> {
        let topics = or_dash(Some(self.topics.join(" ")));
        vec![
            self.group.clone(),
            or_unknown(self.members),
            or_unknown(self.lag),
            or_unknown(self.dead_letters),
            topics,
        ]
    }
}

/// The last four are missing for a member that could not be asked.
#[derive(Serialize)]
struct MemberRow {
    id: String,
    address: String,
    language: String,
    version: String,
    ordered: Option<bool>,
    pops: Option<bool>,
    filters: Option<BTreeMap<String, String>>,
    queues: Option<Vec<String>>,
}

impl MemberRow {
    fn new(member: &GroupMember) -> Self {
        let report = member.report.as_ref().ok();
        Self {
            id: member.id.clone(),
            address: member.address.clone(),
            language: member.language.clone(),
            version: member.version.to_string(),
            ordered: report.map(|report| report.is_ordered),
            pops: report.map(|report| !report.popped.is_empty()),
            filters: report.map(|report| {
                report.filters.iter().map(|(topic, it)| (topic.clone(), it.to_string())).collect()
            }),
            queues: report.filter(|report| !report.hides_queues).map(|report| {
                let owned = report.queues.iter().map(ToString::to_string);
                owned.chain(report.popped.iter().map(ToString::to_string)).collect()
            }),
        }
    }
}

impl TableRow for MemberRow {
    const HEADINGS: &[&str] = &["MEMBER", "ADDRESS", "CLIENT", "QUEUES", "SUBSCRIPTIONS"];

    fn cells(&self) -> Vec<String> {
        let filters = self.filters.as_ref().map(|filters| {
            let each = filters.iter().map(|(topic, filter)| format!("{topic} ({filter})"));
            or_dash(Some(each.collect::<Vec<String>>().join(", ")))
        });
        vec![
            self.id.clone(),
            self.address.clone(),
            format!("{} {}", self.language, self.version),
            match self.pops {
                Some(true) => "pop".into(),
                _ => or_unknown(self.queues.as_ref().map(Vec::len)),
            },
            or_unknown(filters),
        ]
    }
}

#[derive(Serialize)]
struct LagRow<'a> {
    topic: &'a str,
    broker: &'a str,
    queue: u32,
    offset: Option<i64>,
    end: i64,
    lag: Option<i64>,
    expired: i64,
    oldest_age_ms: Option<u64>,
    owners: Option<&'a [String]>,
}

impl<'a> LagRow<'a> {
    fn new(lag: &'a QueueLag) -> Self {
        let age = |stored: SystemTime| stored.elapsed().unwrap_or_default().as_millis() as u64;
        Self {
            topic: &lag.topic,
            broker: &lag.queue.broker,
            queue: lag.queue.id,
            offset: lag.offset,
            end: lag.held.end,
            lag: (!lag.is_beyond_end()).then_some(lag.lag),
            expired: lag.expired(),
            oldest_age_ms: lag.oldest_waiting.map(age),
            owners: lag.owners.as_deref(),
        }
    }
}

impl TableRow for LagRow<'_> {
    const HEADINGS: &'static [&'static str] =
        &["TOPIC", "QUEUE", "OFFSET", "END", "LAG", "OLDEST", "OWNER"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.into(),
            format!("{}/{}", self.broker, self.queue),
            or_dash(self.offset),
            self.end.to_string(),
            or_unknown(self.lag),
            match self.oldest_age_ms {
                Some(ms) => short_age(Duration::from_millis(ms)),
                None if self.lag == Some(self.expired) => "-".into(),
                None => UNKNOWN.into(),
            },
            or_unknown(self.owners.map(|owners| or_dash(Some(owners.join(" "))))),
        ]
    }
}
