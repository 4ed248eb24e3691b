//! The user's side of the outbox.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use rktmq_producer::protocol::IdGenerator;
use rktmq_producer::{Interception, InvalidInput, Message, MessageId, Producer};
use sqlx::Pool;

use super::cancel;
use super::entry::{self, Entry, NEW_COLUMNS};
use super::relay::{Relay, Settings};
use super::schema::{self, Migration};
use super::status::{self, Backlog};
use super::stuck::{self, FailedMessage, Stuck};
use super::wake::Wake;
use crate::lock;
use crate::sql::{Dialect, SqlError, SqlValue, Statement, Table, VERIFY_AFTER, Value, millis};

/// The longest name that leaves room for the suffix `_lease`. PostgreSQL, whose names have 63 bytes,
/// cuts the last letter off `_queues` in every statement alike.
const MAX_TABLE_NAME: usize = 57;
/// What one statement adds stays within SQLite's limit on arguments, and MariaDB's on a packet.
const MAX_ADDED_ROWS: usize = 2000;
const MAX_ADDED_BYTES: usize = 8 << 20;

/// Messages that are delivered if and only if a SQL transaction commits, at least once each.
///
/// [`add`](Self::add) writes them to a table, and needs no broker. A [`relay`](Self::relay) sends
/// them afterwards. Keep one `Outbox` for the process; clones share everything.
///
#[cfg_attr(feature = "sqlite", doc = "```")]
#[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
/// use std::time::Duration;
///
/// use rktmq_transaction::sqlx::SqlitePool;
/// use rktmq_transaction::{Client, Message, Outbox, Producer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = rktmq_testkit::Cluster::start().await?;
/// # let client = Client::connect(cluster.name_server()).await?;
/// # let folder = tempfile::tempdir()?;
/// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
/// let outbox = Outbox::new(&pool);
/// outbox.create_table().await?;
/// let producer = Producer::builder(&client, "order-service").build().await?;
/// let relay = outbox.relay(&producer).await?;
///
/// let mut sql = pool.begin().await?;
/// outbox.add(&mut sql, Message::new("orders", "created").order_key("order-42")).await?;
/// let close = Message::new("timeouts", "42").deliver_after(Duration::from_secs(1800));
/// let timer = outbox.add(&mut sql, close).await?;
/// outbox.commit(sql).await?;
///
/// let mut sql = pool.begin().await?;
/// assert!(outbox.cancel(&mut sql, &timer).await?);
/// outbox.commit(sql).await?;
///
/// relay.close().await;
/// assert_eq!(cluster.messages("orders").len(), 1);
/// # Ok(()) }
/// ```
pub struct Outbox<DB: Dialect> {
    table: Table<DB>,
    verify_after: Duration,
    retention: Duration,
    ids: Arc<IdGenerator>,
    wake: Arc<Wake>,
    /// That of the last relay's producer.
    interception: Arc<Mutex<Interception>>,
}

impl<DB: Dialect> Outbox<DB> {
    /// An outbox in the database that the business transactions run in.
    pub fn new(pool: &Pool<DB>) -> Self {
        Self {
            table: Table::new(pool, "rktmq_outbox", 2),
            verify_after: VERIFY_AFTER,
            retention: Duration::from_secs(72 * 3600),
            ids: Arc::default(),
            wake: Arc::default(),
            interception: Arc::default(),
        }
    }

    /// The table's name, which may start with a schema and a dot. Two more tables have this name with
    /// the suffixes `_lease` and `_queues`. Each cluster and namespace needs its own tables. Default:
    /// `rktmq_outbox`.
    pub fn table(self, name: impl Into<String>) -> Result<Self, InvalidInput> {
        let table = self.table.named(name.into())?;
        if table.local_name().len() > MAX_TABLE_NAME {
            let rule = format_args!("an outbox's name has at most {MAX_TABLE_NAME} characters");
            return Err(InvalidInput::new("table", rule));
        }
        Ok(Self { table, wake: Arc::default(), interception: Arc::default(), ..self })
    }

