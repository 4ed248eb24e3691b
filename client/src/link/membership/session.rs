//! The task that keeps one broker told of the client's groups.
//!
//! A broker runs heartbeats and unregistering on different threads, so either could overtake the
//! other. This task sends one round of them at a time and waits for the answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rktmq_protocol::Frame;
use rktmq_protocol::header::UnregisterClient;
use rktmq_protocol::heartbeat::{Heartbeat, ProducerData};
use rktmq_remoting::Address;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::events::GroupEvent;
use super::groups::{Group, Groups, Role};
use super::reply_path::ReplyPath;
use crate::error::Error;
use crate::link::requester::{Requester, parse};
use crate::lock;

/// The least time between two dials. Checks and replies have no way in until the next one.
const REDIAL: Duration = Duration::from_secs(1);
/// A broker that refused a heartbeat is not asked again sooner.
const RETRY: Duration = Duration::from_secs(5);

pub(super) enum Command {
    /// The group is new or has changed.
    Update(Group),
    /// Sends the group's heartbeat unless the broker has already accepted it, and tells the result.
    Confirm(Group, oneshot::Sender<Result<(), Error>>),
    /// The sender is dropped once the broker knows.
    Leave(Group, oneshot::Sender<()>),
    /// Whether some route has this broker as a master. Slaves hear only of consumers.
    SetMaster(bool),
    /// The connection has ended, and with it everything that the broker knew.
    Closed,
}

/// How a broker took its last heartbeats.
#[derive(Default)]
pub(super) struct Status(AtomicU8);

impl Status {
    const ACCEPTED: u8 = 1;
    const FAILED: u8 = 2;

    pub(super) fn has_accepted(&self) -> bool {
        self.0.load(Ordering::Relaxed) == Self::ACCEPTED
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.load(Ordering::Relaxed) == Self::FAILED
    }

    fn set(&self, accepted: bool) {
        self.0.store(if accepted { Self::ACCEPTED } else { Self::FAILED }, Ordering::Relaxed);
    }
}

pub(super) struct Session {
    broker: Address,
    is_master: bool,
    groups: Arc<Mutex<Groups>>,
    requester: Arc<Requester>,
    status: Arc<Status>,
    /// Each group that the broker has been sent, and whether it has accepted the group.
    told: BTreeMap<Group, bool>,
    reply_path: ReplyPath,
    sent_at: Instant,
    /// When to send all groups again.
    due: Instant,
}

/// What one round has to do.
#[derive(Default)]
struct Round {
    updates: BTreeSet<Group>,
    confirms: Vec<(Group, oneshot::Sender<Result<(), Error>>)>,
    leaves: Vec<(Group, oneshot::Sender<()>)>,
}

impl Session {
    pub(super) fn new(
        broker: Address,
        is_master: bool,
        groups: Arc<Mutex<Groups>>,
        requester: Arc<Requester>,
        status: Arc<Status>,
    ) -> Self {
        let (told, reply_path, now) = (BTreeMap::new(), ReplyPath::default(), Instant::now());
        Self {
            broker,
            is_master,
            groups,
            requester,
            status,
            told,
            reply_path,
            sent_at: now,
            due: now,
        }
    }

