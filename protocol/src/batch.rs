//! The body of a batch. [`SendRequest::new`](crate::SendRequest::new) writes one.

use bytes::Bytes;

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
        let member = RawMember::read(&mut reader)?;
        let properties = str::from_utf8(member.properties)
            .map_err(|_| reader.error("has properties that are not UTF-8"))?;
        members.push(Member {
            flag: member.flag,
            body: body.slice_ref(member.body),
            properties: properties.into(),
        });
    }
    Ok(members)
}

/// A member as it lies in a batch's body.
pub(crate) struct RawMember<'a> {
    pub(crate) flag: i32,
    pub(crate) body: &'a [u8],
    pub(crate) properties: &'a [u8],
}

impl<'a> RawMember<'a> {
    pub(crate) fn read(batch: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let mut member = batch.record()?;
        let _magic_and_crc = member.take(8)?;
        let (flag, body, properties) = (member.i32()?, member.long_bytes()?, member.short_bytes()?);
        if !member.is_empty() {
            return Err(member.error("has a size that does not match its contents"));
        }
        Ok(Self { flag, body, properties })
    }
}
