//! The producer whose messages follow a SQL transaction.

use std::fmt;
use std::sync::Arc;

use rktmq_producer::TransactionState;
use rktmq_producer::protocol::Prepared;
use rktmq_producer::{Client, Error, InvalidInput, Message, MessageId, Queue, Receipt, SendError};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

use super::commit::{Committer, check_provable};
use super::rows::{Rows, State, is_taken};
use super::upkeep::Maintenance;
use super::{CommitError, LogError, TransactionLog, Upkeep};
use crate::builder::is_outage;
use crate::sql::{Dialect, Verifier};
use crate::{Settlement, Transaction, TransactionProducerBuilder};

/// Through the proxy, the checks for 30 s of transactions arrive at once. The log keeps no bodies
/// with them, so it can hold many.
const CHECK_BACKLOG: usize = 250_000;

/// Sends messages that consumers see if and only if a SQL transaction commits, at least once.
/// It answers the brokers' checks itself. Clones share everything.
///
/// Every producer in the group must be one of these, on the same [`TransactionLog`]: a half
/// message that the log does not know is rolled back.
///
#[cfg_attr(feature = "sqlite", doc = "```")]
#[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
/// use rktmq_transaction::sqlx::{self, SqlitePool};
/// use rktmq_transaction::{Client, LoggedProducer, Message, TransactionLog};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let folder = tempfile::tempdir()?;
/// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
/// # sqlx::query("CREATE TABLE orders (id INTEGER)").execute(&pool).await?;
/// let log = TransactionLog::new(&pool);
/// log.create_table().await?;
/// let producer = LoggedProducer::builder(&client, "order-tx", log).topics(["orders"]).build().await?;
///
/// let transaction = producer.begin(Message::new("orders", "order 42 is paid")).await?;
/// let mut sql = pool.begin().await?;
/// sqlx::query("INSERT INTO orders VALUES (42)").execute(&mut *sql).await?;
/// transaction.commit(sql).await?;
/// assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
pub struct LoggedProducer<DB: Dialect> {
    maintenance: Arc<Maintenance<DB>>,
    task: Arc<AbortOnDropHandle<()>>,
    commits: TaskTracker,
}

/// What a group still had to do when [`LoggedProducer::close`] ended. The group's other processes
/// finish that work, or else the next one to start does. A count is `None` if the database did not
/// answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// How many committed messages wait for a broker's check or to be sent again. Consumers may not
    /// have them yet.
    pub undelivered: Option<u64>,
    /// How many messages a broker was told to deliver, but the producer has not yet found there.
    pub unverified: Option<u64>,
}

impl<DB: Dialect> TransactionProducerBuilder<TransactionLog<DB>> {
    /// Checks the table, joins the group on the brokers of all its [topics](Self::topics), and
    /// starts recovery and pruning.
    pub async fn build(self) -> Result<LoggedProducer<DB>, LogError> {
        self.checker.check_settings()?;
        self.check_limits()?;
        let rows = Rows::new(self.checker.clone(), &self.client, &self.group, self.limits.timeout);
        rows.check_columns().await.map_err(|cause| rows.error(cause))?;
        let committer = Arc::new(Committer::new(rows, &self.client));
        let topics = self.topics.clone();
        let producer = self.start(committer.clone().checker()).await?;
        for topic in &topics {
            match check_provable(&producer.inner.sender, topic).await {
                Ok(()) => {}
                // Recovery asks again before it sends anything.
                Err(error) if is_outage(&error) => break,
                Err(error) => {
                    producer.close().await;
                    return Err(error.into());
                }
            }
        }
        let verifier = Verifier::patient(producer.client(), committer.rows.log.verify_after).into();
        let maintenance = Arc::new(Maintenance { producer, committer, verifier });
        let task = AbortOnDropHandle::new(tokio::spawn(maintenance.clone().run()));
        Ok(LoggedProducer { maintenance, task: task.into(), commits: TaskTracker::new() })
    }
}

impl<DB: Dialect> LoggedProducer<DB> {
    /// Returns a builder for a producer in `group`, which uses this client's connections and
    /// routes.
    pub fn builder(
        client: &Client,
        group: impl Into<String>,
        log: TransactionLog<DB>,
    ) -> TransactionProducerBuilder<TransactionLog<DB>> {
        let mut builder = TransactionProducerBuilder::new(client, group.into(), log);
        builder.limits.backlog = CHECK_BACKLOG;
        builder.limits.keeps_bodies = false;
        builder
    }

    /// Stores a half message, as [`begin`](crate::TransactionProducer::begin) does without a log.
    /// The SQL transaction may start before or after this.
    ///
    /// A message with [an id of its own](Message::id) is refused, because each attempt at a
    /// transaction needs a fresh id. If two attempts shared one, the later attempt's commit would
    /// deliver the earlier attempt's message.
    pub async fn begin(&self, message: Message) -> Result<LoggedTransaction<DB>, SendError> {
        if let Some(id) = message.chosen_id().map(MessageId::from) {
            let problem = "the transaction log gives each attempt its own; put yours in a key";
            let cause = InvalidInput::new("id", problem).into();
            return Err(SendError::refused(cause, Prepared::new(message, id)));
        }
        let half = self.maintenance.producer.begin(message).await?;
        let committer = self.maintenance.committer.clone();
        Ok(LoggedTransaction { half, committer, commits: self.commits.clone() })
    }