    /// Runs until the broker is in no route any more.
    pub(super) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut received: Vec<Command> = Vec::new();
        while timeout_at(self.due, commands.recv_many(&mut received, usize::MAX)).await != Ok(0) {
            let mut round = Round::default();
            for command in received.drain(..) {
                self.plan(command, &mut round);
            }
            self.send_leaves(round.leaves).await;
            if self.due <= Instant::now() {
                self.due = Instant::now() + self.requester.settings.heartbeat_interval;
                round.updates.extend(lock(&self.groups).all().cloned());
            }
            let failures = self.send_heartbeats(round.updates).await;
            for (group, confirm) in round.confirms {
                let _ = confirm.send(failures.get(&group).cloned().map_or(Ok(()), Err));
            }
        }
        // Otherwise the broker would list the groups for two more minutes.
        if !self.told.is_empty() {
            self.requester.pool.disconnect(&self.broker);
        }
    }

    fn plan(&mut self, command: Command, round: &mut Round) {
        match command {
            Command::Update(group) => drop(round.updates.insert(group)),
            Command::Confirm(group, confirm) => {
                if self.told.get(&group) != Some(&true) {
                    round.updates.insert(group.clone());
                }
                round.confirms.push((group, confirm));
            }
            Command::Leave(group, done) => round.leaves.push((group, done)),
            Command::SetMaster(is_master) => {
                self.is_master = is_master;
                self.due = Instant::now();
            }
            Command::Closed => {
                let has_successor = self.requester.pool.is_open(&self.broker);
                self.reply_path.connection_closed(has_successor, Instant::now());
                for accepted in self.told.values_mut() {
                    *accepted = false;
                }
                self.due = self.due.min(self.sent_at + REDIAL);
            }
        }
    }

    async fn send_leaves(&mut self, leaves: Vec<(Group, oneshot::Sender<()>)>) {
        let mut frames: Vec<Frame> = Vec::new();
        for (group, _) in &leaves {
            let (producer_group, consumer_group) = match self.told.remove_entry(group) {
                Some((Group::Producer(name), _)) => (Some(name), None),
                Some((Group::Consumer(name), _)) => (None, Some(name)),
                Some((Group::Replies, _)) | None => continue,
            };
            let client_id = self.requester.settings.id.clone();
            let request = UnregisterClient { client_id, producer_group, consumer_group };
            frames.push(Frame::request(&request));
        }
        // A broker without a connection has forgotten the groups already.
        if !frames.is_empty() && self.requester.pool.is_open(&self.broker) {
            join_all(frames.into_iter().map(|frame| self.send(frame))).await;
        }
    }

    /// Returns the error for each group that the broker did not accept.
    async fn send_heartbeats(&mut self, groups: BTreeSet<Group>) -> BTreeMap<Group, Error> {
        let mut failures: BTreeMap<Group, Error> = BTreeMap::new();
        let heartbeats = self.heartbeats(groups);
        if heartbeats.is_empty() {
            return failures;
        }
        self.sent_at = Instant::now();
        let requests = heartbeats.iter().map(|(_, heartbeat)| self.send(Frame::request(heartbeat)));
        let results: Vec<Result<(), Error>> = join_all(requests).await;
        self.status.set(results.iter().any(Result::is_ok));
        for ((groups, _), result) in heartbeats.into_iter().zip(results) {
            if let Err(error) = &result {
                tracing::debug!(%error, "a heartbeat failed");
                let pause = if error.code().is_some() { RETRY } else { REDIAL };
                self.due = self.due.min(self.sent_at + pause);
                failures.extend(groups.iter().map(|group| (group.clone(), error.clone())));
            }
            for group in groups {
                self.note_result(group, result.is_ok());
            }
        }
        failures
    }

    fn note_result(&mut self, group: Group, accepted: bool) {
        let listener = lock(&self.groups).listener(&group);
        let had_accepted = self.told.insert(group, accepted) == Some(true);
        if let Some(listener) = listener.filter(|_| accepted && !had_accepted) {
            listener(GroupEvent::Joined(self.broker.clone()));
        }
    }

    /// A broker adds a heartbeat's groups to those that it knows, so only these need to be named.
    /// Each consumer goes alone, because one denied topic fails the whole heartbeat.
    fn heartbeats(&mut self, groups: BTreeSet<Group>) -> Vec<(Vec<Group>, Heartbeat)> {
        if !self.requester.pool.is_open(&self.broker) {
            self.reply_path.start_over();
        }
        let client_id: &str = &self.requester.settings.id;
        let empty = || Heartbeat { client_id: client_id.into(), ..Heartbeat::default() };
        let (mut all, mut producers) = (Vec::new(), (Vec::new(), empty()));
        let table = lock(&self.groups);
        for group in groups {
            // A broker that has stepped down as master closes the connection if the heartbeats stop.
            let wants_producers = self.is_master || self.told.contains_key(&group);
            match table.role(&group) {
                Some(Role::Consumer(data)) => {
                    all.push((vec![group], Heartbeat { consumers: vec![data.clone()], ..empty() }));
                }
                Some(Role::Producer(name) | Role::TransactionProducer(name)) if wants_producers => {
                    producers.1.producers.push(ProducerData { group: name.clone() });
                    producers.0.push(group);
                }
                Some(Role::Replies) if wants_producers => {
                    all.push((
                        vec![group],
                        self.reply_path.next_heartbeat(client_id, Instant::now()),
                    ));
                }
                _ => {}
            }
        }
        if !producers.0.is_empty() {
            all.push(producers);
        }
        all
    }

    async fn send(&self, frame: Frame) -> Result<(), Error> {
        let response = self.requester.request(&self.broker, frame, self.requester.deadline()).await;
        parse(&self.broker, &response.map_err(Error::with_route_hint)?)
    }
}
