//! Reading by leases: brokers hand out messages one by one, and hide each until it is acked.
//!
//! | Part | Job |
//! |---|---|
//! | `member` | The one task. It follows the routes, shares the application's demand among the taps, and closes. |
//! | `tap` | One topic on one broker: when to pop how many, and which requests to make for what was popped. |
//! | `requests` | Those requests. Only this part knows the wire. |
//! | `stock` | A tap's popped messages, which the application takes and settles directly. |
//! | `leases` | What happens to each of them, and when. It does no I/O. |

mod checks;
mod leases;
mod member;
mod operator;
mod pace;
mod peers;
mod requests;
mod status;
mod stock;
mod tap;

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rktmq_client::link::{DataPool, GroupEvent};
use rktmq_client::{Error, ErrorKind};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

pub(crate) use self::leases::Ticket;
use self::member::Member;
pub(crate) use self::stock::Stock;
use crate::join::{check_subscriptions, register};
use crate::operator::MAX_REQUESTS;
use crate::pull::Pull;
use crate::status::QueueStatus;
use crate::{CLOSING_TIME, context, lock};

/// How often a commit looks whether the brokers have answered.
const COMMIT_POLL: Duration = Duration::from_millis(1);

/// What a [`Mode`](crate::mode::Mode) asks of this way of reading.
#[derive(Clone)]
pub(crate) struct Pop {
    context: Arc<Context>,
}

struct Context {
    shared: Arc<context::Context>,
    /// For pops and their large answers. Acks and renewals go on the control connections.
    pool: DataPool,
    stocks: Mutex<Vec<Arc<Stock>>>,
    /// Counts the handlers that `run` has started.
    handlers: TaskTracker,
    is_draining: AtomicBool,
}

impl Deref for Context {
    type Target = context::Context;

    fn deref(&self) -> &Self::Target {
        &self.shared
    }
}

impl Context {
    fn stocks(&self) -> Vec<Arc<Stock>> {
        lock(&self.stocks).clone()
    }

    /// Tells each stock what it may deliver.
    fn restrict(&self, stocks: &[Arc<Stock>]) {
        let (is_paused, paused) = self.dispatcher.pauses();
        for stock in stocks {
            let own = paused
                .iter()
                .filter(|it| it.topic == stock.topic && it.broker_name == stock.broker);
            stock.update(&self.dispatcher, |leases| {
                leases.is_paused = is_paused;
                leases.paused_queues = own.map(|queue| queue.queue_id).collect();
                leases.is_draining = self.is_draining.load(SeqCst);
                leases.is_urgent = true;
            });
        }
        self.dispatcher.demand.notify_one();
    }
}

impl Pop {
    pub(crate) fn new(shared: Arc<context::Context>) -> Self {
        let context = Context {
            pool: shared.brokers.link().data_pool(),
            shared,
            stocks: Mutex::default(),
            handlers: TaskTracker::new(),
            is_draining: AtomicBool::new(false),
        };
        Self { context: Arc::new(context) }
    }

    pub(crate) async fn join(
        &self,
        deadlines: mpsc::UnboundedReceiver<Instant>,
    ) -> Result<impl Future<Output = Result<(), Error>> + use<>, Error> {
        let context = self.context.clone();
        checks::refuse_proxy(&context).await?;
        check_subscriptions(&context).await?;
        checks::check_brokers(&context).await?;
        // Both modes go by the same stored offsets.
        Pull::new(context.shared.clone(), None).store_start().await?;
        let (sender, questions) = mpsc::channel(MAX_REQUESTS);
        let changes = Arc::new(Notify::new());
        let notices = changes.clone();
        let on_event = move |event: GroupEvent| match event {
            GroupEvent::Question(question) => drop(sender.try_send(*question)),
            GroupEvent::MembersChanged => notices.notify_one(),
            _ => {}
        };
        let registration = register(&context, on_event).await?;
        let member = Member::new(context.clone());
        Ok(async move {
            let result = tokio::select! {
                biased;
                result = member.run(questions, deadlines) => result,
                never = peers::follow(&context, &registration, &changes) => match never {},
            };
            registration.unregister().await;
            result
        })
    }

    pub(crate) async fn commit(&self) -> Result<(), Error> {
        let (stocks, began) = (self.context.stocks(), Instant::now());
        let repeats = || stocks.iter().map(|stock| stock.leases().repeats).sum::<u64>();
        let repeats_before = repeats();
        let mut waiting: Vec<(&Arc<Stock>, u64)> = Vec::new();
        for stock in &stocks {
            waiting.push((stock, stock.leases().hurry()));
        }
        self.context.dispatcher.demand.notify_one();
        while waiting.iter().any(|(stock, verdicts)| stock.leases().has_unconfirmed(*verdicts)) {
            if began.elapsed() > CLOSING_TIME {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    "the brokers did not confirm the acks in time",
                ));
            }
            sleep(COMMIT_POLL).await;
        }
        if repeats() > repeats_before {
            return Err(Error::new(ErrorKind::Timeout, "some messages were not acked in time"));
        }
        Ok(())
    }

    pub(crate) async fn status(&self) -> Vec<QueueStatus> {
        status::of_queues(&self.context).await.into_iter().map(|(status, _)| status).collect()
    }

    pub(crate) fn follow_pauses(&self) {
        self.context.restrict(&self.context.stocks());
    }

    pub(crate) fn drain(&self) {
        self.context.is_draining.store(true, SeqCst);
        self.follow_pauses();
    }

    pub(crate) fn end(&self) {
        for stock in std::mem::take(&mut *lock(&self.context.stocks)) {
            stock.end();
        }
        self.context.dispatcher.close();
    }
}