    /// Runs a round of upkeep now. It verifies that brokers have the sent messages, sends overdue
    /// ones again, and deletes old rows. The producer does this by itself at its start and at
    /// [intervals](TransactionLog::upkeep_interval).
    pub async fn upkeep(&self) -> Result<Upkeep, LogError> {
        self.maintenance.round().await
    }

    /// Waits for the commits that are running, stops upkeep, and
    /// [closes](crate::TransactionProducer::close) the producer, but not the pool. Undelivered
    /// messages are also logged as a warning.
    pub async fn close(&self) -> Unfinished {
        self.commits.close();
        self.commits.wait().await;
        self.task.abort();
        self.maintenance.producer.close().await;
        self.maintenance.committer.write_places().await;
        let rows = self.maintenance.rows();
        let (undelivered, unverified) = tokio::join!(rows.count("committed"), rows.count("sent"));
        match &undelivered {
            Ok(0) => {}
            Ok(count) => {
                tracing::warn!(
                    count,
                    "committed messages are undelivered until a producer of this group runs"
                )
            }
            Err(error) => tracing::warn!(%error, "cannot count the undelivered messages"),
        }
        Unfinished { undelivered: undelivered.ok(), unverified: unverified.ok() }
    }

    /// The queues of a topic, for [`Message::queue`].
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.maintenance.producer.queues(topic).await
    }
}

impl<DB: Dialect> Clone for LoggedProducer<DB> {
    fn clone(&self) -> Self {
        Self {
            maintenance: self.maintenance.clone(),
            task: self.task.clone(),
            commits: self.commits.clone(),
        }
    }
}

impl<DB: Dialect> fmt::Debug for LoggedProducer<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoggedProducer").field(&self.maintenance.producer.group()).finish()
    }
}

/// A stored half message that waits for its SQL transaction. If this is dropped, the broker's
/// check rolls the message back.
#[must_use = "the message is delivered only by `commit`"]
pub struct LoggedTransaction<DB: Dialect> {
    half: Transaction,
    committer: Arc<Committer<DB>>,
    commits: TaskTracker,
}

impl<DB: Dialect> LoggedTransaction<DB> {
    /// The id that every copy of the message has.
    pub fn id(&self) -> &MessageId {
        self.half.id()
    }

    /// The half message's receipt.
    pub fn receipt(&self) -> &Receipt {
        self.half.receipt()
    }

    /// Records the message in the transaction `sql`, commits `sql`, and tells the broker. `sql`
    /// must come from a pool on the log's database, and must not be a savepoint.
    ///
    /// Success means that the database has committed: the message is delivered now or later,
    /// whatever the broker said. Once it has been polled, the commit runs to its end in a task of
    /// its own, whether or not the caller waits.
    pub async fn commit(
        self,
        sql: sqlx::Transaction<'static, DB>,
    ) -> Result<Settlement, CommitError> {
        match self.commits.clone().spawn(self.commit_both(sql).in_current_span()).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down.
            Err(error) => Err(CommitError::Unknown(sqlx::Error::Io(error.into()))),
        }
    }

    async fn commit_both(
        self,
        sql: sqlx::Transaction<'static, DB>,
    ) -> Result<Settlement, CommitError> {
        if let Err(error) = self.commit_sql(sql).await {
            if !matches!(error, CommitError::Unknown(_)) {
                let _ = self.half.end(TransactionState::Rollback, error.to_string()).await;
            }
            return Err(error);
        }
        let id = self.id().clone();
        Ok(self.committer.commit(self.half).await.unwrap_or_else(|error| {
            tracing::warn!(%id, %error, "a committed message is left to a check or to recovery");
            Settlement::LeftToCheck
        }))
    }

    async fn commit_sql(&self, mut sql: sqlx::Transaction<'static, DB>) -> Result<(), CommitError> {
        let rows = &self.committer.rows;
        let refusal = match rows.record(&mut sql, &self.half.message, self.receipt()).await {
            Ok(true) => None,
            Ok(false) => Some(CommitError::EndedEarly),
            Err(error) if is_taken(&error) => Some(CommitError::Fenced),
            Err(error) => Some(CommitError::RolledBack(error)),
        };
        if let Some(refusal) = refusal {
            let _ = sql.rollback().await;
            return Err(refusal);
        }
        tracing::trace!(id = %self.id(), "wrote the row");
        let Err(error) = sql.commit().await else { return Ok(()) };
        // Perhaps only the answer was lost. The question that a check asks settles it.
        match rows.decide(self.id().as_str()).await {
            Ok(State::Committed { .. } | State::Sent { .. } | State::Delivered) => Ok(()),
            Ok(State::Fenced) => Err(CommitError::RolledBack(error)),
            Err(_) => Err(CommitError::Unknown(error)),
        }
    }

    /// Drops the message. You must roll the SQL transaction back yourself. If the broker does not
    /// get this decision, its later check drops the message too.
    pub async fn rollback(self) -> Settlement {
        self.half.rollback().await.unwrap_or(Settlement::LeftToCheck)
    }
}

impl<DB: Dialect> fmt::Debug for LoggedTransaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoggedTransaction").field(self.receipt()).finish()
    }
}
