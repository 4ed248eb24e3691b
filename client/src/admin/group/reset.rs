//! Moving a group's offsets.
//!
//! Storing new offsets is enough for a group without members. Running members would overwrite them,
//! so the broker is then asked to tell those. A 5.x broker takes an offset for each queue. A 4.9
//! broker takes only a time, for all its queues at once, and refuses if no member is connected.

use std::collections::BTreeMap;

use rktmq_protocol::heartbeat::ConsumeType;
use rktmq_protocol::name::RETRY_PREFIX;
use rktmq_protocol::operator::InvokeReset;
use rktmq_protocol::{Queue, ResponseCode, Version};

use super::lag::queues_of;
use super::reset_check::Owners;
use super::servers::{Server, Servers, stored_offset};
use crate::admin::listing::Listing;
use crate::admin::read::Reader;
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::start::{Start, epoch_ms};

/// How a 5.x broker refuses a reset to an offset that its commit log no longer holds.
const OUT_OF_RANGE: &str = "not in consume queue range";

/// What a [reset](super::Group::reset) will do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResetPlan {
    /// One move for each queue, sorted.
    pub moves: Vec<OffsetMove>,
    to: Start,
}

/// A change of a group's offset in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffsetMove {
    /// The topic.
    pub topic: String,
    /// The queue.
    pub queue: Queue,
    /// The offset when the plan was made, unless the group had none.
    pub from: Option<i64>,
    /// The offset of the next message that the group will get.
    pub to: i64,
}

impl OffsetMove {
    fn is_change(&self) -> bool {
        self.from != Some(self.to)
    }
}

