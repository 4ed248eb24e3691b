//! Frames over a tokio stream.

use std::io;

use bytes::BytesMut;
use rktmq_protocol::Frame;
use tokio_util::codec::{Decoder, Encoder};

/// Reads and writes [`Frame`]s with [`tokio_util::codec::Framed`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Codec;

impl Decoder for Codec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        Frame::decode(input).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

impl Encoder<Frame> for Codec {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, out: &mut BytesMut) -> io::Result<()> {
        frame.encode(out).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }
}
