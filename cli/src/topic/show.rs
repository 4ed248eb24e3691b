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
use crate::table::{self, TableRow, or_dash};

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
        let failures = match answer {
            Ok(info) => {
                rows.push(TopicRow::new(topic, &info));
                info.queues.errors
            }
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
        r#type: info.message_type.as_deref(),
        broker: &it.queue.broker,
        queue: it.queue.id,
        permission: it.permission.name(),
        first: it.offsets.start,
        end: it.offsets.end,
        messages: it.offsets.end - it.offsets.start,
    });
    table::print(output, &rows.collect::<Vec<QueueRow<'_>>>())?;
    note(format_args!("total messages: {}", info.messages()));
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

#[derive(Serialize)]
struct TopicRow<'a> {
    topic: &'a str,
    r#type: Option<String>,
    /// Several, joined by commas, if the queues differ.
    permission: String,
    queues: usize,
    messages: i64,
}

impl<'a> TopicRow<'a> {
    fn new(topic: &'a str, info: &TopicInfo) -> Self {
        let queues = &info.queues.items;
        let permissions: BTreeSet<&str> = queues.iter().map(|it| it.permission.name()).collect();
        Self {
            topic,
            r#type: info.message_type.clone(),
            permission: Vec::from_iter(permissions).join(","),
            queues: queues.len(),
            messages: info.messages(),
        }
    }
}

impl TableRow for TopicRow<'_> {
    const HEADINGS: &'static [&'static str] =
        &["TOPIC", "TYPE", "PERMISSION", "QUEUES", "MESSAGES"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.into(),
            or_dash(self.r#type.as_ref()),
            or_dash(Some(&self.permission)),
            self.queues.to_string(),
            self.messages.to_string(),
        ]
    }
}

#[derive(Serialize)]
struct QueueRow<'a> {
    topic: &'a str,
    r#type: Option<&'a str>,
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
            or_dash(self.r#type),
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
