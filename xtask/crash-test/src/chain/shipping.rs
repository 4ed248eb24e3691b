//! One process of the shipping service. It reads the topic twice: as one group with the inbox, and
//! as another without, whose table must fail the audit.

use anyhow::Result;
use clap::Args;
use rktmq_consumer::{Client, Consumer, Filter, Order};
use rktmq_transaction::Inbox;
use rktmq_transaction::sqlx::Pool;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::database::{Database, Sql};
use crate::step::{LogEvents, Step, arm, reach};

#[derive(Args)]
pub(crate) struct Settings {
    pub(crate) database: Database,
    url: String,
    name_server: String,
    topic: String,
    /// A restarted process keeps its id, and so the locks on its queues.
    client_id: String,
}

pub(crate) async fn run<DB: Sql>(settings: Settings) -> Result<()> {
    let Settings { url, name_server, topic, client_id, .. } = settings;
    tracing::subscriber::set_global_default(LogEvents)?;
    let pool = Pool::<DB>::connect(&url).await?;
    let client = Client::builder(name_server).client_id(client_id).connect().await?;
    for (table, has_inbox) in [("shipments", true), ("naive_shipments", false)] {
        let group = format!("{topic}-{table}");
        let consumer = Consumer::builder(&client, &group).subscribe(&topic, Filter::all());
        let consumer = consumer.order(Order::Key).build().await?;
        let (pool, inbox) = (pool.clone(), has_inbox.then(|| Inbox::new(&pool, group)));
        tokio::spawn(async move {
            let handler = async move |message: rktmq_consumer::Envelope| {
                let line = str::from_utf8(&message.body)?;
                let mut sql = pool.begin().await?;
                if let Some(inbox) = &inbox {
                    if !inbox.claim(&mut sql, &message).await? {
                        println!("duplicate");
                        return Ok(sql.commit().await?);
                    }
                    reach(Step::MessageClaimed, line);
                }
                DB::ask(&mut sql, format!("INSERT INTO {table} (line) VALUES ('{line}')")).await?;
                reach(Step::ShipmentWritten, line);
                sql.commit().await?;
                reach(Step::ShipmentCommitted, line);
                Ok(())
            };
            consumer.run(3, handler).await;
        });
    }
    println!("ready {}", std::process::id());

    let mut commands = BufReader::new(tokio::io::stdin()).lines();
    while let Some(command) = commands.next_line().await? {
        arm(&command.split(' ').collect::<Vec<&str>>())?;
    }
    Ok(())
}
