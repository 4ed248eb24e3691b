//! `rktmq outbox relay`.

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use rktmq_transaction::{Dialect, Outbox, Producer};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::database::Database;
use crate::connection::Connection;
use crate::output::note;
use crate::signal::Interrupts;

#[derive(Args)]
pub(crate) struct RelayCommand {
    /// The producer group
    #[arg(short, long, default_value = "rktmq-outbox")]
    group: String,
    /// How long after an acknowledgement to look for the message on its broker, before its row is
    /// deleted
    #[arg(long, default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = humantime::parse_duration)]
    verify_after: Duration,
    #[command(flatten)]
    pub(super) database: Database,
    #[command(flatten)]
    connection: Connection,
}

impl RelayCommand {
    pub(super) async fn run<DB: Dialect>(&self, outbox: Outbox<DB>) -> Result<()> {
        // Only our own crates' lines, since the database driver's may quote the URL.
        let ours = Targets::new().with_target("rktmq", Level::INFO);
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| Log);
        tracing_subscriber::registry().with(lines).with(ours).init();

        let client = self.connection.connect().await?;
        let producer = Producer::builder(&client, &self.group).build().await?;
        let mut interrupts = Interrupts::new()?;
        let relay = outbox.verify_after(self.verify_after).relay(&producer).await?;
        if !relay.is_active() {
            tracing::info!("another relay is the active one, and this one stands by");
        }
        interrupts.next().await;
        tokio::select! {
            () = relay.close() => Ok(()),
            _ = interrupts.next() => bail!("stopped early, so the next relay may repeat messages"),
        }
    }
}

/// The subscriber writes each line with one call.
struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(line).trim_end());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
