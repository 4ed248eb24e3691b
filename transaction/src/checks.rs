//! Answering brokers' questions about half messages.
//!
//! Each check rewrites the half message, and only a decision with the newest offsets ends the
//! checks. So whoever will decide, an open transaction or a running checker, is told of later
//! checks instead of racing them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rktmq_producer::link::Check;
use rktmq_producer::protocol::header::CheckTransaction;
use rktmq_producer::protocol::sys_flag;
use rktmq_producer::{Address, Bytes, Error, StoredMessage, link};
use rktmq_producer::{TransactionEnd, TransactionState};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::end::DecisionSender;
use crate::{Settlement, lock};

/// The error of a checker that cannot tell how a transaction ended.
pub type CheckerError = Box<dyn std::error::Error + Send + Sync>;

/// The checker given to [`TransactionProducer::builder`](crate::TransactionProducer::builder).
#[derive(Clone)]
pub struct Checker(pub(crate) Arc<dyn Fn(PendingCheck) -> BoxFuture<'static, ()> + Send + Sync>);

impl Checker {
    pub(crate) fn new<F, Fut>(check: F) -> Self
    where
        F: FnOnce(StoredMessage) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<TransactionState, CheckerError>> + Send,
    {
        Self(Arc::new(move |pending| {
            let check = check.clone();
            Box::pin(async move {
                let checking = async { check(decompressed(&pending.check.message).await?).await };
                if let Some(state) = pending.consult(checking).await {
                    let _ = pending.answer(state, String::new()).await;
                }
            })
        }))
    }
}

impl fmt::Debug for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Checker")
    }
}

async fn decompressed(message: &StoredMessage) -> Result<StoredMessage, CheckerError> {
    let mut plain: StoredMessage = message.clone();
    plain.body = link::decompress(message.sys_flag, plain.body).await?;
    plain.sys_flag &= !(sys_flag::COMPRESSED | sys_flag::CODEC_MASK);
    Ok(plain)
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) concurrency: usize,
    pub(crate) backlog: usize,
    pub(crate) timeout: Duration,
    /// Whether the checker needs the bodies of the half messages.
    pub(crate) keeps_bodies: bool,
}

#[derive(Default)]
struct Table {
    /// The transactions that are open here, each with the newest check from every broker.
    open: HashMap<String, HashMap<Address, CheckTransaction>>,
    /// The newest check for each message that waits for the checker or is with it.
    asked: HashMap<(String, Address), CheckTransaction>,
    /// When the backlog last had no room for a check.
    overflowed: Option<Instant>,
}

/// A check in the backlog, and whether its transaction was open here when it came.
type Waiting = (Check, bool);

/// The backlog, and the task that works it off until this is dropped.
pub(crate) struct Checks {
    table: Arc<Mutex<Table>>,
    backlog: mpsc::Sender<Waiting>,
    keeps_bodies: bool,
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Checks {
    pub(crate) fn start(checker: Checker, sender: Arc<DecisionSender>, limits: Limits) -> Self {
        let (backlog, mut waiting) = mpsc::channel::<Waiting>(limits.backlog);
        let (table, stop) = (Arc::<Mutex<Table>>::default(), CancellationToken::new());
        let checks = Self {
            table: table.clone(),
            backlog,
            keeps_bodies: limits.keeps_bodies,
            stop: stop.clone(),
            _stop_on_drop: stop.clone().drop_guard(),
        };
        tokio::spawn(async move {
            let mut running = JoinSet::new();
            loop {
                let (check, is_open) = tokio::select! {
                    biased;
                    () = stop.cancelled() => break,
                    Some(_) = running.join_next() => continue,
                    Some(next) = waiting.recv(), if running.len() < limits.concurrency => next,
                };
                let (sender, table) = (sender.clone(), (!is_open).then(|| table.clone()));
                let pending = PendingCheck { check, sender, table, timeout: limits.timeout };
                running.spawn(match is_open {
                    true => Box::pin(async move { pending.pass("it is still running").await }),
                    false => checker.0(pending),
                });
            }
            running.join_all().await;
            // Closing the backlog tells `stop` that the last answer is out.
            drop(waiting);
        });
        checks
    }

    /// What the client calls with each check.
    pub(crate) fn intake(&self) -> impl Fn(Check) + Send + Sync + use<> {
        let (table, backlog) = (self.table.clone(), self.backlog.clone());
        let keeps_bodies = self.keeps_bodies;
        move |mut check| {
            if !keeps_bodies {
                check.message.body = Bytes::new();
            }
            let Table { open, asked, overflowed } = &mut *lock(&table);
            let (key, header) = (key(&check), check.header.clone());
            let open = open.get_mut(&key.0);
            let is_open = open.is_some();
            if let Some(newest) = open {
                newest.insert(key.1.clone(), header.clone());
            } else if let Some(newest) = asked.get_mut(&key) {
                *newest = header;
                return;
            }
            if backlog.try_send((check, is_open)).is_err() {
                *overflowed = Some(Instant::now());
                tracing::warn!(
                    id = key.0,
                    "check_backlog is full; the broker will repeat this check"
                );
            } else if !is_open {
                asked.insert(key, header);
            }
        }
    }

    /// Holds checks for `id` off the checker. `None` if another transaction already does.
    pub(crate) fn open(&self, id: &str) -> Option<Open> {
        let mut table = lock(&self.table);
        let Entry::Vacant(place) = table.open.entry(id.into()) else { return None };
        place.insert(HashMap::new());
        Some(Open { table: self.table.clone(), id: id.into() })
    }

    /// Whether a check was dropped for lack of room in the last `period`.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite-unbundled"))]
    pub(crate) fn overflowed_within(&self, period: Duration) -> bool {
        lock(&self.table).overflowed.is_some_and(|at| at.elapsed() < period)
    }

    /// Waits for the checks that are running. Brokers repeat those that were only waiting.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        self.backlog.closed().await;
    }
}

