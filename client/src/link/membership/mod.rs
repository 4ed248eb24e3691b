//! Joining and leaving groups, and the requests that brokers send to their members.
//!
//! Brokers learn of a client's groups only from heartbeats. Every broker in a route that is in
//! use has a [session](session) that sends them, on the client's control connection to it.

mod events;
mod groups;
mod reply_path;
mod session;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rktmq_protocol::heartbeat::Subscription;
use rktmq_protocol::{RequestCode, ResponseCode};
use rktmq_remoting::{Address, Handler, ServerRequest};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{timeout, timeout_at};

pub use self::events::{Answer, Check, GroupEvent, Question};
pub use self::groups::Role;
use self::groups::{Group, Groups};
pub(crate) use self::reply_path::reply_id;
use self::session::{Command, Session, Status};
use crate::error::{Error, ErrorKind};
use crate::link::requester::{Requester, closed};
use crate::link::tasks::Tasks;
use crate::lock;

/// How long the other brokers get once one has accepted a group.
const GRACE: Duration = Duration::from_millis(200);

/// The groups and the brokers' sessions. The control connections report to this.
#[derive(Default)]
pub(crate) struct Tables {
    groups: Arc<Mutex<Groups>>,
    brokers: Mutex<BTreeMap<Address, Broker>>,
}

struct Broker {
    commands: mpsc::UnboundedSender<Command>,
    status: Arc<Status>,
    /// How many routes list it, and how many of those as a master.
    holds: usize,
    master_holds: usize,
}

impl Tables {
    fn tell_all(&self, mut command: impl FnMut() -> Command) {
        for broker in lock(&self.brokers).values() {
            let _ = broker.commands.send(command());
        }
    }
}

impl Handler for Tables {
    fn request(&self, request: ServerRequest) {
        let group = Group::of_request(&request.frame);
        match group.and_then(|group| lock(&self.groups).listener(&group)) {
            Some(listener) => GroupEvent::of_request(request).into_iter().for_each(&*listener),
            // Silence means "unknown", and the broker asks again.
            None if request.frame.request_code() == RequestCode::CHECK_TRANSACTION_STATE => {
                tracing::warn!(broker = %request.from, "a broker asked about a transaction of a group that this client does not run");
            }
            None => {
                request
                    .respond(request.frame.response(ResponseCode::REQUEST_CODE_NOT_SUPPORTED, &()));
            }
        }
    }

    fn closed(&self, server: &Address) {
        if let Some(broker) = lock(&self.brokers).get(server) {
            let _ = broker.commands.send(Command::Closed);
        }
    }
}

#[derive(Clone)]
pub(crate) struct Membership {
    tables: Arc<Tables>,
    requester: Arc<Requester>,
    tasks: Tasks,
}

impl Membership {
    pub(crate) fn new(tables: Arc<Tables>, requester: Arc<Requester>, tasks: Tasks) -> Self {
        Self { tables, requester, tasks }
    }

    pub(crate) fn join(
        &self,
        role: Role,
        on_event: impl Fn(GroupEvent) + Send + Sync + 'static,
    ) -> Result<Registration, Error> {
        self.requester.check_open()?;
        let group = Group::of_role(&role);
        if lock(&self.tables.groups).join(role, Arc::new(on_event))? {
            self.tables.tell_all(|| Command::Update(group.clone()));
        }
        Ok(Registration { membership: self.clone(), group, has_left: false })
    }

    /// Keeps a broker told of all groups for as long as the result lives.
    pub(crate) fn hold(&self, address: &Address, is_master: bool) -> BrokerHold {
        let mut brokers = lock(&self.tables.brokers);
        let broker = brokers.entry(address.clone()).or_insert_with(|| {
            let ((commands, received), status) = (mpsc::unbounded_channel(), Arc::default());
            let (groups, requester) = (self.tables.groups.clone(), self.requester.clone());
            let session =
                Session::new(address.clone(), is_master, groups, requester, Arc::clone(&status));
            self.tasks.spawn(session.run(received));
            Broker { commands, status, holds: 0, master_holds: 0 }
        });
        if is_master && broker.master_holds == 0 && broker.holds > 0 {
            let _ = broker.commands.send(Command::SetMaster(true));
        }
        broker.holds += 1;
        broker.master_holds += usize::from(is_master);
        BrokerHold { tables: self.tables.clone(), address: address.clone(), is_master }
    }

    /// Whether a broker accepted its last heartbeat.
    pub(crate) fn is_answering(&self, address: &Address) -> bool {
        lock(&self.tables.brokers).get(address).is_some_and(|broker| broker.status.has_accepted())
    }

