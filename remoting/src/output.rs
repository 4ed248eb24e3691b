//! The bytes that wait to be written to one stream.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};
use rktmq_protocol::{BodySink, Encode, InvalidInput};

/// A body of this size is written from where it lies, without a copy.
const LARGE_BODY: usize = 16 << 10;

/// Frames are encoded straight into this. As a [`Buf`], it gives what is still to be written.
#[derive(Default)]
pub(crate) struct Output {
    /// Large bodies, and the copied bytes between them. They precede `tail`.
    pieces: VecDeque<Bytes>,
    tail: BytesMut,
    /// How many bytes have ever been added, and how many of those have been written.
    pub(crate) added: u64,
    pub(crate) written: u64,
}

impl Output {
    pub(crate) fn push(&mut self, frame: &impl Encode, opaque: i32) -> Result<(), InvalidInput> {
        let before = self.tail.len();
        frame.write_header(opaque, &mut self.tail)?;
        self.added += (self.tail.len() - before + frame.body_len()) as u64;
        frame.write_body(self);
        Ok(())
    }
}

impl BodySink for Output {
    #[inline]
    fn put_slice(&mut self, piece: &[u8]) {
        self.tail.extend_from_slice(piece);
    }

    #[inline]
    fn put_shared(&mut self, piece: &Bytes) {
        if piece.len() < LARGE_BODY {
            return self.put_slice(piece);
        }
        if !self.tail.is_empty() {
            self.pieces.push_back(self.tail.split().freeze());
        }
        self.pieces.push_back(piece.clone());
    }
}

impl Buf for Output {
    fn remaining(&self) -> usize {
        (self.added - self.written) as usize
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.tail[..], |piece| &piece[..])
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.pieces.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
        let mut count: usize = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks.filter(|chunk| !chunk.is_empty())) {
            *slice = IoSlice::new(chunk);
            count += 1;
        }
        count
    }

    fn advance(&mut self, mut count: usize) {
        self.written += count as u64;
        while let Some(piece) = self.pieces.front_mut() {
            if count < piece.len() {
                return piece.advance(count);
            }
            count -= piece.len();
            self.pieces.pop_front();
        }
        if count == self.tail.len() {
            self.tail.clear();
        } else {
            self.tail.advance(count);
        }
    }
}
