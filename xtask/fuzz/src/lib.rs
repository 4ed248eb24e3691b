//! What must hold for any input to each decoder that we wrote.
//!
//! Each target panics if a rule is broken, and otherwise tells whether the input was accepted.

use std::hint::black_box;

use rktmq_protocol::bytes::{Bytes, BytesMut};
use rktmq_protocol::route::TopicRoute;
use rktmq_protocol::{Decompressor, Frame, OffsetId, Payload, RecallHandle, Records, RequestCode};
use rktmq_protocol::{SendRequest, StoredMessage, batch};
use rktmq_protocol::{consumer, header, heartbeat, operator, route, topic_config};
use rktmq_remoting::Address;

/// Small, so that inputs which expand a lot stay quick.
const MAX_BODY_BYTES: usize = 1 << 20;

/// Runs a target. No input as small as a fuzzer's may make it hold more than a frame's limit.
pub fn check(target: fn(&[u8]) -> bool, input: &[u8]) {
    let peak = allocation_counter::measure(|| _ = target(input)).bytes_max;
    assert!(peak <= Frame::MAX_BYTES as u64, "{} bytes of input took {peak} bytes", input.len());
}

/// A stream gives the same frames however it arrives, and a frame survives being encoded again.
pub fn frame(input: &[u8]) -> bool {
    let frames = decode_stream(input, usize::MAX);
    assert_eq!(frames, decode_stream(input, 7));
    for frame in &frames {
        let mut wire = BytesMut::new();
        if frame.encode(&mut wire).is_ok() {
            assert_eq!(Frame::decode(&mut wire), Ok(Some(frame.clone())));
        }
    }
    !frames.is_empty()
}

/// The frames before the first error, from reads of `chunk` bytes.
fn decode_stream(input: &[u8], chunk: usize) -> Vec<Frame> {
    let (mut frames, mut buffer) = (Vec::new(), BytesMut::new());
    for bytes in input.chunks(chunk) {
        buffer.extend_from_slice(bytes);
        loop {
            match Frame::decode(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(_) => return frames,
            }
        }
    }
    frames
}

/// Tries [`rereads`] with each type, and tells whether any took the frame.
macro_rules! any_rereads {
    ($frame:expr, $($payload:ty),+ $(,)?) => {
        [$(rereads::<$payload>($frame)),+].contains(&true)
    };
}

/// Whether the frame reads as `P`. If so, what `P` writes must read as `P` too.
fn rereads<P: Payload>(frame: &Frame) -> bool {
    let Ok(payload) = frame.parse::<P>() else { return false };
    let mut written = Frame::new(frame.request_code());
    payload.write(&mut written);
    if let Err(error) = written.parse::<P>() {
        panic!("{} cannot read what it wrote: {error}", std::any::type_name::<P>());
    }
    true
}

/// A frame's fields as every header.
pub fn header(input: &[u8]) -> bool {
    let Ok(Some(frame)) = Frame::decode(&mut BytesMut::from(input)) else { return false };
    any_rereads!(
        &frame,
        SendRequest<'_>,
        header::SendResponse,
        header::PushReply,
        header::EndTransaction,
        header::CheckTransaction,
        header::UnregisterClient,
        header::GetRoute,
        header::CreateTopic,
        header::PullMessage,
        header::PullResponse,
        header::SearchOffset,
        header::OffsetResponse,
        header::QueryMessage,
        header::RecallMessage,
        header::RecallResponse,
        consumer::QueryOffset,
        consumer::CommitOffset,
        consumer::SendBack,
        consumer::MembersChanged,
        operator::InvokeReset,
        operator::UpdateGroupAccess,
        operator::ResetOffsets,
        operator::GetMemberOffsets,
        operator::GetRunningInfo,
        operator::ConsumeDirectly,
    )
}

