//! Reads an LZ4 frame.
//!
//! Java declares blocks of 4 MiB however small the body is, and the library's frame reader clears that
//! much memory for each frame. So this walks the frame, and has the library decode only its blocks.

use std::cell::RefCell;
use std::io;

use bytes::Buf;
use lz4_flex::block::{decompress_into, decompress_into_with_dict};
use twox_hash::XxHash32;

const MAGIC: u32 = 0x184D_2204;
const VERSION_1: u8 = 0x40;
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const STATES_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const OPTIONS: u8 = INDEPENDENT_BLOCKS | BLOCK_CHECKSUMS | STATES_SIZE | CONTENT_CHECKSUM;
/// In a block's length: its bytes are stored as they are.
const PLAIN_BLOCK: u32 = 1 << 31;
/// How far a block may refer back into earlier ones.
const WINDOW_BYTES: usize = 64 << 10;

thread_local! {
    /// Only the pages that blocks have reached take memory.
    static BLOCK: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Appends what `frame` holds to the empty `plain`, and stops soon after that has `most` bytes.
pub(crate) fn unpack(mut frame: &[u8], most: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    let header = Header::read(&mut frame)?;
    while let length @ 1.. = frame.try_get_u32_le()? {
        let block = take(&mut frame, (length & !PLAIN_BLOCK) as usize)?;
        if header.has(BLOCK_CHECKSUMS) {
            verify(&mut frame, block)?;
        }
        if length & PLAIN_BLOCK != 0 {
            plain.extend_from_slice(block);
        } else {
            BLOCK.with_borrow_mut(|room| header.decode(block, room, plain))?;
        }
        if plain.len() >= most {
            return Ok(());
        }
    }
    if header.has(CONTENT_CHECKSUM) {
        verify(&mut frame, plain)?;
    }
    if header.size.is_some_and(|size| size != plain.len() as u64) {
        return Err(io::Error::other("it does not have the size that it states"));
    }
    // Clients write one frame.
    if !frame.is_empty() {
        return Err(io::Error::other(format!("{} bytes follow its frame", frame.len())));
    }
    Ok(())
}

struct Header {
    flags: u8,
    block_bytes: usize,
    size: Option<u64>,
}

impl Header {
    fn read(frame: &mut &[u8]) -> io::Result<Self> {
        if frame.try_get_u32_le()? != MAGIC {
            return Err(io::Error::other("it is not an LZ4 frame"));
        }
        let start: &[u8] = frame;
        let flags = frame.try_get_u8()?;
        let block_bytes: usize = match frame.try_get_u8()? {
            0x40 => 64 << 10,
            0x50 => 256 << 10,
            0x60 => 1 << 20,
            0x70 => 4 << 20,
            _ => return Err(io::Error::other("its block size is unknown")),
        };
        if flags & !OPTIONS != VERSION_1 {
            return Err(io::Error::other("it needs a dictionary, or is of an unknown version"));
        }
        let size = (flags & STATES_SIZE != 0).then(|| frame.try_get_u64_le()).transpose()?;
        let checksum = XxHash32::oneshot(0, &start[..start.len() - frame.len()]);
        if frame.try_get_u8()? != (checksum >> 8) as u8 {
            return Err(io::Error::other("its header does not match its checksum"));
        }
        Ok(Self { flags, block_bytes, size })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn decode(&self, block: &[u8], room: &mut Vec<u8>, plain: &mut Vec<u8>) -> io::Result<()> {
        if room.len() < self.block_bytes {
            *room = vec![0; self.block_bytes];
        }
        let room = &mut room[..self.block_bytes];
        let decoded = if self.has(INDEPENDENT_BLOCKS) {
            decompress_into(block, room)
        } else {
            decompress_into_with_dict(
                block,
                room,
                &plain[plain.len().saturating_sub(WINDOW_BYTES)..],
            )
        };
        plain.extend_from_slice(&room[..decoded.map_err(io::Error::other)?]);
        Ok(())
    }
}

fn take<'a>(frame: &mut &'a [u8], length: usize) -> io::Result<&'a [u8]> {
    frame.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// Takes a checksum off `frame`, which must be that of `bytes`.
fn verify(frame: &mut &[u8], bytes: &[u8]) -> io::Result<()> {
    if frame.try_get_u32_le()? != XxHash32::oneshot(0, bytes) {
        return Err(io::Error::other("it does not match its checksum"));
    }
    Ok(())
}
