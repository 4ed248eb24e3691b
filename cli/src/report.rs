//! The result of a creation or a deletion.

use std::io;

use anyhow::Result;
use rktmq_producer::{Error, TopicReport};
use serde_json::json;

use crate::output::Output;

/// Says what each server did, also when some failed. `kind` is "topic" or "group".
pub(crate) fn print_report(
    output: &mut Output,
    kind: &str,
    name: &str,
    done: &str,
    result: Result<TopicReport, Error>,
) -> Result<()> {
    let report = result.as_ref().map_or_else(Error::report, Some);
    let printed: io::Result<()> =
        report.iter().flat_map(|report| &report.results).try_for_each(|(server, result)| {
            match (output.is_json(), result) {
                (true, Ok(())) => {
                    output.json(&json!({ kind: name, "server": server, "status": done }))
                }
                (true, Err(error)) => output.json(&json!({
                    kind: name, "server": server, "status": "failed", "error": error.to_string()
                })),
                (false, Ok(())) => output.text(format_args!("{server}: {done} {name}")),
                (false, Err(error)) => output.text(format_args!("{server}: failed: {error}")),
            }
        });
    let printed = printed.and_then(|()| output.flush());
    result?;
    Ok(printed?)
}
