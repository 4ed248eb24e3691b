//! `rktmq group reset` and `redrive`.

use std::process::ExitCode;

use anyhow::Result;
use rktmq_producer::{Group, OffsetMove, Start};
use serde::Serialize;

use crate::confirm::Confirmation;
use crate::output::{Output, note, note_errors};
use crate::table::{self, TableRow, or_dash};

pub(super) async fn reset(
    group: &Group,
    topic: Option<&str>,
    to: Start,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let plan = group.plan_reset(topic, to).await?;
    let planned: Vec<MoveRow<'_>> = plan.moves.iter().map(MoveRow::new).collect();
    if confirmation.dry_run {
        table::print(output, &planned)?;
    } else {
        table::lines(&planned).iter().for_each(note);
    }
    let changes = || planned.iter().filter_map(MoveRow::change);
    let again: i64 = changes().map(|change| (-change).max(0)).sum();
    let skipped: i64 = changes().map(|change| change.max(0)).sum();
    let what = format!(
        "have group {} read {again} messages again and skip {skipped}, in {} queues",
        group.name(),
        planned.len()
    );
    if !confirmation.ask(&what)? {
        return Ok(ExitCode::SUCCESS);
    }
    let made = group.reset(&plan).await;
    // People have just seen the table, unless a broker has chosen other offsets.
    if output.is_json() || made.items != plan.moves {
        table::print(output, &made.items.iter().map(MoveRow::new).collect::<Vec<MoveRow<'_>>>())?;
    }
    note(format_args!("{} of {} queues were reset", made.items.len(), planned.len()));
    Ok(note_errors(&made.errors))
}

pub(super) async fn redrive(
    group: &Group,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let (plan, name) = (group.plan_redrive().await?, group.name());
    if plan.count() == 0 {
        note(format_args!("group {name} has no dead letters that are waiting for a redrive"));
        return Ok(ExitCode::SUCCESS);
    }
    let what = format!("give {} dead letters of {} back to group {name}", plan.count(), plan.topic);
    let (counts, errors) = if confirmation.ask(&what)? {
        let done = group.redrive(&plan).await;
        (done.items, done.errors)
    } else {
        let planned =
            plan.queues.iter().map(|(queue, it)| (queue.clone(), it.end.abs_diff(it.start)));
        (planned.collect(), Vec::new())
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

#[derive(Serialize)]
struct MoveRow<'a> {
    topic: &'a str,
    broker: &'a str,
    queue: u32,
    from: Option<i64>,
    to: i64,
}

impl<'a> MoveRow<'a> {
    fn new(OffsetMove { topic, queue, from, to, .. }: &'a OffsetMove) -> Self {
        Self { topic, broker: &queue.broker, queue: queue.id, from: *from, to: *to }
    }

    fn change(&self) -> Option<i64> {
        Some(self.to - self.from?)
    }
}

impl TableRow for MoveRow<'_> {
    const HEADINGS: &'static [&'static str] = &["TOPIC", "QUEUE", "FROM", "TO", "CHANGE"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.into(),
            format!("{}/{}", self.broker, self.queue),
            or_dash(self.from),
            self.to.to_string(),
            or_dash(self.change().map(|change| format!("{change:+}"))),
        ]
    }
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
