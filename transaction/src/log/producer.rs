//! The producer whose messages follow a SQL transaction.

use std::fmt;
use std::sync::Arc;

use rktmq_producer::TransactionState;
use rktmq_producer::protocol::Prepared;
use rktmq_producer::{Client, Error, InvalidInput, Message, MessageId, Queue, Receipt, SendError};
use tokio_util::task::AbortOnDropHandle;

use super::answer::{check_provable, checker};
use super::table::{Rows, Verdict, is_open, is_taken};
use super::upkeep::Keeper;
use super::{CommitError, Dialect, LogError, TransactionLog, Upkeep};
use crate::{Settlement, Transaction, TransactionProducerBuilder};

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
    keeper: Arc<Keeper<DB>>,
    task: Arc<AbortOnDropHandle<()>>,
}

impl<DB: Dialect> TransactionProducerBuilder<TransactionLog<DB>> {
    /// Checks the table, joins the group on the brokers of all its [topics](Self::topics), and
    /// starts recovery and pruning.
    pub async fn build(self) -> Result<LoggedProducer<DB>, LogError> {
        self.checker.check_settings()?;
        self.check_limits()?;
        let rows = Rows::new(self.checker.clone(), &self.client, &self.group, self.limits.timeout);
        let rows = Arc::new(rows);
        rows.check_columns().await.map_err(|cause| rows.error(cause))?;
        let topics = self.topics.clone();
        let producer = self.start(checker(rows.clone())).await?;
        for topic in &topics {
            if let Err(error) = check_provable(&producer.inner.ender, topic).await {
                producer.close().await;
                return Err(error.into());
            }
        }
        let keeper = Arc::new(Keeper { producer, rows, turn: Default::default() });
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.clone().run()));
        Ok(LoggedProducer { keeper, task: task.into() })
    }
}

impl<DB: Dialect> LoggedProducer<DB> {
    /// Starts the settings for a producer in `group`, on this client's connections and routes.
    pub fn builder(
        client: &Client,
        group: impl Into<String>,
        log: TransactionLog<DB>,
    ) -> TransactionProducerBuilder<TransactionLog<DB>> {
        TransactionProducerBuilder::new(client, group.into(), log)
    }

    /// Stores a half message, as [`begin`](crate::TransactionProducer::begin) does without a log.
    /// The SQL transaction may start before or after this.
    ///
    /// A message with [an id of its own](Message::id) is refused: the id names one attempt, or
    /// else a later attempt's commit would deliver this one's message.
    pub async fn begin(&self, message: Message) -> Result<LoggedTransaction<DB>, SendError> {
        if let Some(id) = message.chosen_id().map(MessageId::from) {
            let problem = "the transaction log gives each attempt its own; put yours in a key";
            let cause = InvalidInput::new("id", problem).into();
            return Err(SendError::refused(cause, Prepared::new(message, id)));
        }
        let half = self.keeper.producer.begin(message).await?;
        Ok(LoggedTransaction { half, rows: self.keeper.rows.clone() })
    }

    /// Runs a round of recovery and pruning now, as the producer does by itself at its start
    /// and at [intervals](TransactionLog::upkeep_interval).
    pub async fn upkeep(&self) -> Result<Upkeep, LogError> {
        self.keeper.round().await
    }

    /// Stops upkeep, and [closes](crate::TransactionProducer::close) the producer, but not the pool.
    pub async fn close(&self) {
        self.task.abort();
        self.keeper.producer.close().await;
    }

    /// The queues of a topic, for [`Message::queue`].
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.keeper.producer.queues(topic).await
    }
}

impl<DB: Dialect> Clone for LoggedProducer<DB> {
    fn clone(&self) -> Self {
        Self { keeper: self.keeper.clone(), task: self.task.clone() }
    }
}

impl<DB: Dialect> fmt::Debug for LoggedProducer<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoggedProducer").field(&self.keeper.producer.group()).finish()
    }
}

/// A stored half message that waits for its SQL transaction. If this is dropped, the broker's
/// check rolls the message back.
#[must_use = "the message is delivered only by `commit`"]
pub struct LoggedTransaction<DB: Dialect> {
    half: Transaction,
    rows: Arc<Rows<DB>>,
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

    /// Records the message in `sql`, commits that, and tells the broker. `sql` comes from a pool
    /// on the log's database; a savepoint will not do.
    ///
    /// Success means that the database has committed: the message is delivered now or later,
    /// whatever the broker said. If this is cancelled, the message follows what the database did.
    pub async fn commit(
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
        let settlement = self.half.commit().await.unwrap_or_else(|error| {
            tracing::warn!(%id, %error, "a committed message is left to a check or to recovery");
            Settlement::LeftToCheck
        });
        if settlement == Settlement::Confirmed {
            self.rows.settle(id.as_str()).await;
        }
        Ok(settlement)
    }

    async fn commit_sql(&self, mut sql: sqlx::Transaction<'static, DB>) -> Result<(), CommitError> {
        if !is_open::<DB>(&mut sql).await {
            let _ = sql.rollback().await;
            return Err(CommitError::EndedEarly);
        }
        if let Err(error) = self.rows.record(&mut sql, &self.half.message, self.receipt()).await {
            let _ = sql.rollback().await;
            return Err(match is_taken(&error) {
                true => CommitError::Fenced,
                false => CommitError::RolledBack(error),
            });
        }
        tracing::trace!(id = %self.id(), "wrote the row");
        let Err(error) = sql.commit().await else { return Ok(()) };
        // Perhaps only the answer was lost. The question that a check asks settles it.
        match self.rows.decide(self.id().as_str()).await {
            Ok(Verdict::Committed | Verdict::Delivered) => Ok(()),
            Ok(Verdict::Fenced) => Err(CommitError::RolledBack(error)),
            Err(_) => Err(CommitError::Unknown(error)),
        }
    }

    /// Drops the message. The SQL transaction is yours to roll back. If the broker does not hear
    /// of this, its check comes to the same.
    pub async fn rollback(self) -> Settlement {
        self.half.rollback().await.unwrap_or(Settlement::LeftToCheck)
    }
}

impl<DB: Dialect> fmt::Debug for LoggedTransaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoggedTransaction").field(self.receipt()).finish()
    }
}
