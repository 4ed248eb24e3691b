//! `rktmq outbox failed`, `retry` and `discard`.

use anyhow::{Result, anyhow, ensure};
use rktmq_transaction::{Dialect, FailedMessage, Message, OrderKey, Outbox, Properties, Stuck};
use serde::Serialize;
use serde_json::Value;

use crate::confirm::Confirmation;
use crate::messages::Content;
use crate::output::{Output, note};
use crate::table::{self, TableRow, or_dash};

pub(super) async fn list<DB: Dialect>(
    outbox: &Outbox<DB>,
    limit: u32,
    output: &mut Output,
) -> Result<()> {
    let failed = outbox.failed(limit).await?;
    table::print(output, &Vec::from_iter(failed.iter().map(FailedRow::new)))?;
    if failed.len() == limit as usize {
        note("There may be more; raise --limit to see them.");
    }
    Ok(())
}

pub(super) async fn retry<DB: Dialect>(outbox: &Outbox<DB>, stuck: Stuck<'_>) -> Result<()> {
    let count = outbox.retry_all(stuck).await?;
    ensure!(count > 0, "no failed message has {}", describe(stuck));
    note(format_args!("{count} messages are due for another attempt"));
    if !outbox.has_active_relay().await? {
        note("No relay is running, so they wait for one.");
    }
    Ok(())
}

pub(super) async fn discard<DB: Dialect>(
    outbox: &Outbox<DB>,
    stuck: Stuck<'_>,
    confirmation: Confirmation,
) -> Result<()> {
    let count = outbox.count_stuck(stuck).await?;
    ensure!(count > 0, "no failed message has {}", describe(stuck));
    if !confirmation.ask(&format!("give up {count} unsent messages with {}", describe(stuck)))? {
        return Ok(());
    }
    let mut output = Output::new(true);
    let print = |messages: &[FailedMessage]| {
        let rows = Vec::from_iter(messages.iter().map(FailedRow::new));
        // Not the error itself, since a closed pipe would pass for success.
        table::print(&mut output, &rows)
            .map_err(|error| anyhow!("cannot print the next messages, so they stay: {error}"))
    };
    let count = outbox.discard_all(stuck, print).await?;
    note(format_args!("{count} messages were discarded"));
    Ok(())
}

fn describe(stuck: Stuck<'_>) -> String {
    match stuck {
        Stuck::Id(id) => format!("the id {id}"),
        Stuck::Topic(topic) => format!("the topic {topic}"),
        other => format!("{other:?}"),
    }
}

/// Its JSON is a row that `send` accepts.
#[derive(Serialize)]
struct FailedRow<'a> {
    /// Left out for a damaged row, since `send` may refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(flatten)]
    content: Content<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    order_key: Option<Value>,
    meta: Meta<'a>,
}

#[derive(Serialize)]
struct Meta<'a> {
    id: &'a str,
    topic: &'a str,
    failures: u64,
    error: &'a str,
}

impl<'a> FailedRow<'a> {
    fn new(failed: &'a FailedMessage) -> Self {
        let message = failed.message.as_ref();
        let properties = message.map_or(Properties::new(""), Message::properties);
        let flag = message.map_or(0, Message::user_flag);
        Self {
            id: message.and_then(Message::chosen_id),
            content: Content::split(&failed.body, properties, flag).0,
            order_key: message.and_then(Message::ordered_by).map(key_as_json),
            meta: Meta {
                id: failed.id.as_str(),
                topic: &failed.topic,
                failures: failed.failures,
                error: &failed.error,
            },
        }
    }
}

/// A number picks another queue than its digits do.
fn key_as_json(key: &OrderKey) -> Value {
    let text = key.as_str();
    match serde_json::from_str(text) {
        Ok(number) if *key != OrderKey::from(text) => number,
        _ => text.into(),
    }
}

impl TableRow for FailedRow<'_> {
    const HEADINGS: &'static [&'static str] = &["ID", "TOPIC", "ORDER KEY", "FAILURES", "ERROR"];

    fn cells(&self) -> Vec<String> {
        let text = |key: &Value| key.as_str().map_or_else(|| key.to_string(), String::from);
        vec![
            self.meta.id.into(),
            self.meta.topic.into(),
            or_dash(self.order_key.as_ref().map(text)),
            self.meta.failures.to_string(),
            self.meta.error.into(),
        ]
    }
}
