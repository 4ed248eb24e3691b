//! Body compression, in the containers that the Java consumer reads.

use std::cell::RefCell;
use std::io::{self, Read, Write};

use bytes::Bytes;
use flate2::write::ZlibEncoder;

use crate::{DecodeError, sys_flag};

/// On JSON, level 1 takes 40% less time but its bodies are 40% larger. Java's level 5 gains little.
const ZLIB_LEVEL: flate2::Compression = flate2::Compression::new(2);
/// On JSON, the default level 3 is slower and no smaller.
#[cfg(feature = "zstd")]
const ZSTD_LEVEL: i32 = 1;
/// Text seldom shrinks more than this, so most bodies are decompressed without growing a buffer.
const LIKELY_RATIO: usize = 6;

thread_local! {
    /// An encoder's tables take about 300 KiB. Allocating them for each body fragments the heap, so
    /// that a busy producer would take four times the memory.
    static ZLIB: RefCell<ZlibEncoder<Vec<u8>>> =
        RefCell::new(ZlibEncoder::new(Vec::new(), ZLIB_LEVEL));
}

/// A format for compressed bodies. Consumers need Java client 4.9.4 or newer for all but zlib.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// zlib, which every client reads.
    Zlib,
    /// An LZ4 frame of independent blocks.
    #[cfg(feature = "lz4")]
    Lz4,
    /// A zstd frame.
    #[cfg(feature = "zstd")]
    Zstd,
}

impl Compression {
    /// The [`sys_flag`] bits of a body in this format.
    pub fn sys_flag(self) -> i32 {
        sys_flag::COMPRESSED
            | match self {
                Self::Zlib => 0x300,
                #[cfg(feature = "lz4")]
                Self::Lz4 => 0x100,
                #[cfg(feature = "zstd")]
                Self::Zstd => 0x200,
            }
    }

    /// Whether a body with this [`sys_flag`] is plain, or in a format that this crate knows.
    pub fn can_read(sys_flag: i32) -> bool {
        sys_flag & sys_flag::COMPRESSED == 0
            || matches!(sys_flag & sys_flag::CODEC_MASK, 0 | 0x100 | 0x200 | 0x300)
    }

    /// The compressed body, if that is smaller.
    pub fn compress(self, body: &[u8]) -> Option<Bytes> {
        let mut packed = self.pack(body).ok().filter(|packed| packed.len() < body.len())?;
        packed.shrink_to_fit();
        Some(packed.into())
    }

    /// The body in this format even if that makes it larger, so that it can join a compressed batch.
    pub fn wrap(self, body: &[u8]) -> Option<Bytes> {
        self.pack(body).ok().map(Bytes::from)
    }

    /// A quick guess, from a sample, at whether `body` is already compressed or encrypted.
    /// Finding that out by compressing would cost far more than sending it.
    pub fn looks_futile(body: &[u8]) -> bool {
        const RUNS: usize = 32;
        const RUN_BYTES: usize = 32;
        const SAMPLE: u32 = (RUNS * RUN_BYTES) as u32;
        if body.len() < SAMPLE as usize {
            return false;
        }
        let mut counts = [0u32; 256];
        for part in body.chunks_exact(body.len() / RUNS).take(RUNS) {
            for &byte in &part[..RUN_BYTES] {
                counts[usize::from(byte)] += 1;
            }
        }
        // Two random bytes are equal once in 256 times; allow a third more than that.
        let equal_pairs: u32 = counts.iter().map(|count| count * count.saturating_sub(1)).sum();
        equal_pairs < SAMPLE * SAMPLE / 192
    }

    /// Undoes the compression that `sys_flag` names, if any, giving at most `limit` bytes.
    pub fn decompress(sys_flag: i32, body: &Bytes, limit: usize) -> Result<Bytes, DecodeError> {
        if sys_flag & sys_flag::COMPRESSED == 0 {
            return Ok(body.clone());
        }
        let mut plain = Vec::new();
        Self::decompress_into(sys_flag, body, limit, &mut plain)?;
        Ok(plain.into())
    }

    /// After a failure too, `plain` holds what was decompressed, which measures the work done.
    pub(crate) fn decompress_into(
        sys_flag: i32,
        body: &[u8],
        limit: usize,
        plain: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        plain.reserve(body.len().saturating_mul(LIKELY_RATIO).min(limit));
        unpacker(sys_flag & sys_flag::CODEC_MASK, body)
            .and_then(|reader| reader.take((limit as u64).saturating_add(1)).read_to_end(plain))
            .map_err(|error| DecodeError::new(format_args!("cannot decompress a body: {error}")))?;
        if plain.len() > limit {
            return Err(DecodeError::new(format_args!(
                "a body decompresses to over {limit} bytes"
            )));
        }
        // Readers count memory by the body's length.
        plain.shrink_to_fit();
        Ok(())
    }

    fn pack(self, body: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            Self::Zlib => ZLIB.with_borrow_mut(|encoder| {
                encoder.write_all(body)?;
                encoder.reset(Vec::new())
            }),
            #[cfg(feature = "lz4")]
            Self::Lz4 => {
                use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
                // Both ends allocate buffers of a block's size for each body.
                let info = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut out = FrameEncoder::with_frame_info(info, Vec::new());
                out.write_all(body)?;
                Ok(out.finish()?)
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::bulk::compress(body, ZSTD_LEVEL),
        }
    }
}

fn unpacker(codec: i32, body: &[u8]) -> io::Result<Box<dyn Read + '_>> {
    match codec {
        0 | 0x300 => Ok(Box::new(flate2::bufread::ZlibDecoder::new(body))),
        #[cfg(feature = "lz4")]
        // The decoder takes a cut between blocks for the end. No block starts with the filler.
        0x100 => Ok(Box::new(lz4_flex::frame::FrameDecoder::new(body.chain(io::repeat(0xFF))))),
        #[cfg(not(feature = "lz4"))]
        0x100 => Err(io::Error::other("it is LZ4; turn on the feature `lz4`")),
        #[cfg(feature = "zstd")]
        0x200 => Ok(Box::new(zstd::Decoder::with_buffer(body)?)),
        #[cfg(not(feature = "zstd"))]
        0x200 => Err(io::Error::other("it is zstd; turn on the feature `zstd`")),
        _ => Err(io::Error::other(format!("its format {codec:#x} is unknown"))),
    }
}
