//! Consumer groups as an operator sees them, from outside.

mod lag;
mod list;
mod members;
mod redrive;
mod reset;
mod reset_check;
mod servers;

use std::fmt;
use std::sync::Arc;

pub use self::lag::QueueLag;
pub use self::list::GroupSummary;
pub(crate) use self::list::list;
pub use self::members::{GroupMember, MemberReport};
pub use self::redrive::RedrivePlan;
pub use self::reset::{OffsetMove, ResetPlan};
pub(crate) use self::servers::{GroupRules, Servers};
pub(crate) use self::{lag::lag, members::members};
use crate::admin::listing::Listing;
use crate::error::Error;
use crate::link::Link;
use crate::start::Start;

/// A consumer group, from [`Client::group`](crate::Client::group). This handle does not join the
/// group.
///
/// ```
/// use rktmq_client::{Client, Start};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::builder().topic("orders", 2).start().await?;
/// # cluster.group("shipping").create();
/// # cluster.put(rktmq_testkit::Message::new("orders", "paid"));
/// let client = Client::connect(cluster.name_server()).await?;
/// let group = client.group("shipping");
///
/// let plan = group.plan_reset(Some("orders"), Start::Latest).await?;
/// group.reset(&plan).await.complete()?;
/// for queue in group.lag(None).await?.complete()? {
///     assert_eq!(queue.lag, 0);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Group {
    link: Arc<Link>,
    name: String,
}

impl Group {
    pub(crate) fn new(link: Arc<Link>, name: String) -> Self {
        Self { link, name }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its members, sorted by id. Each is asked which queues it reads.
    ///
    /// Brokers do not see the members behind the 5.x proxy, and the proxy sees no others.
    pub async fn members(&self) -> Result<Listing<GroupMember>, Error> {
        members(&self.servers().await?).await
    }

    /// How far the group is behind in each queue of `topic`, or of all its topics if that is
    /// `None`. An offset [beyond a queue's end](QueueLag::is_beyond_end) is among the errors.
    ///
    /// It fails for a broadcasting group, whose offsets the brokers do not have.
    pub async fn lag(&self, topic: Option<&str>) -> Result<Listing<QueueLag>, Error> {
        let servers = self.servers().await?;
        let members = members(&servers).await?;
        let mut listing = lag(&servers, topic, &members.items).await?;
        listing.absorb(members);
        let beyond = listing.items.iter().filter(|it| it.is_beyond_end());
        let errors: Vec<Error> =
            beyond.map(|it| lag::beyond_end(&self.name, &it.topic, &it.queue.broker)).collect();
        errors.into_iter().for_each(|error| listing.fail(error));
        Ok(listing)
    }

    /// Works out where a reset would put the group in `topic`. With `None`, this covers all the
    /// group's topics except its retry topic. Nothing changes yet. The 5.x proxy serves no resets.
    pub async fn plan_reset(&self, topic: Option<&str>, to: Start) -> Result<ResetPlan, Error> {
        reset::plan(&self.servers().await?, topic, to).await
    }

    /// Moves the group's offsets, and has its running members go on from there. Returns the moves
    /// that were made.
    ///
    /// A 5.x broker tells a member when its long poll ends, so this waits until each has moved: up
    /// to 20 s for an idle queue. A member that has not moved after a minute is among the errors.
    ///
    /// A 4.9 broker tells running members a time, and picks each offset itself. The offset that it
    /// picks may be a few messages before the planned one.
    pub async fn reset(&self, plan: &ResetPlan) -> Listing<OffsetMove> {
        reset::apply(&self.link, &self.name, plan).await
    }

    /// Finds the dead letters that no earlier redrive has given back. Nothing changes yet.
    ///
    /// A dead letter is a message that the group gave up after too many failures.
    pub async fn plan_redrive(&self) -> Result<RedrivePlan, Error> {
        redrive::plan(&self.servers().await?).await
    }

    /// Gives the plan's dead letters back to this group alone, with their ids and their original
    /// topic. Returns how many it gave back from each queue.
    ///
    /// A message keeps its count of failures, so one more failure makes it a dead letter again.
    pub async fn redrive(&self, plan: &RedrivePlan) -> Listing<(rktmq_protocol::Queue, u64)> {
        redrive::apply(&self.link, &self.name, plan).await
    }

    pub(crate) async fn servers(&self) -> Result<Servers<'_>, Error> {
        Servers::find(&self.link, &self.name).await
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("name", &self.name).finish_non_exhaustive()
    }
}
