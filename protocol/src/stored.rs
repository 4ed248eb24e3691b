//! A message as a broker stores it and hands it out.

use std::net::{IpAddr, SocketAddr};

use bytes::{BufMut, Bytes};

use crate::reader::Reader;
use crate::{Compression, DecodeError, Frame, Message, OffsetId, Payload, Properties, batch};

const MAGIC: u32 = 0xDAA3_20A7;
/// Marks a record whose topic length takes two bytes.
const MAGIC_LONG_TOPIC: u32 = 0xDAA3_20AB;

/// The bits that RocketMQ keeps about a message.
pub mod sys_flag {
    /// The body is compressed.
    pub const COMPRESSED: i32 = 0x1;
    /// A half message.
    pub const PREPARED: i32 = 0x4;
    /// A committed transaction.
    pub const COMMIT: i32 = 0x8;
    /// A transaction that was rolled back; also the mask for these three.
    pub const ROLLBACK: i32 = 0xC;
    /// The sender's address is IPv6.
    pub const BORN_HOST_V6: i32 = 0x10;
    /// The broker's address is IPv6.
    pub const STORE_HOST_V6: i32 = 0x20;
    /// The body is a whole batch, which readers split.
    pub const INNER_BATCH: i32 = 0xC0;
    /// The mask for the compression format.
    pub const CODEC_MASK: i32 = 0x700;
}

/// A message from a pull, a query or a transaction check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredMessage {
    /// The topic.
    pub topic: String,
    /// The queue on its broker.
    pub queue_id: i32,
    /// The position in that queue.
    pub queue_offset: i64,
    /// The byte position in the broker's commit log.
    pub commit_log_offset: i64,
    /// The user's flag.
    pub flag: i32,
    /// The [`sys_flag`] bits.
    pub sys_flag: i32,
    /// When it was sent, in epoch milliseconds by the sender's clock.
    pub born_timestamp: i64,
    /// The sender's address.
    pub born_host: SocketAddr,
    /// When it was stored, in epoch milliseconds.
    pub store_timestamp: i64,
    /// The broker's address.
    pub store_host: SocketAddr,
    /// How often a consumer has failed it.
    pub reconsume_times: i32,
    /// For a committed transaction, the half message's commit log offset.
    pub prepared_offset: i64,
    /// The body. [`decode_all`](Self::decode_all) leaves it compressed.
    pub body: Bytes,
    /// The properties in wire form; see [`properties`](Self::properties()).
    pub wire_properties: String,
}

