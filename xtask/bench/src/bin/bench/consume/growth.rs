//! What a consumer costs with ten times the queues, topics, keys, members or body size.

use anyhow::Result;
use bench::read_job::{ReadJob, ReadMode};
use bench::{Job, Mode, QUEUES};

use super::{drain, feed};
use crate::process::Sample;
use crate::programs::{Kind, Program};
use crate::stage::Stage;
use crate::table::Figure;
use crate::targets::{Check, Goal};
use crate::wide::interleave;

const MESSAGES: u64 = 160_000;

#[derive(Clone, Copy)]
struct Shape {
    /// On each of the two brokers.
    queues: u32,
    topics: usize,
    /// With keys, the messages are read in order.
    keys: Option<u64>,
    members: usize,
    body_bytes: u32,
}

const USUAL: Shape = Shape { queues: QUEUES, topics: 1, keys: None, members: 1, body_bytes: 128 };

/// Each dimension, with its usual size and ten times that.
fn pairs() -> [(&'static str, [Shape; 2]); 5] {
    [
        ("16 to 160 queues", [8, 80].map(|queues| Shape { queues, ..USUAL })),
        ("20 to 200 topics", [20, 200].map(|topics| Shape { topics, queues: 1, ..USUAL })),
        ("1,000 to 10,000 keys", [1000, 10_000].map(|keys| Shape { keys: Some(keys), ..USUAL })),
        ("2 to 20 members", [2, 20].map(|members| Shape { members, ..USUAL })),
        ("300 to 3,000 B", [300, 3000].map(|body_bytes| Shape { body_bytes, ..USUAL })),
    ]
}

pub(crate) fn measure(stage: &Stage, pops: &[bool], rounds: u8) -> Result<Vec<Check>> {
    let program = Program::wide_consumer(Kind::Rktmq, false)?;
    let mut checks = Vec::new();
    let mut groups = 0;
    for (index, (name, shapes)) in pairs().into_iter().enumerate() {
        let topics = ["small", "large"].map(|size| format!("growth-{index}-{size}"));
        for (shape, topic) in shapes.iter().zip(&topics) {
            shape.fill(stage, topic)?;
        }
        for &pops in pops {
            let label = format!("{}, {name}", if pops { "pop" } else { "pull" });
            let mut processes = [stage.start_consumer(&program)?, stage.start_consumer(&program)?];
            let samples = interleave(&label, &["usual", "ten times"], rounds, |at| {
                groups += 1;
                let job = shapes[at].job(stage, &topics[at], pops);
                drain(&mut processes[at], &ReadJob { group: format!("growth-{groups}"), ..job })
            })?;
            let mut check = |what: &str, value: fn(&Sample) -> f64| {
                let [usual, large] = [0, 1].map(|at| Figure::of(&samples[at], value).median);
                checks.push(Check::new(
                    format!("{label}: {what}"),
                    large / usual,
                    Goal::AtMost(10.0),
                ));
            };
            check("time", |sample| 1.0 / sample.outcome.rate());
            check("CPU", |sample| sample.cpu_us_per_msg);
            check("RSS", |sample| sample.rss_mib);
        }
    }
    Ok(checks)
}

impl Shape {
    fn fill(self, stage: &Stage, topic: &str) -> Result<()> {
        let job = Job { topics: self.topics, ..Job::new(Mode::Enqueue, topic, MESSAGES) };
        let topics = job.topic_names();
        stage.create(&topics, self.queues)?;
        feed::store(stage, &job, |number| {
            let topic = &topics[(number * self.topics as u64 / MESSAGES) as usize];
            let message = feed::message(topic, number, self.body_bytes, &[]);
            match self.keys {
                Some(keys) => message.order_key((number % keys) as i32),
                None => message.queue(feed::in_turn(number, self.queues)),
            }
        })
    }

    fn job(self, stage: &Stage, topic: &str, pops: bool) -> ReadJob {
        let mode = match (pops, self.keys) {
            (false, None) => ReadMode::Drain,
            (false, Some(_)) => ReadMode::DrainByKey,
            (true, None) => ReadMode::Pop,
            (true, Some(_)) => ReadMode::PopByKey,
        };
        let job = ReadJob::new(mode, &stage.name_server, topic, MESSAGES);
        ReadJob { topics: self.topics, members: self.members, ..job }
    }
}
