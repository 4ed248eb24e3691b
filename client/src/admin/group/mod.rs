//! Consumer groups as an operator sees them, from outside.

pub(crate) mod dead_letters;
mod lag;
mod lifecycle;
mod list;
mod members;
mod overtaken;
mod pop_retries;
mod redrive;
mod reset;
mod reset_check;
mod servers;
mod skip;

use std::fmt;
use std::sync::Arc;

use rktmq_protocol::{Queue, StoredMessage};

pub use self::lag::QueueLag;
pub use self::list::GroupSummary;
pub(crate) use self::list::list;
pub use self::members::{GroupMember, MemberReport};
pub use self::overtaken::Overtaken;
pub use self::redrive::{DeadLetter, RedrivePlan};
pub use self::reset::{OffsetMove, ResetPlan};
pub(crate) use self::servers::{GroupRules, Servers};
pub use self::skip::SkipPlan;
pub(crate) use self::{lag::lag, members::members};
use crate::admin::listing::Listing;
use crate::error::{Error, TopicReport};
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
    /// A group that pops has a retry topic for each of its topics, and those are listed too. Brokers do
    /// not tell how many messages are with a member or are waiting out a retry's delay.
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
        redrive::plan(&self.link, &self.servers().await?, None).await
    }

    /// As [`plan_redrive`](Self::plan_redrive), for the letters that `is_wanted` picks. It may pick
    /// up to 1,000 on each broker. The others go on waiting.
    ///
    /// ```
    /// # async fn example(group: rktmq_client::Group) -> Result<(), rktmq_client::Error> {
    /// use rktmq_client::Overtaken;
    ///
    /// let plan = group.plan_redrive_of(|letter| letter.order_key() == Some("order-42")).await?;
    /// if plan.letters.iter().all(|letter| letter.overtaken == Overtaken::No) {
    ///     group.redrive(&plan).await.complete()?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn plan_redrive_of(
        &self,
        is_wanted: impl Fn(&StoredMessage) -> bool + Sync,
    ) -> Result<RedrivePlan, Error> {
        redrive::plan(&self.link, &self.servers().await?, Some(&is_wanted)).await
    }

    /// Gives the plan's dead letters back to this group alone, with their ids and their original
    /// topic. Returns how many it gave back from each queue.
    ///
    /// A message keeps its count of failures, so one more failure makes it a dead letter again.
    pub async fn redrive(&self, plan: &RedrivePlan) -> Listing<(Queue, u64)> {
        redrive::apply(&self.link, &self.name, plan).await
    }

    /// For a group that has gone from pop to pull or to an order, moves the retries that brokers hold for popping
    /// members to the topic from which pulling members get theirs. Returns how many it moved from each
    /// queue.
    ///
    /// A retry shows only when its delay is over, so call this again once the longest delay has passed.
    pub async fn redrive_pop_retries(&self) -> Result<Listing<(String, Queue, u64)>, Error> {
        pop_retries::hand_over(&self.servers().await?).await
    }

    /// Finds the unfinished message with this id, and the member that has it. Nothing changes yet.
    /// It fails if that member does not use rktmq, and through the 5.x proxy. In a group that pops, the
    /// message must be the oldest that its member has.
    pub async fn plan_skip(&self, id: &str) -> Result<SkipPlan, Error> {
        skip::plan(&self.link, &self.servers().await?, id).await
    }

    /// Has the member make the message a dead letter, and returns when that is stored. The message
    /// must be in a handler, or be waiting for its next attempt in place.
    ///
    /// `run` cancels its handler. The next message of its key is delivered even if the application
    /// still has this one from `recv`.
    pub async fn skip(&self, plan: &SkipPlan) -> Result<(), Error> {
        skip::apply(&self.link, &self.name, plan).await
    }

    /// Creates the group on every master of `cluster`, or of the only cluster if that is `None`. Most
    /// brokers do this by themselves for the first member. Where the group exists, it stays as it is.
    pub async fn create(&self, cluster: Option<&str>) -> Result<TopicReport, Error> {
        lifecycle::create(&self.link, &self.name, cluster).await
    }

    /// Deletes the group with its offsets, its waiting retries and its dead letters from `cluster`,
    /// or from the only cluster if that is `None`. It fails while a member is running, but brokers
    /// do not see the members behind the 5.x proxy.
    pub async fn delete(&self, cluster: Option<&str>) -> Result<TopicReport, Error> {
        lifecycle::delete(&self.servers().await?, cluster).await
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