/// A body as every JSON type, and a route's queue lists.
pub fn json(input: &[u8]) -> bool {
    let frame = Frame { body: Bytes::copy_from_slice(input), ..Frame::new(RequestCode(0)) };
    if let Ok(route) = frame.parse::<TopicRoute>() {
        let _ = black_box(route.write_queues());
        let _ = black_box(route.read_queues());
    }
    any_rereads!(
        &frame,
        TopicRoute,
        route::ClusterInfo,
        route::TopicList,
        heartbeat::Heartbeat,
        topic_config::TopicConfig,
        topic_config::TopicConfigs,
        consumer::Members,
        consumer::Connections,
        consumer::Progress,
        consumer::LockQueues,
        consumer::Locked,
        consumer::CheckFilter,
        consumer::GroupConfigs,
        consumer::AllOffsets,
        operator::BrokerStatus,
        operator::GroupAccess,
        operator::NewOffsets,
        operator::MemberOffsets,
        operator::RunningInfo,
        operator::ConsumeReport,
    )
}

/// A pull's body, a batch, and a compressed body.
pub fn stored(input: &[u8]) -> bool {
    let body = Bytes::copy_from_slice(input);
    let is_pulled = read_records(body.clone());
    let is_batch = batch::decode(&body).is_ok();
    // A mutated body fails its record's checksum, so it also goes in under a right one. The
    // first four bytes are then the flags that say whether it is compressed, and how, or a batch.
    let Some(flags) = input.first_chunk() else { return false };
    let mut message = StoredMessage::new("t", body.slice(4..));
    message.sys_flag = i32::from_be_bytes(*flags);
    let mut record = Vec::new();
    message.encode(&mut record);
    let is_decompressed = read_records(record.into()) && message.is_compressed();
    is_pulled || is_batch || is_decompressed
}

/// Whether all records were intact. Every message has an id and survives being encoded again.
fn read_records(body: Bytes) -> bool {
    let mut decompressor = Decompressor::new(MAX_BODY_BYTES, MAX_BODY_BYTES);
    let mut is_intact = true;
    for (count, found) in Records::new(body.clone()).enumerate() {
        assert!(count < body.len(), "decoding does not advance");
        let message = match found {
            Ok(message) => message,
            Err(damaged) => {
                black_box(damaged.to_string());
                is_intact = false;
                continue;
            }
        };
        assert!(!message.id().is_empty());
        black_box(message.to_message());
        if message.batch_index.is_none() {
            let mut record = Vec::new();
            message.encode(&mut record);
            assert_eq!(StoredMessage::decode_all(&record.into()), Ok(vec![message.clone()]));
        }
        if decompressor.is_spent() {
            continue;
        }
        match decompressor.decompress(message) {
            Ok(plain) => assert!(!plain.is_compressed() && plain.body.len() <= MAX_BODY_BYTES),
            Err(_) => is_intact = false,
        }
    }
    is_intact
}

/// An address, an offset id or a recall handle parses from what it displays. Nothing is dialled.
pub fn address(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    [reparses::<Address>(&text), reparses::<OffsetId>(&text), reparses::<RecallHandle>(&text)]
        .contains(&true)
}

fn reparses<T>(text: &str) -> bool
where
    T: std::str::FromStr + std::fmt::Display + std::fmt::Debug + PartialEq,
{
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse::<T>().ok(), Some(value), "from {text:?}");
    true
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use xtask::fuzz::Target;

    use super::*;

    /// A target that refused its seeds would leave the fuzzer with nothing to start from.
    #[test]
    fn every_target_accepts_most_of_its_seeds() {
        for &target in Target::value_variants() {
            let function = match target {
                Target::Frame => frame,
                Target::Header => header,
                Target::Stored => stored,
                Target::Json => json,
                Target::Address => address,
            };
            let seeds = target.seeds().unwrap();
            let mut accepted = 0;
            for seed in &seeds {
                check(function, seed);
                accepted += usize::from(function(seed));
            }
            assert!(accepted * 2 > seeds.len(), "{target} took {accepted} of {}", seeds.len());
        }
    }
}
