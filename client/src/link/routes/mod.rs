//! The route cache. Each topic in use has a small task that looks it up, now and then or on demand.
//!
//! The cache holds the name servers' plain answer. For a topic that is sent to, it also holds a
//! [sender's view](sender_view) of that, and for one that is consumed, a [reader's](reader_view).

mod reader_view;
mod route;
mod sender_view;
mod watch;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rktmq_remoting::Address;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use self::route::Route;
use self::sender_view::{SenderView, Sources};
pub use self::watch::RouteWatch;
pub(crate) use self::watch::View;
use self::watch::{Answer, Answers, Entry, Schedule};
use crate::error::ErrorKind;
use crate::link::membership::{BrokerHold, Membership};
use crate::link::name_servers::NameServers;
use crate::link::settings::Settings;
use crate::link::tasks::Tasks;
use crate::lock;

/// After trouble or a change, a route is read this often for a while, so that a broker that
/// comes back is soon in use again.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(5);
const UNSETTLED_TIME: Duration = Duration::from_secs(600);
/// A restart or an election mostly ends within a minute, and order keys wait for it.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);
const RESTART_TIME: Duration = Duration::from_secs(60);
/// How long a route outlives its last watch. A broker goes on checking a transaction for less
/// than this, and needs the route's heartbeats to do so.
const UNUSED_TIME: Duration = Duration::from_secs(1800);

pub(crate) struct Routes {
    settings: Arc<Settings>,
    name_servers: Arc<NameServers>,
    membership: Membership,
    tasks: Tasks,
    /// By wire name.
    entries: Mutex<HashMap<String, Arc<Entry>>>,
}

impl Routes {
    pub(crate) fn new(
        settings: Arc<Settings>,
        name_servers: Arc<NameServers>,
        membership: Membership,
        tasks: Tasks,
    ) -> Self {
        Self { settings, name_servers, membership, tasks, entries: Mutex::default() }
    }

    pub(crate) fn watch(self: &Arc<Self>, topic: &str, view: View) -> RouteWatch {
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.get(topic) {
            return RouteWatch::new(entry.clone(), view);
        }
        let ((publisher, answers), now) =
            (tokio::sync::watch::channel(Answers::default()), Instant::now());
        let schedule = Mutex::new(Schedule {
            lookups: 0,
            started_at: now,
            due: now,
            has_sender: false,
            reader_view: Weak::new(),
            reset: false,
            used_at: now,
        });
        let entry = Arc::new(Entry { answers, schedule, rescheduled: Notify::new() });
        entries.insert(topic.into(), entry.clone());
        let watch = RouteWatch::new(entry.clone(), view);
        let refresher = Refresher {
            routes: self.clone(),
            topic: topic.into(),
            entry,
            publisher,
            sender_view: SenderView::default(),
            holds: Vec::new(),
            unsettled_until: now,
        };
        self.tasks.spawn(refresher.run());
        watch
    }

    /// A watch on the plain route, if the topic is in the cache.
    pub(crate) fn cached(&self, topic: &str) -> Option<RouteWatch> {
        lock(&self.entries).get(topic).map(|entry| RouteWatch::new(entry.clone(), View::Plain))
    }

    /// What name servers say now, without the cache.
    pub(crate) async fn fetch(&self, topic: &str) -> Result<Route, crate::error::Error> {
        let (server, data) = self.name_servers.route(topic).await?;
        Route::new(&self.settings, topic, server, data)
    }
}

/// The task that keeps one topic's answers fresh.
struct Refresher {
    routes: Arc<Routes>,
    topic: String,
    entry: Arc<Entry>,
    publisher: tokio::sync::watch::Sender<Answers>,
    sender_view: SenderView,
    holds: Vec<BrokerHold>,
    unsettled_until: Instant,
}

impl Refresher {
    async fn run(mut self) {
        loop {
            let due: Instant = lock(&self.entry.schedule).due;
            if due > Instant::now() {
                let _ = timeout_at(due, self.entry.rescheduled.notified()).await;
            } else if self.leave_if_unused() {
                return;
            } else {
                // Boxed, so that the thousands of tasks that may be waiting stay small.
                Box::pin(self.look_up()).await;
            }
        }
    }

