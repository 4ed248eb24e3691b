//! The database against what a consumer can read.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use rktmq_transaction::sqlx::Pool;
use xtask::java::Java;

use super::schedule::Case;
use crate::database::{Sql, ask};
use crate::process::Events;

pub(crate) async fn run<DB: Sql>(
    case: &Case<'_>,
    pool: &Pool<DB>,
    java: Java,
    topic: String,
    events: &Events,
) -> Result<()> {
    let names = ask(pool, "SELECT name FROM orders ORDER BY name").await?;
    let ids = ask(pool, "SELECT message_id FROM orders ORDER BY name").await?;
    let orders: HashMap<String, String> = names.into_iter().zip(ids).collect();
    let messages = tokio::task::spawn_blocking(move || java.read(&topic, 1)).await??;

    let (mut delivered, mut orphans, mut misnamed) = (HashSet::new(), 0, 0);
    for message in &messages {
        let name = String::from_utf8_lossy(&message.body).into_owned();
        match orders.get(&name) {
            Some(id) => misnamed += usize::from(*id != message.id),
            None => orphans += 1,
        }
        delivered.insert(name);
    }
    let lost = orders.keys().filter(|name| !delivered.contains(*name)).count();
    // What the service was told must be what the database did.
    let misled =
        [("commit", true), ("rollback", false), ("refusal", false)].map(|(event, kept)| {
            events.all(event).iter().filter(|name| orders.contains_key(*name) != kept).count()
        });
    let misled: usize = misled.iter().sum();

    let count = |event| events.count(event);
    println!(
        "{case}\n  \
         {} transactions: {} committed, {} rolled back by the service, {} refused by a fence\n  \
         {} kills, {} freezes, {} outages; {} fences, {} recoveries\n  \
         {lost} orders without a message, {orphans} messages without an order, {misled} wrong results\n  \
         {} duplicates, {misnamed} messages under another id",
        count("transaction"),
        orders.len(),
        count("rollback"),
        count("refusal"),
        count("kill"),
        count("freezing"),
        count("outage"),
        count("fence"),
        count("recovery"),
        messages.len() - delivered.len(),
    );
    if case.naive {
        ensure!(lost > 0, "the audit did not catch the naive checker");
        println!("  the audit fails, as it must");
    } else {
        ensure!(lost + orphans + misnamed + misled == 0, "the audit failed");
    }
    Ok(())
}
