//! The active relay's work besides sending: timers, verification and pruning.

use std::convert::Infallible;
use std::time::Duration;

use rktmq_producer::Client;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::rows::{QUERY_ROWS, Rows, SentRow};
use crate::sql::{Dialect, Expected, Proof, Verifier};

/// A timer is at most this late, as on a broker.
const TIMER_INTERVAL: Duration = Duration::from_secs(1);
const MIN_VERIFY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_VERIFY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn start_timers<DB: Dialect>(rows: &Rows<DB>, wake: &Notify) -> Infallible {
    loop {
        match rows.start_timers().await {
            Ok((started, has_more)) => {
                if started > 0 {
                    wake.notify_one();
                }
                if has_more {
                    continue;
                }
            }
            Err(error) => tracing::warn!(%error, "cannot start the outbox's due timers"),
        }
        sleep(TIMER_INTERVAL).await;
    }
}

pub(super) async fn verify_and_prune<DB: Dialect>(rows: &Rows<DB>, client: &Client) -> Infallible {
    loop {
        if let Err(error) = verify(rows, client).await {
            tracing::warn!(%error, "cannot verify the outbox's deliveries");
        }
        if let Err(error) = rows.prune().await {
            tracing::warn!(%error, "cannot prune the outbox");
        }
        sleep(rows.verify_after.clamp(MIN_VERIFY_INTERVAL, MAX_VERIFY_INTERVAL)).await;
    }
}

/// Deletes the rows whose messages are found on their brokers, and has the lost ones sent again.
async fn verify<DB: Dialect>(rows: &Rows<DB>, client: &Client) -> sqlx::Result<()> {
    let mut verifier = Verifier::new(client);
    let mut unreadable_topic: Option<String> = None;
    let mut previous: Option<SentRow> = None;
    loop {
        let mut page = rows.unverified(previous.as_ref()).await?;
        let messages: Vec<Expected> = page.iter().map(|row| row.message.clone()).collect();
        let (mut delivered, mut lost) = (Vec::new(), Vec::new());
        for (row, proof) in page.iter().zip(verifier.verify(&messages).await) {
            match proof {
                Proof::Found => delivered.push(row.seq),
                // The broker's acknowledgement is then the best proof there is.
                Proof::Unreadable => {
                    delivered.push(row.seq);
                    unreadable_topic.get_or_insert_with(|| row.message.topic.clone());
                }
                Proof::Lost => lost.push(row.seq),
                Proof::Unknown(_) => {}
            }
        }
        rows.mark_lost(&lost).await?;
        rows.delete_delivered(&delivered).await?;
        if page.len() < QUERY_ROWS {
            break;
        }
        previous = page.pop();
    }
    if let Some(topic) = unreadable_topic {
        tracing::warn!(topic, "cannot verify deliveries; let the account read the topic");
    }
    Ok(())
}