impl StoredMessage {
    /// The tag, the keys, the id and all other properties.
    pub fn properties(&self) -> Properties<'_> {
        Properties::new(&self.wire_properties)
    }

    /// The id that the sender gave it; empty if there was none.
    pub fn id(&self) -> &str {
        self.properties().id().unwrap_or("")
    }

    /// The id of this copy.
    pub fn offset_id(&self) -> OffsetId {
        OffsetId { host: self.store_host, commit_log_offset: self.commit_log_offset }
    }

    /// Decompresses the body, if it is compressed, to at most `limit` bytes.
    pub fn decompress(&mut self, limit: usize) -> Result<(), DecodeError> {
        self.body = Compression::decompress(self.sys_flag, &self.body, limit)?;
        self.sys_flag &= !(sys_flag::COMPRESSED | sys_flag::CODEC_MASK);
        Ok(())
    }

    /// A new message with this one's topic, body, flag, tag, keys and user properties.
    /// Decompress first.
    pub fn to_message(&self) -> Message {
        let properties = self.properties();
        let mut message = Message::new(&self.topic, self.body.clone()).flag(self.flag);
        message = properties.tag().into_iter().fold(message, Message::tag);
        message = properties.keys().fold(message, Message::key);
        properties.user().fold(message, |message, (name, value)| message.property(name, value))
    }

    /// Reads the records in a frame's body, checking each body's CRC. A batch that was stored
    /// whole comes back as its members.
    pub fn decode_all(records: &Bytes) -> Result<Vec<Self>, DecodeError> {
        let mut reader = Reader::new(records, "a stored message");
        let mut messages = Vec::new();
        while !reader.is_empty() {
            let record = Self::decode(reader.record()?, records)?;
            if record.sys_flag & sys_flag::INNER_BATCH != sys_flag::INNER_BATCH {
                messages.push(record);
                continue;
            }
            let shared = Self { wire_properties: String::new(), ..record };
            let members = batch::decode(&shared.body)?;
            if messages.len() + members.len() > batch::MAX_MEMBERS {
                return Err(DecodeError::new("stored batches have too many members"));
            }
            messages.extend(members.into_iter().zip(0..).map(|(member, i)| Self {
                queue_offset: shared.queue_offset.wrapping_add(i),
                sys_flag: shared.sys_flag & !sys_flag::INNER_BATCH,
                flag: member.flag,
                body: member.body,
                wire_properties: member.properties,
                ..shared.clone()
            }));
        }
        Ok(messages)
    }

    fn decode(mut reader: Reader<'_>, records: &Bytes) -> Result<Self, DecodeError> {
        let magic = reader.u32()?;
        if magic != MAGIC && magic != MAGIC_LONG_TOPIC {
            return Err(reader.error("has an unknown layout"));
        }
        let (crc, queue_id, flag) = (reader.u32()?, reader.i32()?, reader.i32()?);
        let (queue_offset, commit_log_offset) = (reader.i64()?, reader.i64()?);
        let sys_flag = reader.i32()?;
        let message = Self {
            queue_id,
            flag,
            queue_offset,
            commit_log_offset,
            sys_flag,
            born_timestamp: reader.i64()?,
            born_host: read_host(&mut reader, sys_flag & sys_flag::BORN_HOST_V6 != 0)?,
            store_timestamp: reader.i64()?,
            store_host: read_host(&mut reader, sys_flag & sys_flag::STORE_HOST_V6 != 0)?,
            reconsume_times: reader.i32()?,
            prepared_offset: reader.i64()?,
            body: records.slice_ref(reader.long_bytes()?),
            topic: {
                let length = if magic == MAGIC { reader.u8()?.into() } else { reader.u16()? };
                if length > 255 {
                    return Err(reader.error("has a topic of over 255 bytes"));
                }
                String::from_utf8_lossy(reader.take(length.into())?).into_owned()
            },
            wire_properties: String::from_utf8_lossy(reader.short_bytes()?).into_owned(),
        };
        if crc != body_crc(&message.body) {
            return Err(reader.error("has a body that does not match its CRC"));
        }
        Ok(message)
    }

    /// Appends the record, as a broker would. The topic and the properties must be within a
    /// broker's limits of 255 and 32,767 bytes.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let long_topic = self.topic.len() > 127;
        let bit = |host: SocketAddr, bit: i32| if host.is_ipv6() { bit } else { 0 };
        out.put_u32(0);
        out.put_u32(if long_topic { MAGIC_LONG_TOPIC } else { MAGIC });
        out.put_u32(body_crc(&self.body));
        out.put_i32(self.queue_id);
        out.put_i32(self.flag);
        out.put_i64(self.queue_offset);
        out.put_i64(self.commit_log_offset);
        out.put_i32(
            self.sys_flag & !(sys_flag::BORN_HOST_V6 | sys_flag::STORE_HOST_V6)
                | bit(self.born_host, sys_flag::BORN_HOST_V6)
                | bit(self.store_host, sys_flag::STORE_HOST_V6),
        );
        out.put_i64(self.born_timestamp);
        write_host(out, self.born_host);
        out.put_i64(self.store_timestamp);
        write_host(out, self.store_host);
        out.put_i32(self.reconsume_times);
        out.put_i64(self.prepared_offset);
        out.put_u32(self.body.len() as u32);
        out.extend_from_slice(&self.body);
        out.put_uint(self.topic.len() as u64, if long_topic { 2 } else { 1 });
        out.extend_from_slice(self.topic.as_bytes());
        out.put_u16(self.wire_properties.len() as u16);
        out.extend_from_slice(self.wire_properties.as_bytes());
        let size = (out.len() - start) as u32;
        (&mut out[start..]).put_u32(size);
    }
}

impl Payload for Vec<StoredMessage> {
    fn write(&self, frame: &mut Frame) {
        let mut body = Vec::new();
        self.iter().for_each(|message| message.encode(&mut body));
        frame.body = body.into();
    }

    fn read(frame: &Frame) -> Result<Self, DecodeError> {
        StoredMessage::decode_all(&frame.body)
    }
}

fn body_crc(body: &[u8]) -> u32 {
    crc32fast::hash(body) & 0x7FFF_FFFF
}

fn read_host(reader: &mut Reader<'_>, is_v6: bool) -> Result<SocketAddr, DecodeError> {
    let ip = if is_v6 { IpAddr::from(reader.array::<16>()?) } else { reader.array::<4>()?.into() };
    let port = u16::try_from(reader.u32()?).map_err(|_| reader.error("has a bad port"))?;
    Ok(SocketAddr::new(ip, port))
}

fn write_host(out: &mut Vec<u8>, host: SocketAddr) {
    match host.ip() {
        IpAddr::V4(ip) => out.put_u32(ip.to_bits()),
        IpAddr::V6(ip) => out.put_u128(ip.to_bits()),
    }
    out.put_u32(host.port().into());
}
