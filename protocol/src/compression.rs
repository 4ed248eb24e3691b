//! Body compression, in the containers that the Java consumer reads.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};

use bytes::Bytes;
use flate2::write::ZlibEncoder;
#[cfg(feature = "zstd")]
use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::{DecodeError, lz4, sys_flag};

/// On JSON, level 1 takes 40% less time but its bodies are 40% larger. Java's level 5 gains little.
const ZLIB_LEVEL: flate2::Compression = flate2::Compression::new(2);
/// On JSON, the default level 3 is slower and no smaller.
#[cfg(feature = "zstd")]
const ZSTD_LEVEL: i32 = 1;
/// A thread keeps at most this much of its scratch space.
const KEPT_BYTES: usize = 2 << 20;

thread_local! {
    /// An encoder's tables take about 300 KiB. Allocating them for each body fragments the heap, so
    /// that a busy producer would take four times the memory.
    static ZLIB: RefCell<ZlibEncoder<Vec<u8>>> =
        RefCell::new(ZlibEncoder::new(Vec::new(), ZLIB_LEVEL));
    /// Nobody knows the size of an output beforehand. So it grows here, and is then copied once.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

// A new context asks the processor for its features, which in a virtual machine takes as long as
// decoding 8 KiB.
#[cfg(feature = "zstd")]
thread_local! {
    static ZSTD_WRITER: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static ZSTD_READER: Cell<Option<DCtx<'static>>> = const { Cell::new(None) };
}

/// Lends `work` an empty buffer.
pub(crate) fn with_scratch<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut scratch = SCRATCH.take();
    let result = work(&mut scratch);
    scratch.clear();
    scratch.shrink_to(KEPT_BYTES);
    SCRATCH.set(scratch);
    result
}

/// A format for compressed bodies. Consumers need Java client 4.9.4 or newer for all but zlib.
///
/// Every build [reads](Self::decompress) zlib, LZ4 and zstd. Writing the last two needs the features
/// `lz4` and `zstd`.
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
        self.wrap(body).filter(|packed| packed.len() < body.len())
    }

    /// The body in this format even if that makes it larger, so that it can join a compressed batch.
    pub fn wrap(self, body: &[u8]) -> Option<Bytes> {
        with_scratch(|packed| self.pack(body, packed).ok().map(|()| Bytes::copy_from_slice(packed)))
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
        with_scratch(|plain| {
            Self::decompress_into(sys_flag, body, limit, plain)?;
            Ok(Bytes::copy_from_slice(plain))
        })
    }

    /// After a failure too, `plain` holds what was decompressed, which measures the work done.
    pub(crate) fn decompress_into(
        sys_flag: i32,
        body: &[u8],
        limit: usize,
        plain: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        unpack(sys_flag & sys_flag::CODEC_MASK, body, limit.saturating_add(1), plain)
            .map_err(|error| DecodeError::new(format_args!("cannot decompress a body: {error}")))?;
        if plain.len() > limit {
            return Err(DecodeError::new(format_args!(
                "a body decompresses to over {limit} bytes"
            )));
        }
        Ok(())
    }

    fn pack(self, body: &[u8], packed: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Zlib => ZLIB.with_borrow_mut(|encoder| {
                std::mem::swap(encoder.get_mut(), packed);
                encoder.write_all(body)?;
                *packed = encoder.reset(Vec::new())?;
                Ok(())
            }),
            #[cfg(feature = "lz4")]
            Self::Lz4 => {
                use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
                // The encoder and Java's reader allocate buffers of a block's size for each body.
                let info = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(info, packed);
                encoder.write_all(body)?;
                Ok(encoder.try_finish()?)
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => ZSTD_WRITER.with_borrow_mut(|context| {
                packed.reserve(zstd_safe::compress_bound(body.len()));
                let written = context.compress(packed, body, ZSTD_LEVEL);
                written.map(drop).map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))
            }),
        }
    }
}

/// Appends what `body` holds to the empty `plain`, and stops soon after that has `most` bytes.
fn unpack(codec: i32, body: &[u8], most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    match codec {
        0 | 0x300 => read_up_to(flate2::bufread::ZlibDecoder::new(body), most, plain),
        0x100 => lz4::unpack(body, most, plain),
        0x200 => unpack_zstd(body, most, plain),
        _ => Err(io::Error::other(format!("its format {codec:#x} is unknown"))),
    }
}

fn read_up_to(decoder: impl Read, most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    decoder.take(most as u64).read_to_end(plain).map(drop)
}

#[cfg(feature = "zstd")]
fn unpack_zstd(body: &[u8], most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    let mut context = ZSTD_READER.take().unwrap_or_else(DCtx::create);
    read_up_to(zstd::Decoder::with_context(body, &mut context), most, plain)?;
    // It is kept only between frames, and only with a modest window.
    if plain.len() < most && context.sizeof() <= 2 * KEPT_BYTES {
        ZSTD_READER.set(Some(context));
    }
    Ok(())
}

#[cfg(not(feature = "zstd"))]
fn unpack_zstd(mut body: &[u8], most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    loop {
        unpack_zstd_frame(&mut body, most, plain)?;
        if body.is_empty() || plain.len() >= most {
            return Ok(());
        }
    }
}

/// Takes one frame off `body`. The crate's own reader does not fit: it gives nothing until it has
/// filled the frame's window of up to 128 MiB, and it checks neither the checksum nor the size.
#[cfg(not(feature = "zstd"))]
fn unpack_zstd_frame(body: &mut &[u8], most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
    use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
    /// An empty last block, and room for a checksum.
    const ENDING: &[u8] = &[1, 0, 0, 0, 0, 0, 0];

    // A new decoder grows with its output. One that is used again reserves the whole window.
    let mut decoder = FrameDecoder::new();
    match decoder.init(&mut *body) {
        Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
            length,
            ..
        })) => {
            *body = body.get(length as usize..).ok_or(io::ErrorKind::UnexpectedEof)?;
            return Ok(());
        }
        header => header.map_err(io::Error::other)?,
    }
    let start = plain.len();
    let decoded = decoder.decode_blocks(body, BlockDecodingStrategy::UptoBytes(most - start));
    if !decoder.is_finished() {
        // It holds its output back until the frame ends, and the caller measures that output.
        decoder.decode_blocks(ENDING, BlockDecodingStrategy::All).map_err(io::Error::other)?;
    }
    decoder.collect_to_writer(&mut *plain)?;
    let is_whole = decoded.map_err(io::Error::other)?;
    if !is_whole {
        return Ok(());
    }
    let checksum = decoder.get_checksum_from_data();
    if checksum.is_some() && checksum != decoder.get_calculated_checksum() {
        return Err(io::Error::other("it does not match its checksum"));
    }
    // 0 stands for a frame that states no size.
    if ![0, (plain.len() - start) as u64].contains(&decoder.content_size()) {
        return Err(io::Error::other("it does not have the size that it states"));
    }
    Ok(())
}
