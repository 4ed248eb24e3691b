//! The codec's cost for each message: `cargo bench -p rktmq-protocol`.

use std::hint::black_box;

use criterion::{BatchSize, Criterion, Throughput};
use rktmq_protocol::bytes::BytesMut;
use rktmq_protocol::header::SendResponse;
use rktmq_protocol::{Encoding, Frame, IdGenerator, Message, Prepared, Queue};
use rktmq_protocol::{RequestCode, ResponseCode, SendRequest};

const NOW_MS: i64 = 1_800_000_000_000;
/// Messages in a frame, and its header's encoding.
const SHAPES: [(usize, Encoding); 3] =
    [(1, Encoding::Binary), (1, Encoding::Json), (256, Encoding::Binary)];

fn message(ids: &IdGenerator) -> Prepared {
    let message = Message::new(black_box("orders"), vec![7; 128]);
    Prepared::new(message.tag(black_box("paid")).key(black_box("order-42")), ids.next(NOW_MS))
}

fn build_message(criterion: &mut Criterion) {
    let ids = IdGenerator::new();
    criterion.bench_function("build a message", |bencher| bencher.iter(|| message(&ids)));
}

fn encode_send(criterion: &mut Criterion) {
    let (ids, queue) = (IdGenerator::new(), Queue::new("broker-a", 3));
    let mut group = criterion.benchmark_group("encode a send");
    for (count, encoding) in SHAPES {
        let messages: Vec<Prepared> = (0..count).map(|_| message(&ids)).collect();
        let mut wire = BytesMut::new();
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("{count} {encoding:?}"), |bencher| {
            bencher.iter(|| {
                wire.clear();
                let request = SendRequest::new("group", &queue, NOW_MS, black_box(&messages));
                let frame = Frame { encoding, ..Frame::request(&request.unwrap()) };
                frame.encode(black_box(&mut wire)).unwrap();
            });
        });
    }
}

fn decode_response(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("decode a response");
    for (count, encoding) in SHAPES {
        let response = SendResponse {
            offset_ids: vec!["7F00000100002A9F0000000000000000"; count].join(","),
            queue_offset: 1_000_000,
            region: Some("DefaultRegion".into()),
            trace_on: Some(true),
            ..SendResponse::default()
        };
        let request = Frame { encoding, ..Frame::new(RequestCode::SEND_MESSAGE_V2) };
        let mut wire = BytesMut::new();
        request.response(ResponseCode::SUCCESS, &response).encode(&mut wire).unwrap();
        let decode = |input: &mut BytesMut| {
            Frame::decode(input).unwrap().unwrap().parse::<SendResponse>().unwrap()
        };
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("{count} {encoding:?}"), |bencher| {
            bencher.iter_batched_ref(|| wire.clone(), decode, BatchSize::NumIterations(64));
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    build_message(&mut criterion);
    encode_send(&mut criterion);
    decode_response(&mut criterion);
    criterion.final_summary();
}
