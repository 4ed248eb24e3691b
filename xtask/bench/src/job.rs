//! What a client is asked to do, and what it answers.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use clap::{Args, ValueEnum};
use rktmq_producer::Compression;
use serde::{Deserialize, Serialize};

/// The queues of a topic on each of the two brokers.
pub const QUEUES: u32 = 8;
pub(crate) const GROUP: &str = "bench";

/// A way to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// One awaited send at a time
    Single,
    /// 64 senders
    Concurrent,
    /// 1,024 in flight
    Pipelined,
    /// The same with batching off
    Unbatched,
    /// 1,000 order keys and 1,024 outstanding
    Ordered,
    /// Only the producer's own limits hold the sender back. For rktmq alone; has no latencies.
    #[value(hide = true)]
    Enqueue,
    /// One sender of one-way messages
    Oneway,
    /// 1,024 in flight, with the shortest delay level
    Delayed,
    /// 32 senders of explicit batches of 32
    Batch,
    /// 64 senders of requests, which the same process answers
    Request,
    /// 64 senders of half messages, each committed at once
    Transaction,
    /// Builds a message and its request, and sends nothing
    Encode,
    /// Decodes the answer to a pull, and sends nothing
    Decode,
}

/// A way in which a job differs from the default settings and from random bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Extra {
    /// Bodies are cut from the file orders.json in the working folder
    Json,
    /// Of 100 bodies of JSON, one has 1 MiB, 19 have 8 KiB and 80 have 300 B
    Mixed,
    /// LZ4 in place of zlib
    Lz4,
    /// zstd in place of zlib
    Zstd,
    /// RocketMQ's message trace
    Trace,
}

impl Mode {
    /// The modes that all clients have.
    pub const COMPARED: [Self; 5] =
        [Self::Single, Self::Concurrent, Self::Pipelined, Self::Unbatched, Self::Ordered];

    /// How many messages are without a result at once.
    pub fn outstanding(self) -> usize {
        match self {
            Self::Single | Self::Oneway => 1,
            Self::Batch => 32,
            Self::Concurrent | Self::Request | Self::Transaction => 64,
            _ => 1024,
        }
    }

    /// Whether its messages reach a broker.
    pub fn stores(self) -> bool {
        !matches!(self, Self::Encode | Self::Decode)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One stretch of sending. No message is offered after either limit; all offered are awaited.
#[derive(Args, Clone, Debug, PartialEq)]
pub struct Job {
    /// How to send
    #[arg(long, default_value_t = Mode::Pipelined)]
    pub mode: Mode,
    /// The topic, or with --topics the start of their names
    #[arg(long, default_value = "bench")]
    pub topic: String,
    /// The bytes of each body
    #[arg(long, default_value_t = 128)]
    pub size: usize,
    /// Senders, or messages in flight [default: the mode's]
    #[arg(long)]
    pub outstanding: Option<usize>,
    /// The most milliseconds to send for
    #[arg(long, default_value_t = 60_000)]
    pub millis: u64,
    /// The most messages to send
    #[arg(long, default_value_t = 1_000_000)]
    pub messages: u64,
    /// How many topics to send to in turn
    #[arg(long, default_value_t = 1)]
    pub topics: usize,
    /// What else differs
    #[arg(long, value_delimiter = ',')]
    pub extras: Vec<Extra>,
}

impl Job {
    /// A job of this many 128 B messages, with ample time.
    pub fn new(mode: Mode, topic: &str, messages: u64) -> Self {
        let (topic, extras) = (topic.into(), Vec::new());
        Self {
            mode,
            topic,
            size: 128,
            outstanding: None,
            millis: 120_000,
            messages,
            topics: 1,
            extras,
        }
    }

    /// Whether it has this extra.
    pub fn has(&self, extra: Extra) -> bool {
        self.extras.contains(&extra)
    }

    /// The format of its compressed bodies.
    pub fn compression(&self) -> Compression {
        match (self.has(Extra::Lz4), self.has(Extra::Zstd)) {
            (true, _) => Compression::Lz4,
            (_, true) => Compression::Zstd,
            _ => Compression::Zlib,
        }
    }

    /// The topics to send to.
    pub fn topic_names(&self) -> Vec<String> {
        topic_names(&self.topic, self.topics)
    }

    /// Senders, or messages in flight.
    pub fn width(&self) -> usize {
        self.outstanding.unwrap_or(self.mode.outstanding()).max(1)
    }
}

/// The names of so many topics, of which the first has this one.
pub fn topic_names(first: &str, count: usize) -> Vec<String> {
    let further = (1..count).map(|index| format!("{first}-{index}"));
    std::iter::once(first.into()).chain(further).collect()
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, topic, size, millis, messages, topics, .. } = self;
        write!(f, "{mode} {topic} {size} {} {millis} {messages} {topics}", self.width())?;
        for (index, extra) in self.extras.iter().enumerate() {
            let name = extra.to_possible_value().ok_or(fmt::Error)?;
            write!(f, "{}{}", if index == 0 { ' ' } else { ',' }, name.get_name())?;
        }
        Ok(())
    }
}

