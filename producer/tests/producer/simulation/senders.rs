//! Callers that use every way to send, and often give up on one.

use std::time::Duration;

use fastrand::Rng;
use rktmq_producer::{DelayLevel, Message, Outcome, Producer, Queue, SendError};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::book::Book;
use super::{TOPICS, pick};
#[allow(unused_imports)]
use crate::rig::{ms, noise, secs};

pub(super) const KINDS: [&str; 10] = [
    "delivery held, then dropped",
    "stream of one key",
    "enqueue that waited for room",
    "enqueue cancelled",
    "delivery dropped",
    "send cancelled",
    "one-way send",
    "explicit batch",
    "flush",
    "flush cancelled",
];

struct Sender {
    index: usize,
    producer: Producer,
    book: Book,
    rng: Rng,
    awaiting: Vec<JoinHandle<()>>,
}

/// Returns the tasks that wait for its deliveries.
pub(super) async fn run(
    index: usize,
    producer: Producer,
    book: Book,
    rng: Rng,
) -> Vec<JoinHandle<()>> {
    let mut sender = Sender { index, producer, book, rng, awaiting: Vec::new() };
    for _ in 0..sender.rng.usize(5..20) {
        let pause = pick(&mut sender.rng, &[0, 5, 200, 3000]);
        sleep(ms(sender.rng.u64(..=pause))).await;
        match sender.rng.u8(..14) {
            0 => sender.send().await,
            1 => sender.send_oneway().await,
            2 => sender.send_batch().await,
            3 | 4 => sender.flush().await,
            5 | 6 => sender.resume(),
            7 => sender.stream().await,
            _ => {
                for _ in 0..sender.rng.usize(1..15) {
                    let message = sender.message(true);
                    sender.enqueue(message).await;
                }
            }
        }
    }
    sender.awaiting
}

impl Sender {
    /// Each key belongs to one sender, so its messages are admitted in the order of their numbers.
    fn key(&mut self) -> String {
        format!("{}-{}", self.index, self.rng.u8(..3))
    }

    fn topic(&mut self) -> &'static str {
        TOPICS[usize::from(self.rng.u8(..4) == 0)]
    }

    fn plain_message(&mut self, topic: &str) -> Message {
        let rng = &mut self.rng;
        let body = if self.book.settings().has_large_bodies && rng.u8(..6) == 0 {
            noise(pick(rng, &[10_000, 20_000, 20_000, 100_000, 300_000]))
        } else {
            vec![rng.u8(..); pick(rng, &[1, 10, 10, 10, 100, 100, 100, 1000, 1000, 5000])].into()
        };
        Message::new(topic, body).tag(rng.u8(..).to_string())
    }

    fn message(&mut self, may_be_delayed: bool) -> Message {
        let topic = self.topic();
        let message = self.plain_message(topic);
        match self.rng.u8(..20) {
            0..8 => message.order_key(self.key()),
            8 => message.queue(Queue::new("broker-a", self.rng.u32(..4))),
            9 if may_be_delayed => message.delay_level(DelayLevel::SECONDS_1),
            10 if may_be_delayed => message.deliver_after(secs(2)),
            _ => message,
        }
    }

    /// A message for a call that waits for its result.
    fn offer(&mut self) -> (usize, Message) {
        let message = self.message(true);
        self.book.offer(message, true)
    }

    fn resume(&mut self) {
        if self.rng.bool() {
            self.book.resume(None);
            return self.producer.resume_all();
        }
        let (topic, key) = (self.topic(), self.key());
        self.book.resume(Some((topic.into(), key.clone())));
        self.producer.resume(topic, key);
    }

    /// Often more than the producer has room for, so that a failure meets a call that waits.
    async fn stream(&mut self) {
        let (topic, key) = (self.topic(), self.key());
        for _ in 0..self.rng.usize(10..50) {
            let message = self.plain_message(topic).order_key(key.as_str());
            self.enqueue(message).await;
        }
        self.book.saw("stream of one key");
    }

    fn patience(&mut self) -> Duration {
        ms(pick(&mut self.rng, &[0, 20, 1000, 300_000, 300_000, 300_000]))
    }

    async fn enqueue(&mut self, message: Message) {
        let ((number, message), patience) = (self.book.offer(message, false), self.patience());
        let start = tokio::time::Instant::now();
        let delivery = match timeout(patience, self.producer.enqueue(message)).await {
            Ok(Ok(delivery)) => delivery,
            Ok(Err(error)) => return self.book.check_heard(number, Err(heard(&error, 0))),
            Err(_) => {
                self.book.lock().entries[number].withdrawn = true;
                return self.book.saw("enqueue cancelled");
            }
        };
        self.book.accept(number);
        if !start.elapsed().is_zero() {
            self.book.saw("enqueue that waited for room");
        }
        if self.rng.u8(..8) == 0 {
            self.book.abandon(number);
            return self.book.saw("delivery dropped");
        }
        let book = self.book.clone();
        if self.rng.u8(..5) == 0 {
            let hold = ms(self.rng.u64(..12_000));
            return self.awaiting.push(tokio::spawn(async move {
                sleep(hold).await;
                drop(delivery);
                book.abandon(number);
                book.saw("delivery held, then dropped");
            }));
        }
        self.awaiting.push(tokio::spawn(async move {
            let result = delivery.await;
            let result = result.as_ref().map(|receipt| receipt.id().as_str());
            book.check_heard(number, result.map_err(|error| heard(error, 0)));
        }));
    }

    async fn send(&mut self) {
        let ((number, message), patience) = (self.offer(), self.patience());
        match timeout(patience, self.producer.send(message)).await {
            Ok(Ok(receipt)) => self.book.check_heard(number, Ok(receipt.id().as_str())),
            Ok(Err(error)) => self.book.check_heard(number, Err(heard(&error, 0))),
            Err(_) => {
                self.book.abandon(number);
                self.book.saw("send cancelled");
            }
        }
    }

    async fn send_oneway(&mut self) {
        let ((number, message), patience) = (self.offer(), self.patience());
        if let Ok(result) = timeout(patience, self.producer.send_oneway(message)).await {
            let result = result.as_ref().map(|id| id.as_str());
            self.book.check_heard(number, result.map_err(|error| heard(error, 0)));
            self.book.saw("one-way send");
        } else {
            self.book.abandon(number);
        }
    }

    async fn send_batch(&mut self) {
        let (message, patience) = (self.message(false), self.patience());
        let offers = (0..self.rng.usize(1..5)).map(|_| self.book.offer(message.clone(), true));
        let (numbers, messages): (Vec<usize>, Vec<Message>) = offers.unzip();
        let Ok(result) = timeout(patience, self.producer.send_batch(messages)).await else {
            return numbers.into_iter().for_each(|number| self.book.abandon(number));
        };
        for (index, number) in numbers.into_iter().enumerate() {
            let result = result.as_ref().map(|receipts| receipts[index].id().as_str());
            self.book.check_heard(number, result.map_err(|error| heard(error, index)));
        }
        self.book.saw("explicit batch");
    }

    async fn flush(&mut self) {
        let (began, patience) = (self.book.begin_flush(), self.patience());
        match timeout(patience, self.producer.flush()).await {
            Ok(report) => {
                self.book.end_flush(began, Some(report));
                self.book.saw("flush");
            }
            Err(_) => self.book.saw("flush cancelled"),
        }
    }
}

fn heard(error: &SendError, index: usize) -> (&str, Outcome) {
    assert!(index < error.messages().len(), "one result: {error} hands no message back");
    (error.ids()[index].as_str(), error.outcome())
}
