//! `rktmq group reset`, `create` and `delete`.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rktmq_producer::{Group, OffsetMove, Start};
use serde::Serialize;
use tokio::time::timeout;

use crate::confirm::Confirmation;
use crate::output::{Output, note, note_errors};
use crate::report::print_report;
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

pub(super) async fn create(
    group: &Group,
    cluster: Option<&str>,
    output: &mut Output,
) -> Result<ExitCode> {
    print_report(output, "group", group.name(), "created", group.create(cluster).await)?;
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn delete(
    group: &Group,
    cluster: Option<&str>,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let name = group.name();
    let running = group.members().await?.items.len();
    ensure!(running == 0, "group {name} has {running} running members; stop them first");
    if confirmation
        .ask(&format!("delete group {name} with its offsets, retries and dead letters"))?
    {
        print_report(output, "group", name, "deleted", group.delete(cluster).await)?;
    }
    Ok(ExitCode::SUCCESS)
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
