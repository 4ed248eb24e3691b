//! `rktmq find`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};

use crate::connection::Connection;
use crate::messages::MessageOption;
use crate::output::note_errors;

#[derive(Args)]
#[command(group = ArgGroup::new("wanted").required(true))]
pub(crate) struct Find {
    /// The topic
    #[arg(short, long)]
    topic: String,
    /// One of the message's keys
    #[arg(short, long, group = "wanted")]
    key: Option<String>,
    /// Its message id, or its offset id
    #[arg(long, group = "wanted")]
    id: Option<String>,
    #[command(flatten)]
    output: MessageOption,
    #[command(flatten)]
    connection: Connection,
}

impl Find {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let (client, topic) = (self.connection.connect().await?, &self.topic);
        let (what, found) = match (&self.key, self.id.as_deref().unwrap_or_default()) {
            (Some(key), _) => ("key", client.find_by_key(topic, key).await?),
            (None, id) => ("id", client.find_by_id(topic, id).await?),
        };
        let mut output = self.output.open();
        for message in &found.items {
            output.print(&message.topic, &message.queue.broker, message)?;
        }
        output.flush()?;
        let has_result = !found.items.is_empty() || !found.errors.is_empty();
        ensure!(has_result, "no message of topic {topic} has this {what}");
        Ok(note_errors(&found.errors))
    }
}
