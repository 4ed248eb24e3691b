//! `rktmq consume --exec`: a shell command as the handler of each message.
//!
//! The command's text is the user's alone. A message reaches it only as input and as variables, so
//! the shell never parses any of it.

use std::collections::BTreeMap;
use std::io;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use rktmq_consumer::{Consumer, Received};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::output::note;

/// Handles up to `count` messages, one at a time.
pub(crate) async fn run_for_each(consumer: &Consumer, command: &str, count: u64) -> Result<()> {
    for _ in 0..count {
        let Some(message) = consumer.recv().await else { break };
        let problem: String = match run(command, &message).await {
            Ok(status) if status.success() => {
                message.ack();
                continue;
            }
            Ok(status) => status.to_string(),
            // The system limits the size of a variable.
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => error.to_string(),
            Err(error) => {
                // A drop would count as a failure of the message, which is not at fault.
                std::mem::forget(message);
                return Err(error).context("cannot run the shell");
            }
        };
        note(format_args!("the command failed on {} ({problem})", message.id()));
        message.retry();
    }
    // This waits until the brokers have stored the last retries.
    let _ = consumer.close().await;
    Ok(())
}

async fn run(command: &str, message: &Received) -> io::Result<ExitStatus> {
    let mut shell = shell();
    shell.arg(command).stdin(Stdio::piped());
    for (name, value) in variables(message) {
        // No variable can hold a NUL.
        shell.env(format!("RKTMQ_MESSAGE_{name}"), value.replace('\0', "\u{fffd}"));
    }
    let mut child = shell.spawn()?;
    let mut input = child.stdin.take().expect("standard input is piped");
    let feed = async move {
        // A command need not read its input.
        let _ = input.write_all(&message.body).await;
        drop(input);
        std::future::pending().await
    };
    tokio::select! {
        status = child.wait() => status,
        never = feed => never,
    }
}

/// In a process group of its own, so that Ctrl-C reaches only us and it can finish its message.
#[cfg(unix)]
fn shell() -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").process_group(0);
    shell
}

/// `cmd` would not do: it parses a command after it has put in the values of the variables.
#[cfg(windows)]
fn shell() -> Command {
    const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
    let mut shell = Command::new("powershell");
    shell.args(["-NoProfile", "-NonInteractive", "-Command"]);
    shell.creation_flags(CREATE_NEW_PROCESS_GROUP);
    shell
}

fn variables(message: &Received) -> [(&'static str, String); 12] {
    let properties = message.properties();
    let own: BTreeMap<&str, &str> = properties.user().collect();
    [
        ("ID", message.id().into()),
        ("TOPIC", message.topic.to_string()),
        ("TAG", properties.tag().unwrap_or_default().into()),
        ("KEYS", properties.keys().collect::<Vec<&str>>().join(" ")),
        ("ORDER_KEY", properties.order_key().unwrap_or_default().into()),
        ("PROPERTIES", serde_json::json!(own).to_string()),
        ("FLAG", message.flag.to_string()),
        ("ATTEMPT", message.attempt().to_string()),
        ("BROKER", message.queue().broker_name.clone()),
        ("QUEUE", message.queue_id.to_string()),
        ("OFFSET", message.queue_offset.to_string()),
        ("STORED_MS", message.store_timestamp.to_string()),
    ]
}
