//! `rktmq topic`.

mod show;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use rktmq_producer::{Client, ErrorKind, MessageType, NewTopic, Permission, TopicInfo};

use crate::confirm::Confirmation;
use crate::connection::Connection;
use crate::output::{Output, OutputOption, note};
use crate::report::print_report;

#[derive(Subcommand)]
pub(crate) enum Topic {
    /// Create a topic on every master, or change it where it exists
    Create(Create),
    /// List the topics
    List {
        /// Also list RocketMQ's own topics, and those of retries and dead letters
        #[arg(short, long)]
        all: bool,
        /// Show each topic's type, permission and message count
        #[arg(short, long)]
        long: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Show a topic's type, and each queue's permission and message count
    Show(Named),
    /// Show a topic's brokers and their addresses
    Route(Named),
    /// Delete a topic and its messages
    Delete {
        /// The cluster, if several have a topic of this name
        #[arg(long)]
        cluster: Option<String>,
        #[command(flatten)]
        confirmation: Confirmation,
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
    /// Give the topic this many priorities, with a queue for each; needs 5.4
    #[arg(long, value_name = "N", conflicts_with_all = ["queues", "message_type"])]
    priorities: Option<u32>,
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
    confirmation: Confirmation,
    #[command(flatten)]
    named: Named,
}

impl Create {
    async fn run(&self, client: &Client, output: &mut Output) -> Result<ExitCode> {
        let (topic, mut changes) = (&self.named.topic, self.changes());
        let brokers = match client.fetch_route(topic).await {
            Err(error) if error.kind() == ErrorKind::TopicNotFound => Vec::new(),
            route => route?.data().brokers.clone(),
        };
        let exists = !brokers.is_empty();
        if let Some(cluster) = &self.cluster
            && brokers.iter().all(|broker| broker.cluster != *cluster)
        {
            changes.push(format!("queues in cluster {cluster} too, which may move order keys"));
        }
        let plan = match (exists, changes.is_empty()) {
            (false, _) => format!("create topic {topic}"),
            (true, true) => format!("leave topic {topic} as it is"),
            (true, false) => format!("change the existing topic {topic}: {}", changes.join(", ")),
        };
        let is_harmless = !exists || changes.is_empty();
        if (is_harmless && !self.confirmation.dry_run) || self.confirmation.ask(&plan)? {
            print_report(
                output,
                "topic",
                topic,
                "created",
                client.create_topic(self.new_topic()).await,
            )?;
            let has_no_type = |it: TopicInfo| it.message_type.is_none() && !it.is_type_unknown;
            if self.message_type.is_some()
                && client.describe_topic(topic).await.is_ok_and(has_no_type)
            {
                note("--type has no effect, since 4.x brokers have no message types");
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The options that change a topic which exists, in words.
    fn changes(&self) -> Vec<String> {
        let changes = [
            self.queues
                .map(|count| format!("{count} queues on each broker, which may move order keys")),
            self.message_type.map(|it| format!("the type {:?}", MessageType::from(it))),
            self.priorities
                .map(|count| format!("{count} priorities, each with one queue on each broker")),
            self.permission.map(|it| format!("the permission {}", Permission::from(it).name())),
            self.extend.then(|| "queues on every master, which may move order keys".into()),
        ];
        changes.into_iter().flatten().collect()
    }

    fn new_topic(&self) -> NewTopic {
        let mut new = NewTopic::new(&self.named.topic);
        if let Some(queues) = self.queues {
            new = new.queues(queues);
        }
        if let Some(message_type) = self.message_type {
            new = new.message_type(message_type.into());
        }
        if let Some(count) = self.priorities {
            new = new.priorities(count);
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
    /// Brokers refuse it unless they have `enableMixedMessageType`.
    #[value(hide = true)]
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
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let (Self::Create(Create { named: Named { options, .. }, .. })
        | Self::List { options, .. }
        | Self::Show(Named { options, .. })
        | Self::Route(Named { options, .. })
        | Self::Delete { named: Named { options, .. }, .. }) = &self;
        let (client, output) = (&options.connection.connect().await?, &mut options.output.open());
        match &self {
            Self::Create(create) => create.run(client, output).await,
            Self::List { all, long, .. } => {
                let topics =
                    if *all { client.topics().await? } else { client.user_topics().await? };
                if *long {
                    show::list(client, &topics, output).await
                } else {
                    show::names(&topics, output)
                }
            }
            Self::Show(named) => show::queues(client, &named.topic, output).await,
            Self::Route(named) => show::route(client, &named.topic, output).await,
            Self::Delete { cluster, confirmation, named } => {
                delete(client, &named.topic, cluster.as_deref(), *confirmation, output).await
            }
        }
    }
}

async fn delete(
    client: &Client,
    topic: &str,
    cluster: Option<&str>,
    confirmation: Confirmation,
    output: &mut Output,
) -> Result<ExitCode> {
    let mut brokers = client.fetch_route(topic).await?.data().brokers.clone();
    brokers.retain(|broker| cluster.is_none_or(|cluster| broker.cluster == cluster));
    let names: Vec<&str> = brokers.iter().map(|broker| broker.broker_name.as_str()).collect();
    let mut info = client.describe_topic(topic).await?;
    info.queues.items.retain(|it| names.contains(&&*it.queue.broker));
    // An account may have the right to delete a topic, and none to look into it.
    let count =
        if info.queues.errors.is_empty() { format!("{} ", info.messages()) } else { String::new() };
    let plan = format!("delete topic {topic} and its {count}messages from {}", names.join(", "));
    // Without a broker, the call below fails, and names the clusters that have the topic.
    if names.is_empty() || confirmation.ask(&plan)? {
        let result = match cluster {
            Some(cluster) => client.delete_topic_in(topic, cluster).await,
            None => client.delete_topic(topic).await,
        };
        print_report(output, "topic", topic, "deleted", result)?;
    }
    Ok(ExitCode::SUCCESS)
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
