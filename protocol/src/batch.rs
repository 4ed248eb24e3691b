//! The body of a batch. [`SendRequest::new`](crate::SendRequest::new) writes one.

use bytes::{BufMut, Bytes};

use crate::reader::Reader;
use crate::{DecodeError, Message};

/// The most bytes in a batch's body.
pub const MAX_BYTES: usize = Message::MAX_BODY_BYTES;

/// The most bytes of properties on a member.
///
/// A broker adds properties of its own to each member and writes the total as an unchecked
/// 16-bit number. Past 32,767 it acknowledges the batch and damages its commit log.
pub const MAX_PROPERTY_BYTES: usize = 16 << 10;

/// The bytes of a member besides its body and properties.
pub(crate) const OVERHEAD: usize = 22;

/// More than fit in [`MAX_BYTES`] with their ids. Decoded, tiny ones take many times their size.
pub(crate) const MAX_MEMBERS: usize = 100_000;

/// One message of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The user's flag.
    pub flag: i32,
    /// The body, compressed if the request's `sys_flag` says so.
    pub body: Bytes,
    /// The properties, in wire form.
    pub properties: String,
}

/// Splits a batch's body into its members.
pub fn decode(body: &Bytes) -> Result<Vec<Member>, DecodeError> {
    let mut reader = Reader::new(body, "a batch member");
    let mut members = Vec::new();
    while !reader.is_empty() {
        if members.len() == MAX_MEMBERS {
            return Err(DecodeError::new("a batch has too many members"));
        }
        let mut member = reader.record()?;
        let _magic_and_crc = member.take(8)?;
        members.push(Member {
            flag: member.i32()?,
            body: body.slice_ref(member.long_bytes()?),
            properties: String::from_utf8_lossy(member.short_bytes()?).into_owned(),
        });
    }
    Ok(members)
}

pub(crate) fn append(out: &mut Vec<u8>, flag: i32, body: &[u8], properties: &str) {
    out.put_u32((OVERHEAD + body.len() + properties.len()) as u32);
    out.put_u64(0);
    out.put_i32(flag);
    out.put_u32(body.len() as u32);
    out.extend_from_slice(body);
    out.put_u16(properties.len() as u16);
    out.extend_from_slice(properties.as_bytes());
}