    /// How long after an acknowledgement the relay verifies that the broker has the message. Keep
    /// it well above the time that brokers may take to flush and replicate. Default: 30 s.
    pub fn verify_after(self, verify_after: Duration) -> Self {
        Self { verify_after, ..self }
    }

    /// How long the row of a cancelled timer stays. Default: 72 h.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The statements of all [`migrations`](Self::migrations), for a database without the tables.
    pub fn schema(&self) -> String {
        let statements: Vec<String> = self.migrations().into_iter().map(|one| one.sql).collect();
        statements.join(";\n")
    }

    /// The steps that make the tables, for a migration tool. A new version of rktmq may add one.
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::Outbox;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let migrations = folder.path();
    /// for migration in Outbox::new(&pool).migrations() {
    ///     std::fs::write(migrations.join(migration.file_name), migration.sql)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn migrations(&self) -> Vec<Migration> {
        schema::migrations(&self.table)
    }

    /// Applies the migrations that the database lacks. Processes may do so at the same time.
    pub async fn create_table(&self) -> sqlx::Result<()> {
        // On PostgreSQL, even `CREATE INDEX IF NOT EXISTS` would lock out every writer.
        let Some((first, _)) = schema::first_missing(&self.table).await? else { return Ok(()) };
        for migration in self.migrations().iter().filter(|migration| migration.number >= first) {
            self.table.create(&migration.sql).await?;
        }
        Ok(())
    }

    /// Starts sending the outbox's messages with the settings of `producer`, until the [`Relay`] is
    /// closed or dropped. Any number of processes may run a relay. Only one relay sends, and if it
    /// fails, another takes over within 10 s.
    ///
    /// From now on [`add`](Self::add) runs the producer's interceptors. The relay runs them on the
    /// messages that were added without them.
    pub async fn relay(&self, producer: &Producer) -> Result<Relay, SqlError> {
        let failure = |cause| self.table.error(cause);
        if let Some((number, cause)) = schema::first_missing(&self.table).await.map_err(failure)? {
            return Err(SqlError::NeedsMigration {
                table: self.table.name().into(),
                number,
                cause,
            });
        }
        let settings = Settings { verify_after: self.verify_after, retention: self.retention };
        let relay = Relay::start(&self.table, settings, producer, self.wake.clone()).await;
        let relay = relay.map_err(failure)?;
        *lock(&self.interception) = producer.interception();
        Ok(relay)
    }

    /// Adds a message to the outbox in the transaction `sql`, and returns the id that every copy of
    /// the message will have.
    ///
    /// For one topic and order key, brokers store the first copies of the messages in the order in
    /// which they were added, unless their transactions overlap. A message with a delay of any kind
    /// waits in the table, holds up no other, and is then sent as a plain message.
    pub async fn add(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        message: Message,
    ) -> Result<MessageId, SqlError> {
        let NewRow { id, values, .. } = self.prepare(message)?;
        let values: Vec<Value<'_>> = values.iter().map(SqlValue::as_value).collect();
        match self.table.insert_if_open(sql, NEW_COLUMNS, &entry::new_row::<DB>(), &values).await {
            Ok(true) => Ok(id),
            Ok(false) => Err(SqlError::EndedEarly),
            Err(cause) => Err(self.table.error(cause)),
        }
    }

    /// As [`add`](Self::add) for each message in turn, with one statement for up to 2,000 messages
    /// or 8 MiB. If one message is refused, none is added.
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::{Message, Outbox};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let outbox = Outbox::new(&pool);
    /// # outbox.create_table().await?;
    /// let steps = ["created", "paid", "shipped"];
    /// let messages = steps.map(|step| Message::new("orders", step).order_key("order-42"));
    ///
    /// let mut sql = pool.begin().await?;
    /// let ids = outbox.add_all(&mut sql, messages).await?;
    /// outbox.commit(sql).await?;
    /// assert_eq!(ids.len(), 3);
    /// # Ok(()) }
    /// ```
    pub async fn add_all(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<MessageId>, SqlError> {
        let rows = messages.into_iter().map(|message| self.prepare(message));
        let rows: Vec<NewRow> = rows.collect::<Result<_, _>>()?;
        self.table.check_open(sql).await?;
        let mut rest = &rows[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |row: &&NewRow| {
                bytes += row.bytes;
                bytes <= MAX_ADDED_BYTES
            };
            let page;
            (page, rest) = rest.split_at(rest.iter().take(MAX_ADDED_ROWS).take_while(fits).count());
            let values = page.iter().flat_map(|row| &row.values).map(SqlValue::as_value);
            let values: Vec<Value<'_>> = values.collect();
            let inserted = self.table.execute_in(sql, &insert::<DB>(page.len()), &values).await;
            inserted.map_err(|cause| self.table.error(cause))?;
        }
        Ok(rows.into_iter().map(|row| row.id).collect())
    }

    /// The statement that [adds](Self::add) a message, for a transaction of any database driver.
    /// Run it once, and call [`wake`](Self::wake) after the commit.
    pub fn statement(&self, message: Message) -> Result<Statement, SqlError> {
        let NewRow { id, values, .. } = self.prepare(message)?;
        Ok(Statement { sql: self.table.sql(&insert::<DB>(1)), values, id: id.to_string() })
    }

    /// Commits `sql`, and [wakes](Self::wake) the relay. Unlike `sql.commit()`, it fails if the
    /// database has rolled the transaction back.
    pub async fn commit(&self, sql: sqlx::Transaction<'_, DB>) -> Result<(), SqlError> {
        self.table.commit(sql).await?;
        self.wake();
        Ok(())
    }

    /// Tells the relay that messages were committed: in this process, and on PostgreSQL in any
    /// other. Without this, it finds them within half a second. Call it inside a tokio runtime.
    pub fn wake(&self) {
        self.wake.committed(&self.table);
    }

    /// Cancels a delayed message, as a part of `sql`. Returns true if the message will never be
    /// sent once `sql` commits. Returns false if it is too late, or if no delayed message has this
    /// id.
    pub async fn cancel(
        &self,
        sql: &mut sqlx::Transaction<'_, DB>,
        id: impl AsRef<str>,
    ) -> Result<bool, SqlError> {
        self.table.check_open(sql).await?;
        cancel::cancel(&self.table, sql, id.as_ref()).await.map_err(|cause| self.table.error(cause))
    }

    /// How many messages are waiting to be sent, and how long the oldest has waited.
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use std::time::Duration;
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::{Message, Outbox};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let outbox = Outbox::new(&pool);
    /// # outbox.create_table().await?;
    /// # let mut sql = pool.begin().await?;
    /// # outbox.add(&mut sql, Message::new("orders", "paid")).await?;
    /// # outbox.commit(sql).await?;
    /// let backlog = outbox.backlog().await?;
    /// if backlog.age > Duration::from_secs(60) {
    ///     eprintln!("{} messages are waiting, and {} have failed", backlog.messages, backlog.failed);
    /// }
    /// # assert_eq!(backlog.messages, 1);
    /// # Ok(()) }
    /// ```
    pub async fn backlog(&self) -> Result<Backlog, SqlError> {
        status::backlog(&self.table).await.map_err(|cause| self.table.error(cause))
    }

    /// Whether a relay, in any process, holds the lease and so sends this outbox's messages.
    pub async fn has_active_relay(&self) -> Result<bool, SqlError> {
        status::has_active_relay(&self.table).await.map_err(|cause| self.table.error(cause))
    }

    /// Up to `limit` messages whose last attempt failed, oldest first. The relay keeps trying
    /// them until they are stored or [discarded](Self::discard).
    ///
    #[cfg_attr(feature = "sqlite", doc = "```")]
    #[cfg_attr(not(feature = "sqlite"), doc = "```ignore")]
    /// # use rktmq_transaction::sqlx::SqlitePool;
    /// # use rktmq_transaction::Outbox;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let pool = SqlitePool::connect(&format!("sqlite://{}/db?mode=rwc", folder.path().display())).await?;
    /// # let outbox = Outbox::new(&pool);
    /// # outbox.create_table().await?;
    /// for failed in outbox.failed(100).await? {
    ///     eprintln!("{} for {} failed {} times: {}", failed.id, failed.topic, failed.failures, failed.error);
    ///     outbox.retry(&failed.id).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn failed(&self, limit: u32) -> Result<Vec<FailedMessage>, SqlError> {
        stuck::failed(&self.table, limit).await.map_err(|cause| self.table.error(cause))
    }

    /// Makes the relay try a [failed](Self::failed) message again now. Returns false if no failed
    /// message has this id.
    pub async fn retry(&self, id: impl AsRef<str>) -> Result<bool, SqlError> {
        Ok(self.retry_all(Stuck::Id(id.as_ref())).await? > 0)
    }

    /// As [`retry`](Self::retry), by id or by topic. Returns the number of messages.
    pub async fn retry_all(&self, stuck: Stuck<'_>) -> Result<u64, SqlError> {
        stuck::retry(&self.table, stuck).await.map_err(|cause| self.table.error(cause))
    }

    /// Gives up a [failed](Self::failed) message, so that its order key goes on without it. An
    /// earlier attempt, or one that is under way, may still have stored it. Returns false if no
    /// failed message has this id.
    pub async fn discard(&self, id: impl AsRef<str>) -> Result<bool, SqlError> {
        Ok(self.discard_all::<SqlError>(Stuck::Id(id.as_ref()), |_| Ok(())).await? > 0)
    }

    /// How many messages [`discard_all`](Self::discard_all) would give up now.
    pub async fn count_stuck(&self, stuck: Stuck<'_>) -> Result<u64, SqlError> {
        let numbers = stuck::with_followers(&self.table, stuck).await;
        Ok(numbers.map_err(|cause| self.table.error(cause))?.len() as u64)
    }

    /// As [`discard`](Self::discard), by id or by topic. `keep` gets the messages in their order, a
    /// few at a time, before they are dropped; if it fails, they stay. Returns their number.
    pub async fn discard_all<E: From<SqlError>>(
        &self,
        stuck: Stuck<'_>,
        keep: impl FnMut(&[FailedMessage]) -> Result<(), E>,
    ) -> Result<u64, E> {
        stuck::discard(&self.table, stuck, keep).await
    }

    /// Makes the message what will be sent.
    fn prepare(&self, mut message: Message) -> Result<NewRow, SqlError> {
        let new_id = || self.ids.next(millis(UNIX_EPOCH.elapsed().unwrap_or_default()));
        let id = message.chosen_id().map_or_else(new_id, MessageId::from);
        message = message.id(&id);
        #[cfg(feature = "opentelemetry")]
        let _ =
            rktmq_producer::Interceptor::before_send(&rktmq_producer::TraceContext, &mut message);

        let interception = lock(&self.interception).clone();
        let is_intercepted = !interception.is_empty();
        let mut is_rewritten = false;
        if is_intercepted {
            let given = message.clone();
            interception.run(&mut message).map_err(SqlError::Intercepted)?;
            is_rewritten = message.topic() != given.topic() || message.body() != given.body();
        }
        // An interceptor may have given it another id, or made a new message without one.
        let id = message.chosen_id().map_or(id, MessageId::from);
        let entry = Entry { message: message.id(&id), is_intercepted };
        let bytes = entry.message.body().len() + entry.message.properties().as_str().len();
        Ok(NewRow { id, values: entry::values(&entry, is_rewritten)?, bytes })
    }
}

struct NewRow {
    id: MessageId,
    values: Vec<SqlValue>,
    bytes: usize,
}

fn insert<DB: Dialect>(rows: usize) -> String {
    let row = format!("({})", entry::new_row::<DB>());
    format!("INSERT INTO <table> ({NEW_COLUMNS}) VALUES {}", vec![row; rows].join(", "))
}

impl<DB: Dialect> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self {
            table: self.table.clone(),
            ids: self.ids.clone(),
            wake: self.wake.clone(),
            interception: self.interception.clone(),
            ..*self
        }
    }
}

impl<DB: Dialect> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("table", &self.table.name()).finish_non_exhaustive()
    }
}
