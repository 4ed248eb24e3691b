//! `rktmq topic`.

use std::collections::BTreeMap;
use std::{fmt, io};

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use rktmq_producer::protocol::route::perm;
use rktmq_producer::{Error, MessageType, NewTopic, Permission, TopicReport};
use serde::Serialize;
use serde_json::json;

use crate::connection::Connection;
use crate::output::{Output, OutputOption};

#[derive(Subcommand)]
pub(crate) enum Topic {
    /// Create a topic on every master, or change it where it exists
    Create(Create),
    /// List the topics
    List(Options),
    /// Show a topic's brokers and queues
    Route(Named),
    /// Delete a topic and its messages
    Delete {
        /// The cluster, if several have a topic of this name
        #[arg(long)]
        cluster: Option<String>,
        #[command(flatten)]
        named: Named,
    },
}

#[derive(Args)]
pub(crate) struct Create {
    /// The number of queues on each broker [default: 8, or what the topic has]
    #[arg(long)]
    queues: Option<u32>,
    /// The messages that a 5.x proxy lets into the topic
    #[arg(long = "type", value_enum, value_name = "TYPE")]
    message_type: Option<Type>,
    /// What clients may do with the topic [default: read-write, or what the topic has]
    #[arg(long, value_enum)]
    permission: Option<Access>,
    /// Also put an existing topic on the masters that lack it; this moves order keys
    #[arg(long)]
    extend: bool,
    /// The cluster, if the name servers know several
    #[arg(long)]
    cluster: Option<String>,
    #[command(flatten)]
    named: Named,
}

impl Create {
    fn new_topic(&self) -> NewTopic {
        let mut new = NewTopic::new(&self.named.topic);
        if let Some(queues) = self.queues {
            new = new.queues(queues);
        }
        if let Some(message_type) = self.message_type {
            new = new.message_type(message_type.into());
        }
        if let Some(access) = self.permission {
            new = new.permission(access.into());
        }
        if let Some(cluster) = &self.cluster {
            new = new.cluster(cluster);
        }
        if self.extend { new.extend() } else { new }
    }
}

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    output: OutputOption,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub(crate) struct Named {
    /// The topic
    #[arg(short, long)]
    topic: String,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Type {
    Normal,
    Fifo,
    Delay,
    Transaction,
    Mixed,
}

#[derive(Clone, Copy, ValueEnum)]
enum Access {
    ReadWrite,
    ReadOnly,
    WriteOnly,
    Closed,
}

impl Topic {
    pub(crate) async fn run(self) -> Result<()> {
        let (Self::Create(Create { named: Named { options, .. }, .. })
        | Self::List(options)
        | Self::Route(Named { options, .. })
        | Self::Delete { named: Named { options, .. }, .. }) = &self;
        let (client, mut output) = (options.connection.connect().await?, options.output.open());
        match self {
            Self::Create(create) => {
                let result = client.create_topic(create.new_topic()).await;
                print_report(&mut output, &create.named.topic, "created", result)?;
            }
            Self::Delete { cluster, named: Named { topic, .. } } => {
                let result = match cluster {
                    Some(cluster) => client.delete_topic_in(&topic, &cluster).await,
                    None => client.delete_topic(&topic).await,
                };
                print_report(&mut output, &topic, "deleted", result)?;
            }
            Self::List(_) => {
                for topic in client.topics().await? {
                    match output.is_json {
                        true => output.json(&json!({ "topic": topic }))?,
                        false => output.text(topic)?,
                    }
                }
            }
            Self::Route(Named { topic, .. }) => {
                let route = client.fetch_route(&topic).await?;
                for queues in &route.data().queues {
                    let broker = route.data().broker(&queues.broker_name);
                    let broker = broker.cloned().unwrap_or_default();
                    output.print(&Placement {
                        broker: &queues.broker_name,
                        cluster: broker.cluster,
                        read_queues: queues.read_queues,
                        write_queues: queues.write_queues,
                        readable: queues.perm & perm::READ != 0,
                        writable: queues.perm & perm::WRITE != 0,
                        addresses: broker.addresses,
                    })?;
                }
            }
        }
        Ok(output.flush()?)
    }
}

impl From<Type> for MessageType {
    fn from(message_type: Type) -> Self {
        match message_type {
            Type::Normal => Self::Normal,
            Type::Fifo => Self::Fifo,
            Type::Delay => Self::Delay,
            Type::Transaction => Self::Transaction,
            Type::Mixed => Self::Mixed,
        }
    }
}

impl From<Access> for Permission {
    fn from(access: Access) -> Self {
        match access {
            Access::ReadWrite => Self::ReadWrite,
            Access::ReadOnly => Self::ReadOnly,
            Access::WriteOnly => Self::WriteOnly,
            Access::Closed => Self::Closed,
        }
    }
}

/// Says what each server did, also when some failed.
fn print_report(
    output: &mut Output,
    topic: &str,
    done: &str,
    result: Result<TopicReport, Error>,
) -> Result<()> {
    let report = result.as_ref().map_or_else(Error::report, Some);
    let printed: io::Result<()> =
        report.iter().flat_map(|report| &report.results).try_for_each(|(server, result)| {
            match (output.is_json, result) {
                (true, Ok(())) => {
                    output.json(&json!({ "topic": topic, "server": server, "status": done }))
                }
                (true, Err(error)) => output.json(&json!({
                    "topic": topic, "server": server, "status": "failed", "error": error.to_string()
                })),
                (false, Ok(())) => output.text(format_args!("{server}: {done} {topic}")),
                (false, Err(error)) => output.text(format_args!("{server}: failed: {error}")),
            }
        });
    result?;
    Ok(printed?)
}

/// A topic on one broker.
#[derive(Serialize)]
struct Placement<'a> {
    broker: &'a str,
    cluster: String,
    read_queues: u32,
    write_queues: u32,
    readable: bool,
    writable: bool,
    addresses: BTreeMap<i64, String>,
}

impl fmt::Display for Placement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { broker, cluster, read_queues, write_queues, .. } = self;
        let access = match (self.readable, self.writable) {
            (true, true) => "read-write",
            (true, false) => "read-only",
            (false, true) => "write-only",
            (false, false) => "closed",
        };
        let master = self.addresses.get(&0).map_or("missing", String::as_str);
        write!(f, "{broker} in {cluster}: {write_queues} write and {read_queues} read queues")?;
        write!(f, ", {access}, master {master}")?;
        self.addresses.range(1..).try_for_each(|(_, slave)| write!(f, ", slave {slave}"))
    }
}
