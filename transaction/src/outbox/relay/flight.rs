//! One batch's way to its destination, in a task of its own.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use rktmq_producer::{Delivery, Error, ErrorKind, Message, OrderKey, Outcome};
use tokio::time::Instant;

use super::Term;
use super::lane::{Destination, Job};
use super::store::Head;
use super::tail::{Clearance, Tail};
use crate::sql::{Expected, Place};

pub(super) struct Flight {
    pub(super) term: Arc<Term>,
    pub(super) topic: Arc<str>,
    pub(super) destination: Destination,
    pub(super) number: u64,
    /// Only a batch for one broker has it.
    pub(super) tail: Option<Tail>,
    pub(super) started: Instant,
}

/// What came of one message. Of one key, at most the first that is not sent has failed.
pub(super) enum Attempt {
    Sent(Place),
    /// The message itself is at fault.
    Refused(Error),
    /// Its destination is. One message of a batch bears that, so that an operator sees it.
    Failed(Error),
    /// Its row stays as it is, and is read again.
    Skipped,
}

pub(super) struct Landing {
    pub(super) flight: Flight,
    pub(super) attempts: Vec<(Head, Attempt)>,
    /// Rows that were sent before may be `ready` again.
    pub(super) must_rewind: bool,
}

/// A message that the producer has admitted.
struct Admitted {
    delivery: Delivery,
    /// `None` if an interceptor has sent it where nobody can look for it.
    id: Option<String>,
    /// What the producer pauses if it fails.
    key: Option<(String, OrderKey)>,
}

impl Flight {
    pub(super) async fn fly(mut self, jobs: Vec<Job>) -> Landing {
        let heads: Vec<Head> = jobs.iter().map(|job| job.head).collect();
        let clearance = self.clear().await;
        let must_rewind = matches!(clearance, Some(Clearance::Rewind));
        let mut attempts = match clearance {
            None => self.send(jobs, None).await,
            Some(Clearance::Go(fence)) => self.send(jobs, Some(fence)).await,
            Some(Clearance::Failed(error)) => vec![Attempt::Failed(error)],
            Some(Clearance::Wait | Clearance::Rewind) => Vec::new(),
        };
        if let Some(tail) = &mut self.tail
            && attempts.iter().any(|attempt| matches!(attempt, Attempt::Failed(_)))
        {
            tail.doubt();
        }
        attempts.resize_with(heads.len(), || Attempt::Skipped);
        Landing { flight: self, attempts: heads.into_iter().zip(attempts).collect(), must_rewind }
    }

    /// `None` if nothing is in the way, and no order needs a fence.
    async fn clear(&mut self) -> Option<Clearance> {
        if self.destination == Destination::Anywhere {
            return None;
        }
        let link = self.term.producer.client().link();
        let watch = link.watch_send_route(&link.namespace().wrap(&self.topic));
        let route = match watch.get().await.and_then(|route| route.check_writable().map(|()| route))
        {
            Ok(route) => route,
            Err(error) => return Some(Clearance::Failed(error)),
        };
        let (Destination::Broker(broker), Some(tail)) = (&self.destination, &mut self.tail) else {
            // The route is here, so the rows can be given their queues.
            return Some(Clearance::Wait);
        };
        if route.master(broker).is_none() {
            watch.suspect();
            let text =
                format!("{broker} has no master for topic {}, so its order keys wait", self.topic);
            return Some(Clearance::Failed(Error::new(ErrorKind::NoMaster, text)));
        }
        // A static topic's queues have other numbers than its brokers list.
        let listed = route.data().queues.iter().find(|data| data.broker_name == **broker);
        let listed = listed.filter(|_| !route.data().is_static());
        let queues = listed.map_or(u32::MAX, |data| data.read_queues);
        Some(tail.clear(&self.term, &self.topic, broker, queues).await)
    }

