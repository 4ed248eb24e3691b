//! What a topic is, and how much it holds.

use std::ops::Range;

use rktmq_protocol::Queue;
use rktmq_protocol::Version;
use rktmq_protocol::header::GetMaxOffset;
use rktmq_protocol::topic_config::{GetTopicConfig, TopicConfig};

use super::{Admin, Permission};
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::Error;
use crate::link::routes::Route;

/// A topic's settings and size, from [`Client::describe_topic`](crate::Client::describe_topic).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopicInfo {
    /// The 5.x message type, such as `FIFO`. It is `None` on 4.9, behind the proxy, and if the
    /// account lacks the right to see it.
    pub message_type: Option<String>,
    /// Whether `message_type` is `None` only because it could not be learned. On 4.9 there is none.
    pub is_type_unknown: bool,
    /// Its queues, with an error for each broker that did not answer.
    pub queues: Listing<QueueInfo>,
}

/// One queue of a [`TopicInfo`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The queue.
    pub queue: Queue,
    /// What clients may do with it now.
    pub permission: Permission,
    /// The offsets that it holds: from its oldest message to after its newest.
    pub offsets: Range<i64>,
}

impl TopicInfo {
    /// How many messages the queues that answered hold.
    pub fn messages(&self) -> i64 {
        self.queues.items.iter().map(|queue| queue.offsets.end - queue.offsets.start).sum()
    }
}

impl Admin<'_> {
    pub(crate) async fn describe_topic(&self, topic: &str) -> Result<TopicInfo, Error> {
        let route = self.0.fetch_route(topic).await?;
        let describe = async |queue: Queue| {
            let offsets = Reader(self.0).bounds(topic, &queue).await;
            let offsets =
                offsets.map_err(|it| it.context(format_args!("cannot ask {}", queue.broker)))?;
            Ok(QueueInfo { permission: permission(&route, &queue), queue, offsets })
        };
        let queues = Listing::gather(route.all_queues()?.into_iter().map(describe).collect()).await;
        let answered = queues.items.first().map(|info| &info.queue);
        let learned = match answered {
            Some(queue) => self.message_type(topic, queue).await.ok(),
            None => None,
        };
        Ok(TopicInfo {
            is_type_unknown: learned.is_none(),
            message_type: learned.flatten(),
            queues,
        })
    }

    async fn message_type(&self, topic: &str, queue: &Queue) -> Result<Option<String>, Error> {
        let broker = Reader(self.0).replica(topic, queue).await?.address;
        let broker_name = Some(queue.broker.to_string());
        let any = GetMaxOffset { topic: topic.into(), queue_id: queue.id, broker_name };
        if self.version_of(&broker, &any).await? < Version::V5_0_0 {
            return Ok(None);
        }
        let mut config = self.call(&broker, &GetTopicConfig { topic: topic.into() }).await?;
        // Brokers treat a topic without the attribute as one of this type.
        Ok(Some(config.attributes.remove(TopicConfig::MESSAGE_TYPE).unwrap_or("NORMAL".into())))
    }
}

fn permission(route: &Route, queue: &Queue) -> Permission {
    let mut listed = route.data().queues.iter();
    let Some(data) = listed.find(|data| *data.broker_name == *queue.broker) else {
        return Permission::Closed;
    };
    // A static topic's ids are not those that the broker counts.
    let id = if route.data().is_static() { 0 } else { queue.id };
    let permission = Permission::from_bits(data.perm);
    match (permission, id < data.read_queues, id < data.write_queues) {
        (Permission::ReadWrite, true, false) => Permission::ReadOnly,
        (Permission::ReadWrite, false, true) => Permission::WriteOnly,
        _ => permission,
    }
}
