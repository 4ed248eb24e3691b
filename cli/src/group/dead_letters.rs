//! `rktmq group redrive` and `skip`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;
use rktmq_producer::{DeadLetter, Group, Overtaken, RedrivePlan, StoredMessage};
use serde::Serialize;
use serde_json::json;

use crate::confirm::Confirmation;
use crate::output::{Output, note, note_errors};
use crate::table::{self, TableRow};

/// How many letters each kind of warning names.
const MAX_NAMED: usize = 10;

#[derive(Args)]
#[command(next_help_heading = None)]
pub(crate) struct Choice {
    /// Only the letter with this id; may be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only the letters with this order key or key; may be repeated
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<String>,
}

impl Choice {
    fn is_all(&self) -> bool {
        self.ids.is_empty() && self.keys.is_empty()
    }

    fn has(&self, letter: &StoredMessage) -> bool {
        let mut keys = letter.keys().chain(letter.order_key());
        self.ids.iter().any(|id| id == letter.id())
            || keys.any(|key| self.keys.iter().any(|wanted| wanted == key))
    }

    /// A mistyped id must not go unnoticed beside a right one.
    fn check_found(&self, plan: &RedrivePlan) -> Result<()> {
        let is_missing = |id: &&String| plan.letters.iter().all(|letter| letter.id != **id);
        if let Some(id) = self.ids.iter().find(is_missing) {
            bail!("no dead letter with the id {id:?} waits in {}", plan.topic);
        }
        if !self.keys.is_empty() && plan.letters.is_empty() {
            bail!("no dead letter with a key of {:?} waits in {}", self.keys, plan.topic);
        }
        Ok(())
    }
}

pub(super) async fn redrive(
    group: &Group,
    choice: &Choice,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let name = group.name();
    let plan = match choice.is_all() {
        true => group.plan_redrive().await?,
        false => group.plan_redrive_of(|letter| choice.has(letter)).await?,
    };
    choice.check_found(&plan)?;
    if plan.count() == 0 {
        note(format_args!("group {name} has no dead letters that are waiting for a redrive"));
        return Ok(ExitCode::SUCCESS);
    }
    warn_of_order(&plan);
    let what = format!("give {} dead letters of {} back to group {name}", plan.count(), plan.topic);
    let (counts, errors) = if confirmation.ask(&what)? {
        let done = group.redrive(&plan).await;
        (done.items, done.errors)
    } else {
        let planned = plan.queues.iter().zip(&plan.counts);
        (planned.map(|((queue, _), count)| (queue.clone(), *count as u64)).collect(), Vec::new())
    };
    let rows = counts.iter().map(|(queue, messages)| RedriveRow {
        topic: &plan.topic,
        broker: &queue.broker,
        queue: queue.id,
        messages: *messages,
    });
    table::print(output, &rows.collect::<Vec<RedriveRow<'_>>>())?;
    Ok(note_errors(&errors))
}

pub(super) async fn redrive_pop_retries(
    group: &Group,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let what = format!("hand the due retries of group {} from pop over to pull", group.name());
    if !confirmation.ask(&what)? {
        return Ok(ExitCode::SUCCESS);
    }
    let done = group.redrive_pop_retries().await?;
    let rows = done.items.iter().map(|(topic, queue, messages)| RedriveRow {
        topic,
        broker: &queue.broker,
        queue: queue.id,
        messages: *messages,
    });
    table::print(output, &rows.collect::<Vec<RedriveRow<'_>>>())?;
    Ok(note_errors(&done.errors))
}

fn warn_of_order(plan: &RedrivePlan) {
    let warnings = [
        (Overtaken::Yes, "have been handled, so it will come out of order"),
        (Overtaken::Perhaps, "exist, so it may come out of order"),
        (Overtaken::Unknown, "could not be looked for"),
    ];
    for (kind, warning) in warnings {
        let letters: Vec<&DeadLetter> =
            plan.letters.iter().filter(|letter| letter.overtaken == kind).collect();
        for DeadLetter { id, key, .. } in letters.iter().take(MAX_NAMED) {
            let key = key.as_deref().unwrap_or_default();
            note(format_args!("warning: {id}: later messages of its key {key:?} {warning}"));
        }
        if letters.len() > MAX_NAMED {
            note(format_args!("warning: the same holds for {} more", letters.len() - MAX_NAMED));
        }
    }
    let unlisted = plan.count() - plan.letters.len() as i64;
    if unlisted > 0 {
        note(format_args!("warning: the order of {unlisted} more letters was not checked"));
    }
}

pub(super) async fn skip(
    group: &Group,
    id: &str,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let plan = group.plan_skip(id).await?;
    let message = &plan.message;
    let key: String = message.main_key().iter().map(|key| format!(", key {key:?}")).collect();
    let what = format!(
        "have member {} make {} ({} {}@{}{key}) a dead letter of group {}",
        plan.member,
        message.id(),
        plan.topic,
        message.queue,
        message.queue_offset,
        group.name()
    );
    if confirmation.ask(&what)? {
        group.skip(&plan).await?;
        if output.is_json() {
            output
                .json(&json!({ "id": message.id(), "member": plan.member, "status": "skipped" }))?;
        } else {
            output.text(format_args!("{} is now a dead letter", message.id()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct RedriveRow<'a> {
    topic: &'a str,
    broker: &'a str,
    queue: u32,
    messages: u64,
}

impl TableRow for RedriveRow<'_> {
    const HEADINGS: &'static [&'static str] = &["TOPIC", "QUEUE", "MESSAGES"];

    fn cells(&self) -> Vec<String> {
        let queue = format!("{}/{}", self.broker, self.queue);
        vec![self.topic.into(), queue, self.messages.to_string()]
    }
}
