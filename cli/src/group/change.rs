//! `rktmq group reset` and `redrive`.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use rktmq_producer::{Group, OffsetMove, Start};
use serde::Serialize;
use tokio::time::timeout;

use crate::confirm::Confirmation;
use crate::output::{Output, note, note_errors};
use crate::table::{self, TableRow, or_dash};
use crate::time::describe_start;

/// A reset that takes longer says what it is waiting for.
const QUIET_WAIT: Duration = Duration::from_secs(2);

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
    let mut what = format!(
        "move group {} to {}, so that it reads {again} messages again and skips {skipped}, in {} \
         queues",
        group.name(),
        describe_start(to),
        planned.len()
    );
    let uncounted = planned.iter().filter(|row| row.from.is_none()).count();
    if uncounted > 0 {
        what += &format!(". It has no offset in {uncounted} of them, and those are not counted");
    }
    if !confirmation.ask(&what)? {
        return Ok(ExitCode::SUCCESS);
    }
    let mut resetting = pin!(group.reset(&plan));
    let made = match timeout(QUIET_WAIT, &mut resetting).await {
        Ok(made) => made,
        Err(_) => {
            note("Waiting for running members to move, which takes up to 20 s in an idle queue.");
            resetting.await
        }
    };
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