    /// A topic without a route is dropped as soon as nobody watches it, so that names which come
    /// from data cannot pile up.
    fn leave_if_unused(&self) -> bool {
        let mut entries = lock(&self.routes.entries);
        let is_watched = Arc::strong_count(&self.entry) > 2; // The cache and this task hold it.
        let has_expired = lock(&self.entry.schedule).used_at.elapsed() >= UNUSED_TIME;
        let is_unused = !is_watched && (self.holds.is_empty() || has_expired);
        if is_unused {
            entries.remove(&self.topic);
        }
        is_unused
    }

    async fn look_up(&mut self) {
        let Routes { settings, name_servers, membership, .. } = &*self.routes;
        let sources = Sources { settings, name_servers, membership };
        let (number, has_sender) = {
            let mut schedule = lock(&self.entry.schedule);
            if std::mem::take(&mut schedule.reset) {
                self.sender_view = SenderView::default();
            }
            (schedule.lookups, schedule.started_at) = (schedule.lookups + 1, Instant::now());
            schedule.due = schedule.started_at + settings.route_interval;
            (schedule.lookups, schedule.has_sender)
        };
        // A broker that has just gone missing takes more rounds, to learn if that was on purpose.
        let mut rounds: u32 = 0;
        let (plain, for_sender) = loop {
            self.sender_view.prepare(sources).await;
            let plain: Answer = self.routes.fetch(&self.topic).await.map(Arc::new);
            if !has_sender {
                break (plain, None);
            }
            let for_sender: Answer = self.sender_view.update(&self.topic, &plain, sources).await;
            rounds += 1;
            if rounds == 3 || !self.sender_view.has_new_absence() {
                break (plain, Some(for_sender));
            }
        };

        let old: Answers = self.publisher.borrow().clone();
        let mut is_settled = plain.is_ok() && !self.sender_view.is_provisional();
        let reader_view = lock(&self.entry.schedule).reader_view.upgrade();
        let for_reader = reader_view.map(|view| lock(&view).update(&self.topic, &plain, sources));
        let for_reader = for_reader.map(|new| self.merge(old.for_reader, new, &mut is_settled));
        let plain = self.merge(old.plain, plain, &mut is_settled);
        let for_sender = for_sender.map(|new| self.merge(old.for_sender, new, &mut is_settled));
        let answers = Answers { plain: Some(plain), for_sender, for_reader, lookups: number };
        self.hold_brokers(&answers);
        self.publisher.send_replace(answers);

        let now = Instant::now();
        if !is_settled {
            self.unsettled_until = now + UNSETTLED_TIME;
        }
        if now < self.unsettled_until {
            let is_recent =
                self.sender_view.latest_absence().is_some_and(|time| time < RESTART_TIME);
            let interval = if is_recent { RESTART_INTERVAL } else { UNSETTLED_INTERVAL };
            let mut schedule = lock(&self.entry.schedule);
            schedule.due = schedule.due.min(now + interval);
        }
    }

    /// Keeps the old route if nothing has changed, or if name servers gave no clear answer.
    fn merge(&self, old: Option<Answer>, new: Answer, is_settled: &mut bool) -> Answer {
        match (old, new) {
            (Some(Ok(old)), Ok(new)) if old.is_same(&new) => Ok(old),
            (Some(Ok(old)), Err(error)) if error.kind() != ErrorKind::TopicNotFound => {
                tracing::warn!(topic = self.topic, %error, "keeping the last route");
                Ok(old)
            }
            (old, new) => {
                *is_settled &= old.is_none();
                new
            }
        }
    }

    /// Has the brokers of every view sent heartbeats.
    fn hold_brokers(&mut self, answers: &Answers) {
        let views = [&answers.plain, &answers.for_sender, &answers.for_reader];
        let routes = views.into_iter().flatten().flatten();
        let replicas = routes.flat_map(|route| route.addresses.values().flatten());
        let brokers: BTreeSet<(&Address, bool)> = replicas.map(|(&id, to)| (to, id == 0)).collect();
        let hold = |(address, is_master)| self.routes.membership.hold(address, is_master);
        // The new holds exist before the old ones go, so a broker that stays keeps its session.
        self.holds = brokers.into_iter().map(hold).collect();
    }
}
