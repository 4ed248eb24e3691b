//! The codec alone, through the protocol crate's public interface.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rktmq_producer::StoredMessage;
use rktmq_producer::protocol::bytes::{Bytes, BytesMut};
use rktmq_producer::protocol::{Encode, Envelope, IdGenerator, Prepared, Queue, Records, Shipment};

use crate::job::{GROUP, Job, Mode, Outcome};
use crate::messages::Messages;
use crate::read_job::counted;

const NOW_MS: i64 = 1_800_000_000_000;
/// As many messages as one pull brings. The clock is read once for this many.
const STEP: u64 = 32;

pub(crate) fn run(job: &Job) -> Result<Outcome> {
    let (messages, ids) = (Messages::new(job, Path::new("."))?, IdGenerator::new());
    let (queue, mut wire, mut scratch) =
        (Queue::new("broker-a", 3), BytesMut::new(), String::new());
    let pulled = pull_body(job, &messages, &ids);
    let (started, mut count) = (Instant::now(), 0);
    while count < job.messages && started.elapsed() < Duration::from_millis(job.millis) {
        if job.mode == Mode::Encode {
            for number in count..count + STEP {
                let message = Prepared::new(messages.build(number), ids.next(NOW_MS));
                wire.clear();
                Prepared::validate_together([&message])?;
                let envelope = Envelope::new(GROUP, &job.topic, &queue, NOW_MS);
                let shipment = Shipment::new(envelope, [&message].into_iter(), &mut scratch)?;
                shipment.write_header(0, &mut wire)?;
                shipment.write_body(black_box(&mut wire));
            }
        } else {
            for record in Records::new(pulled.clone()) {
                let message = record?;
                black_box((message.id(), message.properties().tag()));
            }
        }
        count += STEP;
    }
    Ok(counted(count, started.elapsed()))
}

fn pull_body(job: &Job, messages: &Messages, ids: &IdGenerator) -> Bytes {
    let mut body = Vec::new();
    for number in 0..STEP {
        let message = messages.build(number).id(ids.next(NOW_MS));
        let mut stored = StoredMessage::new(job.topic.as_str(), message.body().clone());
        stored.wire_properties = message.properties().as_str().into();
        stored.encode(&mut body);
    }
    body.into()
}
