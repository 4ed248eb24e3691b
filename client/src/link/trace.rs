//! Sends the records of RocketMQ's message trace, for producers and consumers.
//!
//! Trace is a best effort, and never holds up the messages that it is about. Records gather in
//! batches, and each batch becomes one message. They are dropped if too many batches are waiting,
//! or if no broker takes them.

use std::collections::VecDeque;
use std::fmt::{Display, Write};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rktmq_protocol::{IdGenerator, Message, Prepared, SendRequest, name};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, ErrorKind};
use crate::link::routes::RouteWatch;
use crate::link::tasks::concurrently;
use crate::link::{Link, is_weak_success};
use crate::lock;
use crate::start::epoch_ms;

const GROUP: &str = "_INNER_TRACE_PRODUCER";
/// How long a batch that is not full waits for more records.
const LINGER: Duration = Duration::from_millis(100);
const MAX_WAITING_BATCHES: usize = 48;
/// Batches share the control connection with heartbeats and commits, so only a few go at once.
const MAX_BATCHES_IN_FLIGHT: usize = 4;
const MAX_TEXT_BYTES: usize = 48 << 10;
/// Brokers find records by a message's keys, which must fit into its properties.
const MAX_KEY_BYTES: usize = 16 << 10;

/// Takes trace records, and sends them from a task of its own. Dropping it ends that task.
pub struct TraceWriter {
    shared: Arc<Shared>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// Hears how many records were dropped, and why.
type Report = Box<dyn Fn(u64, Error) + Send + Sync>;

struct Shared {
    state: Mutex<State>,
    /// Notified at each new batch, and at the close.
    changed: Notify,
    report: Report,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    is_closed: bool,
    /// The records that are waiting or in flight.
    unsent: u64,
    /// The records that found no room, and have not been reported yet.
    overflowed: u64,
    dropped: u64,
}

#[derive(Default)]
struct Batch {
    text: String,
    /// The ids and keys of the messages that the records are about, each followed by a space.
    keys: String,
    records: u64,
}

impl TraceWriter {
    /// What Java writes for a tag or keys that are not there.
    pub const ABSENT: &str = "null";
    /// The region of a broker that names none.
    pub const DEFAULT_REGION: &str = "DefaultRegion";

    /// Starts writing to `topic`. `report` hears how many records were dropped, and why.
    pub fn start(
        link: &Arc<Link>,
        topic: &str,
        report: impl Fn(u64, Error) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        name::check_writable_topic(topic).map_err(|error| Error::from(error).context("trace"))?;
        let topic: String = link.namespace().topic(topic)?;
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            changed: Notify::new(),
            report: Box::new(report),
        });
        let route: RouteWatch = link.watch_send_route(&topic);
        let group: String = link.namespace().wrap(GROUP).into_owned();
        let sender = Sender { link: link.clone(), group, topic, route, ids: IdGenerator::new() };
        let task = AbortOnDropHandle::new(tokio::spawn(sender.run(shared.clone())));
        Ok(Self { shared, task: Mutex::new(Some(task)) })
    }

    /// Adds a record about the message with this id and these keys, by which it can be found.
    pub fn write(&self, id: &str, keys: Option<&str>, fields: &[&dyn Display]) {
        let keys: &str = keys.unwrap_or_default();
        let mut state = lock(&self.shared.state);
        let has_room = state.batches.back().is_some_and(|batch| {
            batch.text.len() < MAX_TEXT_BYTES
                && batch.keys.len() + id.len() + keys.len() < MAX_KEY_BYTES
        });
        if !has_room {
            if state.batches.len() == MAX_WAITING_BATCHES {
                state.overflowed += 1;
                state.dropped += 1;
                return;
            }
            state.batches.push_back(Batch::default());
            self.shared.changed.notify_one();
        }
        state.unsent += 1;
        let batch: &mut Batch = state.batches.back_mut().expect("there is a batch with room");
        batch.records += 1;
        batch.keys.extend([id, " ", keys, " "]);
        for field in fields {
            let _ = write!(batch.text, "{field}");
            batch.text.push('\u{1}');
        }
        batch.text.pop();
        batch.text.push('\u{2}');
    }

    /// How many records found no room or could not be sent.
    pub fn dropped(&self) -> u64 {
        lock(&self.shared.state).dropped
    }

    /// Sends the waiting records, and drops those that are left after `limit`.
    pub async fn close_within(&self, limit: Duration) {
        let Some(task) = lock(&self.task).take() else { return };
        lock(&self.shared.state).is_closed = true;
        self.shared.changed.notify_one();
        let _ = timeout(limit, task).await;
        let unsent: u64 = lock(&self.shared.state).unsent;
        let cause = Error::new(ErrorKind::Timeout, "the close could not wait for them");
        self.shared.finish(unsent, Err(cause));
    }
}

