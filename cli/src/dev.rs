//! `rktmq dev`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rktmq_testkit::{Address, Cluster, Version};

use crate::messages::MessageOption;
use crate::output::note;
use crate::signal::exit_when_stopped;

const RETENTION_BYTES: usize = 256 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(crate) struct Dev {
    /// The name server's port on 127.0.0.1; 0 for any that is free
    #[arg(short, long, default_value_t = 9876)]
    port: u16,
    /// The same, as the address 127.0.0.1:PORT
    #[arg(short, long, conflicts_with = "port", value_name = "ADDRESS", value_parser = own_port)]
    namesrv: Option<u16>,
    #[command(flatten)]
    output: MessageOption,
}

fn own_port(text: &str) -> Result<u16> {
    let address: Address = text.parse()?;
    ensure!(["127.0.0.1", "localhost"].contains(&address.host()), "dev listens on 127.0.0.1 only");
    Ok(address.port())
}

impl Dev {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        exit_when_stopped()?;
        let port = self.namesrv.unwrap_or(self.port);
        let cluster = Cluster::builder().brokers(1).port(port).retention(RETENTION_BYTES);
        let cluster = cluster.version(Version::V5_5_0);
        let cluster = cluster.check_interval(CHECK_INTERVAL).recall(true).start().await;
        let cluster = cluster
            .with_context(|| format!("cannot listen on 127.0.0.1:{port}; try another --port"))?;
        note(format_args!("NAMESRV_ADDR={}", cluster.name_server()));
        note("A stand-in for RocketMQ is up. It keeps messages in memory, until Ctrl-C.");
        let (mut arrivals, mut output) = (cluster.follow(), self.output.open());
        loop {
            let (broker, message) = arrivals.next().await;
            output.print(&message.topic, &broker, &message)?;
            output.flush()?;
        }
    }
}