impl FromStr for Job {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let words: Vec<&str> = line.split(' ').collect();
        let [mode, topic, size, width, millis, messages, topics, ref extras @ ..] = words[..]
        else {
            bail!("a job has seven words, and perhaps its extras: {line:?}");
        };
        let extras = extras.iter().flat_map(|list| list.split(','));
        Ok(Self {
            mode: Mode::from_str(mode, false).map_err(Error::msg)?,
            topic: topic.into(),
            size: size.parse()?,
            outstanding: Some(width.parse()?),
            millis: millis.parse()?,
            messages: messages.parse()?,
            topics: topics.parse()?,
            extras: extras
                .map(|name| Extra::from_str(name, false))
                .collect::<Result<_, _>>()
                .map_err(Error::msg)?,
        })
    }
}

/// What came of a [`Job`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// From the first offer to the last result.
    pub nanos: u64,
    /// Messages that ended in anything but an acknowledgement.
    pub failed: u64,
    /// Acknowledged messages by latency. A bucket is the upper 16 bits of the nanoseconds as a
    /// 32-bit float: under 1% wide, and one expression in every language.
    pub latencies: BTreeMap<u32, u64>,
    /// How long a JIT compiler worked meanwhile.
    #[serde(default)]
    pub jit_nanos: u64,
}

impl Outcome {
    /// How many messages were acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.latencies.values().sum()
    }

    /// Acknowledgements a second.
    pub fn rate(&self) -> f64 {
        self.acknowledged() as f64 * 1e9 / self.nanos as f64
    }

    /// The microseconds within which this share of the acknowledgements came.
    pub fn latency_us(&self, share: f64) -> f64 {
        let (rank, mut seen) = ((self.acknowledged() as f64 * share).ceil() as u64, 0);
        let found = self.latencies.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        });
        found.map_or(f64::NAN, |(bucket, _)| f64::from(f32::from_bits(bucket << 16 | 0x8000)) / 1e3)
    }
}

/// Gathers an [`Outcome`] in fixed memory, from any thread.
pub struct Tally {
    buckets: Vec<AtomicU32>,
    failed: AtomicU32,
}

impl Default for Tally {
    fn default() -> Self {
        let buckets = (0..=Self::bucket(Duration::MAX)).map(|_| AtomicU32::new(0)).collect();
        Self { buckets, failed: AtomicU32::new(0) }
    }
}

impl Tally {
    fn bucket(latency: Duration) -> usize {
        ((latency.as_nanos() as u64 as f32).to_bits() >> 16) as usize
    }

    /// Notes the result of `count` messages. The first failure is printed.
    pub fn record<T>(&self, result: Result<T, impl fmt::Display>, count: u32, latency: Duration) {
        match result {
            Ok(_) => drop(self.buckets[Self::bucket(latency)].fetch_add(count, Relaxed)),
            Err(error) if self.failed.fetch_add(count, Relaxed) == 0 => {
                eprintln!("the first failure: {error}");
            }
            Err(_) => {}
        }
    }

    /// All that was noted.
    pub fn outcome(&self, elapsed: Duration) -> Outcome {
        let counts = (0..).zip(self.buckets.iter().map(|count| u64::from(count.load(Relaxed))));
        Outcome {
            nanos: elapsed.as_nanos() as u64,
            failed: self.failed.load(Relaxed).into(),
            latencies: counts.filter(|(_, count)| *count > 0).collect(),
            jit_nanos: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_acknowledgements_count_and_percentiles_are_within_a_bucket() {
        let tally = Tally::default();
        for micros in 1..=1000 {
            tally.record(Ok::<_, &str>(()), 2, Duration::from_micros(micros));
        }
        tally.record(Err::<(), _>("busy"), 500, Duration::from_secs(9));
        let outcome = tally.outcome(Duration::from_secs(2));
        assert_eq!((outcome.acknowledged(), outcome.failed, outcome.rate()), (2000, 500, 1000.0));
        for (share, micros) in [(0.5, 500.0), (0.99, 990.0)] {
            assert!((outcome.latency_us(share) / micros - 1.0).abs() < 0.005);
        }
    }
}