    async fn send(&mut self, jobs: Vec<Job>, fence: Option<Range<Instant>>) -> Vec<Attempt> {
        let started = Instant::now();
        let mut stopped_keys: HashSet<i64> = HashSet::new();
        let mut offered = Vec::with_capacity(jobs.len());
        for job in jobs {
            let key = job.head.key;
            // A message that is refused here pauses nothing in the producer.
            let admitted = match key {
                Some(key) if stopped_keys.contains(&key) => None,
                _ => Some(self.admit(job, fence.clone()).await),
            };
            if let Some(Err(_)) = admitted {
                stopped_keys.extend(key);
            }
            offered.push((key, admitted));
        }

        let mut results = Results::default();
        for (key, admitted) in offered {
            results.add(key, admitted).await;
        }
        // Only now: a key that was resumed earlier would let a follower pass the failure.
        for (topic, key) in results.paused_keys {
            self.term.producer.resume(&topic, key);
        }
        let stored =
            results.attempts.iter().zip(results.ids).filter_map(|(attempt, id)| match attempt {
                Attempt::Sent(place) => Some((id?, place)),
                _ => None,
            });
        let mut stored = stored.peekable();
        if let Some(tail) = self.tail.as_mut().filter(|_| stored.peek().is_some()) {
            let topic = self.topic.to_string();
            let expected = |(id, place): (String, &Place)| Expected {
                topic: topic.clone(),
                id,
                place: place.clone(),
                is_exact: true,
            };
            tail.renew(stored.map(expected), started);
        }
        results.attempts
    }

    async fn admit(&self, job: Job, fence: Option<Range<Instant>>) -> Result<Admitted, Error> {
        let Job { entry, queue, .. } = job;
        let mut message: Message = entry.message;
        let id = message.chosen_id().map(String::from);
        if !entry.is_intercepted {
            self.term.interception.run(&mut message)?;
        }
        let has_its_topic = message.topic() == &*self.topic;
        if let Some(queue) = queue.filter(|_| has_its_topic && message.chosen_queue().is_none()) {
            message = message.queue(queue);
        }
        let can_be_found =
            has_its_topic && !message.is_delayed() && message.chosen_id() == id.as_deref();
        let key = message.ordered_by().map(|key| (message.topic().to_owned(), key.clone()));
        match self.term.producer.enqueue_intercepted(message, fence).await {
            Ok(delivery) => Ok(Admitted { delivery, id: id.filter(|_| can_be_found), key }),
            Err(error) => Err(error.cause().clone()),
        }
    }
}

/// The results of a batch, as they are read in its order.
#[derive(Default)]
struct Results {
    attempts: Vec<Attempt>,
    ids: Vec<Option<String>>,
    stopped_keys: HashSet<i64>,
    paused_keys: HashSet<(String, OrderKey)>,
    has_sent: bool,
    has_failed: bool,
}

impl Results {
    async fn add(&mut self, key: Option<i64>, admitted: Option<Result<Admitted, Error>>) {
        let mut id = None;
        let attempt = match admitted {
            None => Attempt::Skipped,
            Some(Err(error)) => self.blame(key, error),
            Some(Ok(admitted)) => match admitted.delivery.await {
                Ok(_) if key.is_some_and(|key| self.stopped_keys.contains(&key)) => {
                    Attempt::Skipped
                }
                Ok(receipt) => {
                    self.has_sent = true;
                    id = admitted.id;
                    let offset = if id.is_some() { receipt.queue_offset() } else { -1 };
                    Attempt::Sent(Place { queue: receipt.queue().clone(), offset })
                }
                Err(error) => {
                    self.paused_keys.extend(admitted.key);
                    let never_started =
                        (error.kind(), error.outcome()) == (ErrorKind::Timeout, Outcome::NotStored);
                    if never_started && self.has_sent {
                        // The broker is storing messages, and the batch was only too long for its fence.
                        self.stopped_keys.extend(key);
                        Attempt::Skipped
                    } else {
                        self.blame(key, error.cause().clone())
                    }
                }
            },
        };
        self.attempts.push(attempt);
        self.ids.push(id);
    }

    fn blame(&mut self, key: Option<i64>, error: Error) -> Attempt {
        use ErrorKind::{Closed, EarlierFailed, Illegal, Intercepted, Invalid, Unsupported};
        let is_first_of_key = key.is_none_or(|key| self.stopped_keys.insert(key));
        match error.kind() {
            _ if !is_first_of_key => Attempt::Skipped,
            Closed => Attempt::Skipped,
            Invalid | Illegal | Unsupported | Intercepted | EarlierFailed => {
                Attempt::Refused(error)
            }
            _ if std::mem::replace(&mut self.has_failed, true) => Attempt::Skipped,
            _ => Attempt::Failed(error),
        }
    }
}
