//! The wire format, against frames from real servers, values from the JDK, and bad input.

mod captured;
mod compression;
mod decoders;
mod groups;
mod ids;
mod messages;
mod records;
mod routes;

use std::fmt::{Debug, Display};

use rktmq_protocol::bytes::{Bytes, BytesMut};
use rktmq_protocol::{DecodeError, Frame, Payload, RequestCode};

fn encode(frame: &Frame) -> Vec<u8> {
    let mut wire = BytesMut::new();
    frame.encode(&mut wire).unwrap();
    wire.into()
}

fn decode(wire: &[u8]) -> Result<Option<Frame>, DecodeError> {
    Frame::decode(&mut wire.into())
}

fn parse_body<P: Payload>(body: impl Into<Bytes>) -> Result<P, DecodeError> {
    Frame { body: body.into(), ..Frame::new(RequestCode(0)) }.parse()
}

fn random_bytes(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, impl Display>, cause: &str) {
    let Err(error) = result else { panic!("accepted what should fail with {cause:?}") };
    assert!(error.to_string().contains(cause), "{error} lacks {cause:?}");
}
