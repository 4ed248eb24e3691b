//! `rktmq topic list`, `show` and `route`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use futures_util::stream::{self, StreamExt};
use rktmq_producer::protocol::route::perm;
use rktmq_producer::{Client, Error, Permission, TopicInfo};
use serde::Serialize;
use serde_json::json;

use crate::output::{Output, note, note_errors};
use crate::table::{self, TableRow, UNKNOWN, or_dash, or_unknown};

/// How many topics are described at once.
const CONCURRENCY: usize = 8;

pub(super) fn names(topics: &[String], output: &mut Output) -> Result<ExitCode> {
    for topic in topics {
        if output.is_json() {
            output.json(&json!({ "topic": topic }))
        } else {
            output.text(topic)
        }?;
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn list(
    client: &Client,
    topics: &[String],
    output: &mut Output,
) -> Result<ExitCode> {
    let questions = stream::iter(topics).map(|topic| client.describe_topic(topic));
    let answers: Vec<Result<TopicInfo, Error>> = questions.buffered(CONCURRENCY).collect().await;
    let (mut rows, mut errors) = (Vec::<TopicRow<'_>>::new(), BTreeMap::<String, Error>::new());
    for (topic, answer) in topics.iter().zip(answers) {
        rows.push(TopicRow::new(topic, answer.as_ref().ok()));
        let failures = match answer {
            Ok(info) => info.queues.errors,
            Err(error) => vec![error],
        };
        // A broker that is down fails every topic in the same words.
        errors.extend(failures.into_iter().map(|error| (error.to_string(), error)));
    }
    table::print(output, &rows)?;
    Ok(note_errors(&errors.into_values().collect::<Vec<Error>>()))
}

pub(super) async fn queues(client: &Client, topic: &str, output: &mut Output) -> Result<ExitCode> {
    let info = client.describe_topic(topic).await?;
    let rows = info.queues.items.iter().map(|it| QueueRow {
        topic,
        r#type: TypeCell::of(Some(&info)),
        broker: &it.queue.broker,
        queue: it.queue.id,
        permission: it.permission.name(),
        first: it.offsets.start,
        end: it.offsets.end,
        messages: it.offsets.end - it.offsets.start,
    });
    table::print(output, &rows.collect::<Vec<QueueRow<'_>>>())?;
    let bound = if info.queues.errors.is_empty() { "" } else { "unknown, and at least " };
    note(format_args!("total messages: {bound}{}", info.messages()));
    Ok(note_errors(&info.queues.errors))
}

pub(super) async fn route(client: &Client, topic: &str, output: &mut Output) -> Result<ExitCode> {
    let route = client.fetch_route(topic).await?;
    for queues in &route.data().queues {
        let broker = route.data().broker(&queues.broker_name).cloned().unwrap_or_default();
        output.print(&Placement {
            broker: &queues.broker_name,
            cluster: broker.cluster,
            read_queues: queues.read_queues,
            write_queues: queues.write_queues,
            permission: Permission::from_bits(queues.perm).name(),
            readable: queues.perm & perm::READ != 0,
            writable: queues.perm & perm::WRITE != 0,
            addresses: broker.addresses,
        })?;
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// A topic's message type. In JSON it is null both if there is none and if it is unknown.
#[derive(Serialize)]
#[serde(transparent)]
struct TypeCell {
    name: Option<String>,
    #[serde(skip)]
    is_unknown: bool,
}

impl TypeCell {
    fn of(info: Option<&TopicInfo>) -> Self {
        let name = info.and_then(|info| info.message_type.clone());
        Self { name, is_unknown: info.is_none_or(|info| info.is_type_unknown) }
    }

    fn text(&self) -> String {
        if self.is_unknown { UNKNOWN.into() } else { or_dash(self.name.as_ref()) }
    }
}

/// The last three are missing unless every queue has answered.
#[derive(Serialize)]
struct TopicRow<'a> {
    topic: &'a str,
    r#type: TypeCell,
    /// Several, joined by commas, if the queues differ.
    permission: Option<String>,
    queues: Option<usize>,
    messages: Option<i64>,
}

impl<'a> TopicRow<'a> {
    fn new(topic: &'a str, info: Option<&TopicInfo>) -> Self {
        let whole = info.filter(|info| info.queues.errors.is_empty());
        let permission = whole.map(|info| {
            let names: BTreeSet<&str> =
                info.queues.items.iter().map(|it| it.permission.name()).collect();
            Vec::from_iter(names).join(",")
        });
        Self {
            topic,
            r#type: TypeCell::of(info),
            permission,
            queues: whole.map(|info| info.queues.items.len()),
            messages: whole.map(TopicInfo::messages),
        }
    }
}

impl TableRow for TopicRow<'_> {
    const HEADINGS: &'static [&'static str] =
        &["TOPIC", "TYPE", "PERMISSION", "QUEUES", "MESSAGES"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.into(),
            self.r#type.text(),
            or_unknown(self.permission.as_ref().map(|names| or_dash(Some(names)))),
            or_unknown(self.queues),
            or_unknown(self.messages),
        ]
    }
}

#[derive(Serialize)]
struct QueueRow<'a> {
    topic: &'a str,
    r#type: TypeCell,
    broker: &'a str,
    queue: u32,
    permission: &'static str,
    first: i64,
    end: i64,
    messages: i64,
}

impl TableRow for QueueRow<'_> {
    const HEADINGS: &'static [&'static str] =
        &["QUEUE", "TYPE", "PERMISSION", "FIRST", "END", "MESSAGES"];

    fn cells(&self) -> Vec<String> {
        vec![
            format!("{}/{}", self.broker, self.queue),
            self.r#type.text(),
            self.permission.into(),
            self.first.to_string(),
            self.end.to_string(),
            self.messages.to_string(),
        ]
    }
}

/// A topic on one broker.
#[derive(Serialize)]
struct Placement<'a> {
    broker: &'a str,
    cluster: String,
    read_queues: u32,
    write_queues: u32,
    permission: &'static str,
    readable: bool,
    writable: bool,
    addresses: BTreeMap<i64, String>,
}

impl fmt::Display for Placement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { broker, cluster, read_queues, write_queues, permission, .. } = self;
        let master = self.addresses.get(&0).map_or("missing", String::as_str);
        write!(f, "{broker} in {cluster}: {write_queues} write and {read_queues} read queues")?;
        write!(f, ", {permission}, master {master}")?;
        self.addresses.range(1..).try_for_each(|(_, slave)| write!(f, ", slave {slave}"))
    }
}
