//! Creating and deleting a group.

use rktmq_protocol::InvalidInput;
use rktmq_protocol::consumer::{CreateGroup, DeleteGroup, GetAllGroups};
use rktmq_protocol::name::{self, RETRY_PREFIX};
use rktmq_protocol::pop::Store;
use rktmq_protocol::route::BrokerData;

use super::dead_letters::topic_of;
use super::servers::{Server, Servers};
use crate::admin::topics::Admin;
use crate::error::{Error, ErrorKind, TopicReport};
use crate::link::Link;
use crate::link::tasks::concurrently;

pub(super) async fn create(
    link: &Link,
    group: &str,
    cluster: Option<&str>,
) -> Result<TopicReport, Error> {
    name::check_consumer_group(&link.namespace().group(group)?)?;
    let brokers = brokers_for(link, group, cluster).await?;
    let create = async |broker: &BrokerData| {
        let server = Server::new(link, broker);
        let known = server.call(link, &GetAllGroups {}).await?.groups;
        // A second creation would put an operator's settings back to their defaults.
        if known.contains_key(&*link.namespace().wrap(group)) {
            return Ok(());
        }
        server.call(link, &CreateGroup { consumer_group: group.into() }).await
    };
    let results = concurrently(brokers.iter().map(create).collect()).await;
    TopicReport::of(&brokers, results).into_result(&format!("create group {group}"), "")
}

pub(super) async fn delete(
    servers: &Servers<'_>,
    cluster: Option<&str>,
) -> Result<TopicReport, Error> {
    let (link, group) = (servers.link, servers.group);
    let action = format!("delete group {group}");
    let brokers = brokers_for(link, group, cluster).await?;
    servers.check_group_exists().await?;
    // A running member would create the group again at once, and go on without its offsets.
    servers.connections.clone().complete().map_err(|error| error.context(&action))?;
    if let Some(member) = servers.online().flat_map(|list| &list.members).next() {
        let text = format!("cannot {action} while its member {:?} runs", member.client_id);
        return Err(Error::new(ErrorKind::Busy, text));
    }
    // The topics go first, so that a second try still finds the group.
    let mut topics = vec![format!("{RETRY_PREFIX}{group}"), topic_of(group)];
    for topic in servers.topics().await?.complete()? {
        if Store::retried_topic(group, &topic).is_some() && !is_of_another_group(link, &topic).await
        {
            topics.push(topic);
        }
    }
    for topic in topics {
        match Admin(link).delete(&topic, cluster).await {
            Err(error) if error.kind() != ErrorKind::TopicNotFound => return Err(error),
            _ => {}
        }
    }
    let request =
        DeleteGroup { consumer_group: group.into(), remove_offsets: true, clean_offsets: true };
    let delete = async |broker: &BrokerData| Server::new(link, broker).call(link, &request).await;
    let results = concurrently(brokers.iter().map(delete).collect()).await;
    TopicReport::of(&brokers, results).into_result(&action, "")
}

/// The retries that group `a` has of topic `b` share a topic with those of a group `a_b`.
async fn is_of_another_group(link: &Link, retry_topic: &str) -> bool {
    let found = async {
        Servers::find(link, &retry_topic[RETRY_PREFIX.len()..]).await?.check_group_exists().await
    };
    !found.await.is_err_and(|it| matches!(it.kind(), ErrorKind::GroupNotFound | ErrorKind::Invalid))
}

async fn brokers_for(
    link: &Link,
    group: &str,
    cluster: Option<&str>,
) -> Result<Vec<BrokerData>, Error> {
    if name::is_system_group(group) {
        return Err(
            InvalidInput::new("group", format_args!("{group:?} belongs to RocketMQ")).into()
        );
    }
    link.refuse_proxy("create or delete groups").await?;
    Admin(link).brokers_in(cluster).await
}
