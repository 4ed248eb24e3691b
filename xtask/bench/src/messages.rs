//! The messages that a job sends.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use rktmq_producer::Message;

use crate::job::{Extra, Job};

/// The file of JSON text that all clients cut their bodies from. It lies in their working folder.
const JSON_FILE: &str = "orders.json";
const JSON_BYTES: usize = 4 << 20;
/// Random bodies start at one of this many places.
const RANDOM_STARTS: usize = 4096;

/// Builds a job's messages, each with its own copy of its body, a tag and a key.
pub struct Messages {
    topics: Vec<String>,
    source: Vec<u8>,
    size: usize,
    is_json: bool,
    is_mixed: bool,
}

impl Messages {
    /// The mean size of the bodies of [`Extra::Mixed`].
    pub const MIXED_BYTES: u32 = ((1 << 20) + 19 * (8 << 10) + 80 * 300) / 100;

    /// `folder` is where [`write_json`] has put its file.
    pub fn new(job: &Job, folder: &Path) -> io::Result<Self> {
        let (is_json, is_mixed) = (job.has(Extra::Json), job.has(Extra::Mixed));
        let source = if is_json {
            fs::read(folder.join(JSON_FILE))?
        } else {
            let mut random = vec![0; job.size + RANDOM_STARTS];
            fastrand::Rng::with_seed(1).fill(&mut random);
            random
        };
        Ok(Self { topics: job.topic_names(), source, size: job.size, is_json, is_mixed })
    }

    /// The body of the message with this number.
    pub fn body(&self, number: u64) -> &[u8] {
        let number = number as usize;
        let size = match number % 100 {
            _ if !self.is_mixed => self.size,
            0 => 1 << 20,
            1..20 => 8 << 10,
            _ => 300,
        };
        let start = match self.is_json {
            true => number * 7919 % (self.source.len() - size),
            false => number % RANDOM_STARTS,
        };
        &self.source[start..][..size]
    }

    /// The message with this number.
    pub fn build(&self, number: u64) -> Message {
        let topic = &self.topics[number as usize % self.topics.len()];
        let message = Message::new(topic, self.body(number).to_vec());
        message.tag("tag").key(itoa::Buffer::new().format(number))
    }
}

/// Writes seeded orders as one line of JSON. Ids, amounts and times are random, and names repeat.
pub fn write_json(folder: &Path) -> io::Result<()> {
    const CITIES: [&str; 6] = ["Hangzhou", "Lagos", "Lima", "Oslo", "Pune", "Toronto"];
    const STATES: [&str; 4] = ["created", "paid", "shipped", "refunded"];
    let (mut random, mut text) = (fastrand::Rng::with_seed(2), Vec::new());
    while text.len() < JSON_BYTES {
        let item = |_| {
            let (sku, count, cents) = (random.u32(..20_000), random.u8(1..6), random.u32(..50_000));
            serde_json::json!({ "sku": format!("SKU-{sku:05}"), "quantity": count, "price_cents": cents })
        };
        let items: Vec<serde_json::Value> = (0..3).map(item).collect();
        let order = serde_json::json!({
            "order_id": format!("{:032x}", random.u128(..)),
            "customer_id": random.u32(..5_000_000),
            "state": STATES[random.usize(..STATES.len())],
            "created_ms": 1_800_000_000_000 + random.u64(..86_400_000),
            "address": { "city": CITIES[random.usize(..CITIES.len())], "postcode": random.u32(..100_000) },
            "items": items,
        });
        write!(text, "{order},")?;
    }
    fs::write(folder.join(JSON_FILE), text)
}