impl Shared {
    async fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        while !condition(&lock(&self.state)) {
            self.changed.notified().await;
        }
    }

    /// Accounts for records that have been sent or given up, and reports all new losses.
    fn finish(&self, records: u64, result: Result<(), Error>) {
        let mut state = lock(&self.state);
        // An aborted task may still finish a batch that the close has already given up.
        let records = records.min(state.unsent);
        state.unsent -= records;
        state.dropped += if result.is_err() { records } else { 0 };
        let overflowed: u64 = std::mem::take(&mut state.overflowed);
        drop(state);
        if let Err(error) = result
            && records > 0
        {
            (self.report)(records, error.context("trace records were dropped"));
        }
        if overflowed > 0 {
            let text = "trace records were dropped, because they came too fast";
            (self.report)(overflowed, Error::new(ErrorKind::Busy, text));
        }
    }
}

struct Sender {
    link: Arc<Link>,
    group: String,
    topic: String,
    route: RouteWatch,
    ids: IdGenerator,
}

impl Sender {
    async fn run(self, shared: Arc<Shared>) {
        // Each writer keeps to one queue for as long as that works. So a broker that is down costs
        // one timeout, and not one in every round.
        let mut turn: usize = RandomState::new().hash_one(()) as u16 as usize;
        loop {
            shared.wait_until(|state| state.is_closed || !state.batches.is_empty()).await;
            let is_full = shared.wait_until(|state| state.is_closed || state.batches.len() > 1);
            let _ = timeout(LINGER, is_full).await;
            let batches: Vec<Batch> = {
                let waiting = &mut lock(&shared.state).batches;
                // The last batch goes on filling while there are full ones to send.
                let count = (waiting.len().saturating_sub(1)).clamp(1, MAX_BATCHES_IN_FLIGHT);
                if waiting.is_empty() {
                    return;
                }
                waiting.drain(..count).collect()
            };
            let counts: Vec<u64> = batches.iter().map(|batch| batch.records).collect();
            let sends = batches.into_iter().map(|batch| self.send(batch, turn));
            for (records, sent) in counts.into_iter().zip(concurrently(sends.collect()).await) {
                shared.finish(records, sent.map(|queue| turn = queue));
            }
        }
    }

    /// Tries each broker once, from the queue at `turn`. Returns the place of the queue that worked.
    async fn send(&self, batch: Batch, turn: usize) -> Result<usize, Error> {
        let mut keys: Vec<&str> = batch.keys.split([' ', '\u{1}']).collect();
        keys.retain(|key| !key.is_empty());
        keys.sort_unstable();
        keys.dedup();
        let now_ms: i64 = epoch_ms(SystemTime::now());
        let message = Message::new(&self.topic, batch.text).keys(keys);
        message.validate()?;
        let message = Prepared::new(message, self.ids.next(now_ms));

        let route = self.route.get().await?;
        route.check_writable()?;
        let (queues, mut tried) = (route.write_queues(), Vec::<&str>::new());
        let mut last_error: Option<Error> = None;
        for place in (0..queues.len()).map(|step| (turn + step) % queues.len()) {
            let queue = &queues[place];
            let Some(master) = route.master(&queue.broker) else { continue };
            if tried.contains(&&*queue.broker) {
                continue;
            }
            tried.push(&queue.broker);
            let request = SendRequest::new(&self.group, queue, now_ms, [&message])?;
            match self.link.call(master, &request).await {
                Err(error) if !is_weak_success(&error) => last_error = Some(error),
                _ => return Ok(place),
            }
            self.route.suspect();
        }
        Err(last_error.expect("a writable route has a queue with a master"))
    }
}