fn key(check: &Check) -> (String, Address) {
    (check.message.id().into(), check.broker.clone())
}

/// Marks a transaction as open in this process, until it is dropped.
pub(crate) struct Open {
    table: Arc<Mutex<Table>>,
    id: String,
}

impl Open {
    pub(crate) fn newest_check(&self, broker: &Address) -> Option<CheckTransaction> {
        lock(&self.table).open.get(&self.id)?.get(broker).cloned()
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.table).open.remove(&self.id);
    }
}

/// A check whose turn has come.
pub(crate) struct PendingCheck {
    pub(crate) check: Check,
    pub(crate) sender: Arc<DecisionSender>,
    /// Where later checks for the message are noted; `None` if it is open here.
    table: Option<Arc<Mutex<Table>>>,
    timeout: Duration,
}

impl PendingCheck {
    /// Runs the checker. If it fails, panics or takes too long, this answers "unknown".
    pub(crate) async fn consult<T>(
        &self,
        checker: impl Future<Output = Result<T, CheckerError>>,
    ) -> Option<T> {
        let problem = match timeout(self.timeout, AssertUnwindSafe(checker).catch_unwind()).await {
            Ok(Ok(Ok(found))) => return Some(found),
            Ok(Ok(Err(error))) => format!("the checker failed: {error}"),
            Ok(Err(_)) => "the checker panicked".into(),
            Err(_) => format!("the checker took over {:?}", self.timeout),
        };
        tracing::warn!(id = self.check.message.id(), problem, "a transaction stays unknown");
        self.pass(&problem).await;
        None
    }

    async fn pass(&self, why: &str) {
        let _ = self.answer(TransactionState::Unknown, why.into()).await;
    }

    /// A failure is logged here, and the broker will ask again.
    pub(crate) async fn answer(
        &self,
        state: TransactionState,
        remark: String,
    ) -> Result<Settlement, Error> {
        let Check { broker, message, header, .. } = &self.check;
        let newest = |table: &Arc<Mutex<Table>>| lock(table).asked.get(&key(&self.check)).cloned();
        let newest = self.table.as_ref().and_then(newest);
        let header = newest.as_ref().unwrap_or(header);
        let mut end = TransactionEnd::new(broker, &message.topic, message.id(), state);
        (end.broker_name, end.properties) = (header.broker_name.as_deref(), message.properties());
        (end.queue_offset, end.commit_log_offset) = (header.queue_offset, header.commit_log_offset);
        (end.transaction_id, end.from_check) = (header.transaction_id.as_deref(), true);
        end.remark = remark;
        self.sender.end(end).await.inspect_err(|error| {
            tracing::warn!(id = message.id(), %error, "cannot answer a check");
        })
    }
}

impl Drop for PendingCheck {
    fn drop(&mut self) {
        if let Some(table) = &self.table {
            lock(table).asked.remove(&key(&self.check));
        }
    }
}