    /// Leaves every group, and waits until brokers know.
    pub(crate) async fn leave_all(&self) {
        let groups: Groups = std::mem::take(&mut *lock(&self.tables.groups));
        join_all(groups.all().map(|group| self.tell_left(group))).await;
    }

    /// Queues the requests at once. The future waits for them, up to the request timeout.
    fn tell_left(&self, group: &Group) -> impl Future<Output = ()> + Send + use<> {
        let mut answers: Vec<oneshot::Receiver<()>> = Vec::new();
        self.tables.tell_all(|| {
            let (done, answer) = oneshot::channel();
            answers.push(answer);
            Command::Leave(group.clone(), done)
        });
        let deadline = self.requester.deadline();
        async move { drop(timeout_at(deadline, join_all(answers)).await) }
    }
}

/// A route's claim on one of its brokers.
pub(crate) struct BrokerHold {
    tables: Arc<Tables>,
    address: Address,
    is_master: bool,
}

impl Drop for BrokerHold {
    fn drop(&mut self) {
        let mut brokers = lock(&self.tables.brokers);
        let Some(broker) = brokers.get_mut(&self.address) else { return };
        broker.holds -= 1;
        broker.master_holds -= usize::from(self.is_master);
        if broker.holds == 0 {
            brokers.remove(&self.address);
        } else if self.is_master && broker.master_holds == 0 {
            let _ = broker.commands.send(Command::SetMaster(false));
        }
    }
}

/// A place in a group. Dropping it leaves the group.
pub struct Registration {
    membership: Membership,
    group: Group,
    has_left: bool,
}

impl Registration {
    /// Sends the group's heartbeat to a broker now, and waits for its answer. The broker must be in
    /// a route that is being watched.
    pub async fn confirm(&self, broker: &Address) -> Result<(), Error> {
        if let Some(session) = lock(&self.membership.tables.brokers).get(broker) {
            let _ = session.commands.send(Command::Update(self.group.clone()));
        }
        self.accepted_by(broker).await
    }

    /// Waits until these brokers know the group. Once one does, those that are slow or down are
    /// not waited for. This costs no request where the group has been accepted before.
    pub async fn announce(&self, brokers: impl IntoIterator<Item = &Address>) -> Result<(), Error> {
        let mut brokers: Vec<&Address> = brokers.into_iter().collect();
        {
            let sessions = lock(&self.membership.tables.brokers);
            let has_failed = |to: &Address| sessions.get(to).is_some_and(|s| s.status.has_failed());
            if !brokers.iter().all(|to| has_failed(to)) {
                brokers.retain(|to| !has_failed(to));
            }
        }
        let mut answers: FuturesUnordered<_> =
            brokers.into_iter().map(|broker| self.accepted_by(broker)).collect();
        let mut result: Result<(), Error> = Ok(());
        while let Some(answer) = answers.next().await {
            result = answer;
            if result.is_ok() {
                let _ = timeout(GRACE, answers.count()).await;
                break;
            }
        }
        result
    }

    /// Replaces a consumer's subscriptions, which have wire names.
    pub fn set_subscriptions(&self, subscriptions: Vec<Subscription>) {
        let tables = &self.membership.tables;
        if let Some(Role::Consumer(data)) = lock(&tables.groups).role_mut(&self.group) {
            data.subscriptions = subscriptions;
        }
        tables.tell_all(|| Command::Update(self.group.clone()));
    }

    /// Leaves the group, and waits until brokers know.
    pub async fn unregister(mut self) {
        if let Some(told) = self.leave() {
            told.await;
        }
    }

    async fn accepted_by(&self, broker: &Address) -> Result<(), Error> {
        self.membership.requester.check_open()?;
        let (confirm, answer) = oneshot::channel();
        match lock(&self.membership.tables.brokers).get(broker) {
            Some(session) => {
                drop(session.commands.send(Command::Confirm(self.group.clone(), confirm)))
            }
            None => {
                return Err(Error::new(ErrorKind::NoMaster, format!("{broker} is in no route")));
            }
        }
        answer.await.unwrap_or_else(|_| Err(closed()))
    }

    fn leave(&mut self) -> Option<impl Future<Output = ()> + Send + use<>> {
        if std::mem::replace(&mut self.has_left, true) {
            return None;
        }
        // The lock is held while sessions are told, so that they hear of a later join after this.
        let mut groups = lock(&self.membership.tables.groups);
        groups.leave(&self.group).then(|| self.membership.tell_left(&self.group))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        drop(self.leave());
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.group).finish()
    }
}