pub(super) async fn plan(
    servers: &Servers<'_>,
    topic: Option<&str>,
    to: Start,
) -> Result<ResetPlan, Error> {
    let (link, group) = (servers.link, servers.group);
    link.refuse_proxy("reset a group").await?;
    servers.check_group_exists().await?;
    servers.refuse_broadcasting()?;
    let mut queues = queues_of(servers, topic).await?.complete()?;
    queues.retain(|(name, _)| topic == Some(name) || !name.starts_with(RETRY_PREFIX));
    if queues.is_empty() {
        let text = format!("group {group} has not read any topic yet; name one");
        return Err(Error::new(ErrorKind::Invalid, text));
    }
    for of_topic in queues.chunk_by(|a, b| a.0 == b.0) {
        let topic = &of_topic[0].0;
        // Brokers would take the offsets for those of their own, physical queues.
        if link.fetch_route(topic).await?.data().is_static() {
            let text = format!("topic {topic} is static; move its offsets by a consumer's seek");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    }
    let moves = queues.into_iter().map(|(topic, queue)| async move {
        let from = stored_offset(link, group, &topic, &queue).await?;
        let remote = Reader(link).queue(&topic, &queue).await?;
        let to = remote.offset_of(remote.bounds().await?, to).await?;
        Ok(OffsetMove { topic, queue, from, to })
    });
    let plan = ResetPlan { moves: Listing::gather(moves.collect()).await.complete()?, to };
    let check = async |moves| Part::open(link, group, moves, to).await.map(drop);
    Listing::gather(plan.parts().map(check).collect()).await.complete()?;
    Ok(plan)
}

pub(super) async fn apply(link: &Link, group: &str, plan: &ResetPlan) -> Listing<OffsetMove> {
    let mut made = Listing::default();
    let open = async |moves| {
        Part::open(link, group, moves, plan.to).await.map_err(|error| unfinished(moves, error))
    };
    let parts = made.absorb(Listing::gather(plan.parts().map(open).collect()).await);
    // A 4.9 broker tells every member at once, so there is nothing to check.
    let checked: Vec<&Part<'_>> = parts.iter().filter(|part| part.is_5x).collect();
    let members =
        checked.iter().flat_map(|part| part.members.iter().map(|id| (&**id, &part.master)));
    let owners = Owners::ask(link, group, members.collect()).await;

    let run = async |part: &Part<'_>| part.apply().await.map_err(|it| unfinished(part.planned, it));
    for of_part in made.absorb(Listing::gather(parts.iter().map(run).collect()).await) {
        let moves = made.absorb(of_part);
        made.items.extend(moves);
    }
    confirm(&checked, &owners, &mut made).await;
    made
}

/// Repeats the moves that their owners have missed, and turns those that they miss again into errors.
async fn confirm(parts: &[&Part<'_>], owners: &Owners<'_>, made: &mut Listing<OffsetMove>) {
    let told: Vec<OffsetMove> = parts.iter().flat_map(|part| part.share_of(&made.items)).collect();
    let missed: Vec<OffsetMove> = owners.wait(&told).await.into_iter().map(|(_, it)| it).collect();
    // Any long poll of a former owner has ended by now, so none can take the second reset.
    for part in parts {
        if let Err(error) = part.tell_members(&part.share_of(&missed)).await {
            made.fail(unfinished(part.planned, error));
        }
    }
    for (id, planned) in owners.wait(&missed).await {
        made.items.retain(|it| *it != planned);
        let OffsetMove { topic, queue, .. } = planned;
        let text = format!(
            "member {id} has not moved in {topic} {queue}; it may be paused or stuck, and the \
             broker keeps the reset for its next pull"
        );
        made.fail(Error::new(ErrorKind::Timeout, text));
    }
}

fn unfinished(moves: &[OffsetMove], error: Error) -> Error {
    let OffsetMove { topic, queue, .. } = &moves[0];
    error.context(format_args!("cannot finish the reset of {topic} on {}", queue.broker))
}

impl ResetPlan {
    /// The moves in each topic on each broker.
    fn parts(&self) -> impl Iterator<Item = &[OffsetMove]> {
        self.moves.chunk_by(|a, b| a.topic == b.topic && a.queue.broker == b.queue.broker)
    }
}

/// The reset of one topic on one broker.
struct Part<'a> {
    link: &'a Link,
    group: &'a str,
    topic: &'a str,
    master: Server,
    is_5x: bool,
    /// The client ids of the members that are connected to the master.
    members: Vec<String>,
    pops: bool,
    planned: &'a [OffsetMove],
    to: Start,
}

impl<'a> Part<'a> {
    /// Fails if running members would not follow. Members come and go, so both the plan and the
    /// reset itself ask.
    async fn open(
        link: &'a Link,
        group: &'a str,
        planned: &'a [OffsetMove],
        to: Start,
    ) -> Result<Self, Error> {
        let OffsetMove { topic, queue, .. } = &planned[0];
        let master = Server::of(link, topic, queue).await?;
        let is_5x = master.version(link, group).await? >= Version::V5_0_0;
        let connections = master.connections(link, group).await?;
        let members = connections.members.into_iter().map(|member| member.client_id).collect();
        let pops = connections.consume_type == ConsumeType::Pop;
        let part = Self { link, group, topic, master, is_5x, members, pops, planned, to };
        if !part.members.is_empty()
            && let Some(cause) = part.obstacle(connections.consume_type).await?
        {
            let text = format!("group {group} has running members, and {cause}; stop them first");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(part)
    }

    /// Why the broker could not move running members.
    async fn obstacle(&self, consume_type: ConsumeType) -> Result<Option<String>, Error> {
        let Self { link, topic, .. } = *self;
        if self.is_5x {
            for OffsetMove { queue, to, .. } in self.planned {
                let remote = Reader(link).queue(topic, queue).await?;
                let listed = remote.listed().await?.offsets.start;
                if *to < listed && *to >= remote.bounds().await?.start {
                    return Ok(Some(format!(
                        "the broker cannot move them to before offset {listed} of the compaction \
                         topic {topic} in {queue}"
                    )));
                }
            }
            return Ok(None);
        }
        if consume_type == ConsumeType::Pull {
            return Ok(Some("pull consumers ignore a 4.x broker's reset".into()));
        }
        let route = link.fetch_route(topic).await?;
        let data = route.data().queues.iter().find(|data| data.broker_name == self.master.name);
        let written = data.map_or(0, |data| data.write_queues);
        let untold = self.planned.iter().find(|it| it.queue.id >= written && it.is_change());
        Ok(untold.map(|OffsetMove { queue, .. }| {
            format!(
                "a 4.x broker does not move them in {topic} {queue}, which is no longer written"
            )
        }))
    }

    async fn apply(&self) -> Result<Listing<OffsetMove>, Error> {
        let Self { link, group, topic, .. } = *self;
        // A pop follows a stored offset at once, and would go back a second time for the reset.
        if !self.pops {
            for OffsetMove { queue, to, .. } in self.planned {
                link.queue(self.master.replica()?, group, topic, queue.id).commit(*to).await?;
            }
        }
        self.tell_members(self.planned).await
    }

    /// Those of the moves that are in this topic on this broker.
    fn share_of(&self, moves: &[OffsetMove]) -> Vec<OffsetMove> {
        let is_here =
            |it: &&OffsetMove| it.topic == self.topic && *it.queue.broker == self.master.name;
        moves.iter().filter(is_here).cloned().collect()
    }

    /// Returns the moves as the broker has made them.
    async fn tell_members(&self, moves: &[OffsetMove]) -> Result<Listing<OffsetMove>, Error> {
        let mut told: BTreeMap<u32, i64> = BTreeMap::new();
        for OffsetMove { queue, to, .. } in moves {
            match self.master.call(self.link, &self.request(queue, *to)).await {
                Ok(answer) => told.extend(answer.offsets.iter().map(|(it, to)| (it.queue_id, *to))),
                // There is nobody to tell, and the stored offset is enough.
                Err(error) if error.code() == Some(ResponseCode::CONSUMER_NOT_ONLINE) => {
                    return Ok(Listing { items: moves.to_vec(), errors: Vec::new() });
                }
                // The same, where a 5.x broker no longer lists the offset.
                Err(error)
                    if self.members.is_empty() && error.to_string().contains(OUT_OF_RANGE) =>
                {
                    told.insert(queue.id, *to);
                }
                Err(error) => return Err(error),
            }
            // A broker that goes by the time resets all its queues at once.
            if !self.is_5x || moves.iter().all(|it| told.contains_key(&it.queue.id)) {
                break;
            }
        }
        let mut made = Listing::default();
        for planned in moves {
            match told.get(&planned.queue.id) {
                Some(&to) => made.items.push(OffsetMove { to, ..planned.clone() }),
                None if !planned.is_change() => made.items.push(planned.clone()),
                None => {
                    let text = format!(
                        "the broker has told no member of {} {}; stop them, and reset again",
                        self.topic, planned.queue
                    );
                    made.fail(Error::new(ErrorKind::Unsupported, text));
                }
            }
        }
        Ok(made)
    }

    fn request(&self, queue: &Queue, offset: i64) -> InvokeReset {
        InvokeReset {
            topic: self.topic.into(),
            consumer_group: self.group.into(),
            timestamp: match self.to {
                Start::Earliest => 0,
                Start::Latest => -1,
                // 4.9 picks any message of the nearest time, so the time itself could skip some.
                Start::At(time) => (epoch_ms(time) - 1).max(0),
            },
            force: true,
            queue_id: Some(queue.id as i32),
            offset: Some(offset),
        }
    }
}
