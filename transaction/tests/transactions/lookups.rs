//! Which topics a transactional producer keeps asking the name servers about.

use std::time::Duration;

use anyhow::Result;
use rktmq_testkit::RequestCode;
use rktmq_transaction::{Message, TransactionState};
use tokio::time::sleep;

use crate::support::{TOPIC, answering, cluster};

#[tokio::test(start_paused = true)]
async fn a_topic_that_refused_its_half_message_is_not_looked_up_for_ever() -> Result<()> {
    let cluster = cluster(|builder| builder).await?;
    let producer = answering(&cluster, TransactionState::Commit).await?;
    for number in 0..20 {
        assert!(producer.begin(Message::new(format!("typo-{number}"), "x")).await.is_err());
    }
    sleep(Duration::from_secs(3600)).await;

    let lookups = || cluster.name_servers()[0].requests_of(RequestCode::GET_ROUTEINFO_BY_TOPIC);
    let before = lookups().len();
    sleep(Duration::from_secs(60)).await;
    let later = lookups().split_off(before);
    let mut topics: Vec<_> = later.iter().filter_map(|frame| frame.fields.get("topic")).collect();
    topics.sort_unstable();
    topics.dedup();
    // The topic that was named at the start stays, so that its brokers can ask for checks.
    assert_eq!(topics, [TOPIC]);
    Ok(())
}
