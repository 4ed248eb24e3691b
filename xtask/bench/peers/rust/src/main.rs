//! rocketmq-client-rust: `peer NAME_SERVER`.

#![recursion_limit = "256"]

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bench::{Job, Mode, Outcome, Tally};
use rocketmq_client_rust::{ClientResult, ClientRuntime, ClientRuntimeConfig, DefaultMQProducer};
use rocketmq_client_rust::{SendResult, SendStatus};
use rocketmq_model::common::message::message_single::Message;
use rocketmq_observability::TelemetryRuntimeGuard;
use rocketmq_runtime::RuntimeOwner;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

const STARTS: usize = 4096;
const ORDER_KEYS: usize = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    let name_server = std::env::args().nth(1).ok_or("give the name server's address")?;
    let (owner, telemetry) = (RuntimeOwner::new()?, TelemetryRuntimeGuard::noop());
    let context = owner.root_context().component("client");
    let runtime =
        ClientRuntime::try_new(context, ClientRuntimeConfig::default(), telemetry.handle())?;
    owner.block_on(async {
        let builder = DefaultMQProducer::builder(runtime).producer_group("bench-rust");
        let mut producer = builder.name_server_addr(name_server).send_msg_timeout(30_000).build();
        producer.start().await?;
        for line in std::io::stdin().lines() {
            let outcome = run(&mut producer, line?.parse()?).await?;
            println!("{}", serde_json::to_string(&outcome)?);
        }
        Ok(())
    })
}

async fn run(producer: &mut DefaultMQProducer, job: Job) -> ClientResult<Outcome> {
    let mut random = vec![0; job.size + STARTS];
    fastrand::Rng::with_seed(1).fill(&mut random);
    let run = Arc::new(Run {
        producer: producer.clone(),
        random,
        tally: Tally::default(),
        offered: AtomicU64::new(0),
        room: Semaphore::new(job.width() - 1),
        started: Instant::now(),
        job,
    });
    let mut tasks = JoinSet::new();
    if run.job.mode == Mode::Ordered {
        // One sender for each queue, since concurrent sends may overtake each other.
        let mut lanes = Vec::new();
        for queue in producer.fetch_publish_message_queues(&run.job.topic).await? {
            let (lane, mut offers) = mpsc::unbounded_channel::<(Instant, Message)>();
            lanes.push(lane);
            let run = run.clone();
            tasks.spawn(async move {
                while let Some((at, message)) = offers.recv().await {
                    run.record(at, run.producer.send_to_queue(message, queue.clone()).await);
                    run.room.add_permits(1);
                }
            });
        }
        for (number, offer) in std::iter::from_fn(|| run.next()).enumerate() {
            lanes[number % ORDER_KEYS % lanes.len()].send(offer).expect("the sender is alive");
            run.room.acquire().await.expect("the semaphore is open").forget();
        }
    } else {
        // Its callback API spawns a task for each message; lasting tasks cost less.
        for _ in 0..run.job.width() {
            let run = run.clone();
            tasks.spawn(async move {
                while let Some((at, message)) = run.next() {
                    run.record(at, run.producer.send(message).await);
                }
            });
        }
    }
    tasks.join_all().await;
    Ok(run.tally.outcome(run.started.elapsed()))
}

struct Run {
    job: Job,
    producer: DefaultMQProducer,
    random: Vec<u8>,
    tally: Tally,
    offered: AtomicU64,
    room: Semaphore,
    started: Instant,
}

impl Run {
    fn next(&self) -> Option<(Instant, Message)> {
        let (now, number) = (Instant::now(), self.offered.fetch_add(1, Relaxed));
        let is_in_time = now - self.started < Duration::from_millis(self.job.millis);
        (is_in_time && number < self.job.messages).then(|| {
            let body = &self.random[number as usize % STARTS..][..self.job.size];
            let message = Message::builder().topic(self.job.topic.as_str()).body_slice(body);
            (now, message.tags("tag").key(number.to_string()).build_unchecked())
        })
    }

    fn record(&self, offered: Instant, result: ClientResult<Option<SendResult>>) {
        let result = match result {
            Ok(Some(sent)) if sent.send_status == SendStatus::SendOk => Ok(()),
            other => Err(format!("{other:?}")),
        };
        self.tally.record(result, 1, offered.elapsed());
    }
}
