//! The one encoder. It writes a frame straight into a buffer, from whatever holds its parts.

use bytes::{BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use crate::{Encoding, InvalidInput, Language, RequestCode, Version};

/// The largest frame that servers accept, length prefix included.
pub(crate) const MAX_FRAME_BYTES: usize = 16 << 20;
pub(crate) const RESPONSE_FLAG: i32 = 1;
pub(crate) const ONEWAY_FLAG: i32 = 2;

/// The fixed part of a frame's header. Each member is as in [`Frame`](crate::Frame).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Head<'a> {
    pub code: i32,
    pub language: Language,
    pub version: Version,
    pub flag: i32,
    pub remark: &'a str,
    pub encoding: Encoding,
}

impl Head<'_> {
    /// The head of a request from this client.
    pub fn request(code: RequestCode) -> Self {
        Self {
            code: code.0,
            language: Language::RUST,
            version: Version::V5_3_3,
            flag: 0,
            remark: "",
            encoding: Encoding::default(),
        }
    }

    /// Whether this is a request that wants no response.
    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY_FLAG != 0
    }
}

/// Takes a frame's body, piece by piece.
pub trait BodySink {
    /// Takes bytes that it must copy to keep.
    fn put_slice(&mut self, piece: &[u8]);

    /// Takes bytes that it may keep without a copy.
    fn put_shared(&mut self, piece: &Bytes) {
        self.put_slice(piece);
    }
}

impl BodySink for BytesMut {
    fn put_slice(&mut self, piece: &[u8]) {
        self.extend_from_slice(piece);
    }
}

/// Something that can be written as a frame: a [`Frame`](crate::Frame) itself, or a
/// [`Shipment`](crate::Shipment) of messages, which never becomes one in memory.
pub trait Encode {
    /// The fixed part of the header.
    fn head(&self) -> Head<'_>;

    /// Gives each field's name and value to `visit`. No value is empty.
    fn visit_fields(&self, visit: &mut impl FnMut(&str, &str));

    /// How many bytes [`write_body`](Self::write_body) writes.
    fn body_len(&self) -> usize;

    /// Writes the body.
    fn write_body(&self, out: &mut impl BodySink);

    /// Appends everything that precedes the body. After an error, `out` is as it was.
    fn write_header(&self, opaque: i32, out: &mut BytesMut) -> Result<(), InvalidInput> {
        let (start, head) = (out.len(), self.head());
        // The binary form has only 16 bits for these. Pop's request codes, for one, need more.
        let fits = i16::try_from(head.code).is_ok() && i16::try_from(head.version.0).is_ok();
        let encoding = if fits { head.encoding } else { Encoding::Json };
        out.put_u64(0);
        let mut written = match encoding {
            Encoding::Binary => write_binary(self, &head, opaque, out),
            Encoding::Json => write_json(self, &head, opaque, out),
        };
        let header_len = out.len() - start - 8;
        let total = 8 + header_len + self.body_len();
        if total > MAX_FRAME_BYTES {
            written = Err(format!("{total} bytes are over the 16 MiB limit"));
        }
        if let Err(problem) = written {
            out.truncate(start);
            return Err(InvalidInput::new("frame", problem));
        }
        let mut prefix = &mut out[start..];
        prefix.put_u32(total as u32 - 4);
        prefix.put_u32((encoding as u32) << 24 | header_len as u32);
        Ok(())
    }
}

fn write_binary<F: Encode + ?Sized>(
    frame: &F,
    head: &Head<'_>,
    opaque: i32,
    out: &mut BytesMut,
) -> Result<(), String> {
    out.put_i16(head.code as i16);
    out.put_u8(head.language.0);
    out.put_i16(head.version.0 as i16);
    out.put_i32(opaque);
    out.put_i32(head.flag);
    out.put_u32(head.remark.len() as u32);
    out.extend_from_slice(head.remark.as_bytes());
    let start = out.len();
    out.put_u32(0);
    let mut longest_name: usize = 0;
    frame.visit_fields(&mut |name, value| {
        longest_name = longest_name.max(name.len());
        out.put_u16(name.len() as u16);
        out.extend_from_slice(name.as_bytes());
        out.put_u32(value.len() as u32);
        out.extend_from_slice(value.as_bytes());
    });
    if longest_name > i16::MAX as usize {
        return Err(format!("a field name of {longest_name} bytes does not fit a binary header"));
    }
    let length = (out.len() - start - 4) as u32;
    (&mut out[start..]).put_u32(length);
    Ok(())
}

fn write_json<F: Encode + ?Sized>(
    frame: &F,
    head: &Head<'_>,
    opaque: i32,
    out: &mut BytesMut,
) -> Result<(), String> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Header<'a, Fields> {
        code: i32,
        language: &'a str,
        version: i32,
        opaque: i32,
        flag: i32,
        #[serde(skip_serializing_if = "str::is_empty")]
        remark: &'a str,
        ext_fields: Fields,
    }
    let header = Header {
        code: head.code,
        language: head.language.name().unwrap_or("OTHER"),
        version: head.version.0,
        opaque,
        flag: head.flag,
        remark: head.remark,
        ext_fields: FieldsOf(frame),
    };
    serde_json::to_writer(out.writer(), &header).map_err(|error| error.to_string())
}

struct FieldsOf<'a, F: ?Sized>(&'a F);

impl<F: Encode + ?Sized> Serialize for FieldsOf<'_, F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let mut result: Result<(), S::Error> = Ok(());
        self.0.visit_fields(&mut |name, value| {
            if result.is_ok() {
                result = map.serialize_entry(name, value);
            }
        });
        result?;
        map.end()
    }
}
