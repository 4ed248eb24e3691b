//! Frames, in both header encodings.

use std::borrow::Cow;
use std::str::from_utf8;

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::fields::MAX_FIELDS;
use crate::reader::Reader;
use crate::{DecodeError, Fields, InvalidInput, Language, Payload, Request};
use crate::{RequestCode, ResponseCode, Version};

const RESPONSE: i32 = 1;
const ONEWAY: i32 = 2;

/// How a frame's header is written. A server may answer in either, whatever it was asked in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    /// JSON, the Java client's default.
    Json = 0,
    /// The compact form that RocketMQ calls `ROCKETMQ`.
    #[default]
    Binary = 1,
}

/// One request or response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// A [`RequestCode`] or a [`ResponseCode`].
    pub code: i32,
    /// The sender's language.
    pub language: Language,
    /// The sender's release.
    pub version: Version,
    /// Pairs a response with its request. Each side numbers its own requests.
    pub opaque: i32,
    /// Bit 0 marks a response, bit 1 a request that wants none.
    pub flag: i32,
    /// Free text, mostly the reason for an error; empty if there is none.
    pub remark: String,
    /// The named values.
    pub fields: Fields,
    /// What follows the header.
    pub body: Bytes,
    /// How the header is written.
    pub encoding: Encoding,
}

impl Frame {
    /// The largest frame that servers accept, length prefix included.
    pub const MAX_BYTES: usize = 16 << 20;

    /// A request with no fields and no body.
    pub fn new(code: RequestCode) -> Self {
        Self {
            code: code.0,
            language: Language::RUST,
            version: Version::V5_3_3,
            opaque: 0,
            flag: 0,
            remark: String::new(),
            fields: Fields::default(),
            body: Bytes::new(),
            encoding: Encoding::default(),
        }
    }

    /// The frame for a typed request.
    pub fn request(request: &impl Request) -> Self {
        let mut frame = Self::new(request.code());
        request.write(&mut frame);
        frame
    }

    /// The response to this request, in the same encoding. Pass `&()` for an empty one.
    pub fn response(&self, code: ResponseCode, payload: &impl Payload) -> Self {
        let (opaque, encoding) = (self.opaque, self.encoding);
        let mut frame = Self { opaque, encoding, flag: RESPONSE, ..Self::new(RequestCode(code.0)) };
        payload.write(&mut frame);
        frame
    }

    /// Marks a request as wanting no response.
    pub fn oneway(self) -> Self {
        Self { flag: self.flag | ONEWAY, ..self }
    }

    /// Whether this answers a request.
    pub fn is_response(&self) -> bool {
        self.flag & RESPONSE != 0
    }

    /// Whether this is a request that wants no response.
    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY != 0
    }

    /// The code of a request.
    pub fn request_code(&self) -> RequestCode {
        RequestCode(self.code)
    }

    /// The code of a response.
    pub fn response_code(&self) -> ResponseCode {
        ResponseCode(self.code)
    }

    /// Reads the fields or the body as `P`.
    pub fn parse<P: Payload>(&self) -> Result<P, DecodeError> {
        P::read(self)
    }

    /// Appends the whole frame. After an error, `out` is as it was.
    pub fn encode(&self, out: &mut BytesMut) -> Result<(), InvalidInput> {
        self.encode_head(out)?;
        out.extend_from_slice(&self.body);
        Ok(())
    }

    /// Appends everything but the body, for callers that write a large one without copying it.
    pub fn encode_head(&self, out: &mut BytesMut) -> Result<(), InvalidInput> {
        let start = out.len();
        out.put_u64(0);
        let written = match self.encoding {
            Encoding::Binary => self.write_binary(out),
            Encoding::Json => self.write_json(out),
        };
        let header = out.len() - start - 8;
        let total = 8 + header + self.body.len();
        let problem = written.err().or_else(|| {
            (total > Self::MAX_BYTES).then(|| format!("{total} bytes are over the 16 MiB limit"))
        });
        if let Some(problem) = problem {
            out.truncate(start);
            return Err(InvalidInput::new("frame", problem));
        }
        let mut prefix = &mut out[start..];
        prefix.put_u32(total as u32 - 4);
        prefix.put_u32((self.encoding as u32) << 24 | header as u32);
        Ok(())
    }

    /// Takes the first frame off `input`, or returns `None` if it is not whole yet.
    ///
    /// An oversize frame is refused from its first four bytes. After an error the stream has
    /// lost its place and must be closed.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Self>, DecodeError> {
        let Some(prefix) = input.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*prefix) as usize;
        if !(4..=Self::MAX_BYTES - 4).contains(&length) {
            let problem = format!("a frame of {length} bytes is outside the limits of 4 to 16 MiB");
            return Err(DecodeError::new(problem + "; is the peer RocketMQ, and without TLS?"));
        }
        if input.len() < 4 + length {
            return Ok(None);
        }
        let mut whole = input.split_to(4 + length);
        let mut reader = Reader::new(&whole[4..], "a frame");
        let mark = reader.u32()?;
        let header = reader.take(mark as usize & 0xFF_FFFF)?;
        let mut frame = match mark >> 24 {
            0 => Self::read_json(header)?,
            1 => Self::read_binary(header)?,
            _ => return Err(reader.error("has an unknown header encoding")),
        };
        // An empty body must not keep the read buffer alive.
        if !reader.is_empty() {
            frame.body = whole.split_off(8 + header.len()).freeze();
        }
        Ok(Some(frame))
    }

    fn write_binary(&self, out: &mut BytesMut) -> Result<(), String> {
        let short = |value: i64, what: &str| {
            i16::try_from(value).map_err(|_| format!("{what} {value} does not fit a binary header"))
        };
        out.put_i16(short(self.code.into(), "code")?);
        out.put_u8(self.language.0);
        out.put_i16(short(self.version.0.into(), "version")?);
        out.put_i32(self.opaque);
        out.put_i32(self.flag);
        out.put_u32(self.remark.len() as u32);
        out.extend_from_slice(self.remark.as_bytes());
        let start = out.len();
        out.put_u32(0);
        for (name, value) in self.fields.iter() {
            out.put_i16(short(name.len() as i64, "a field name of length")?);
            out.extend_from_slice(name.as_bytes());
            out.put_u32(value.len() as u32);
            out.extend_from_slice(value.as_bytes());
        }
        let length = (out.len() - start - 4) as u32;
        (&mut out[start..]).put_u32(length);
        Ok(())
    }

    fn read_binary(header: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(header, "a binary header");
        let text = |bytes| from_utf8(bytes).map_err(|_| DecodeError::new("a header is not UTF-8"));
        let mut frame = Self {
            code: (reader.u16()? as i16).into(),
            language: Language(reader.u8()?),
            version: Version((reader.u16()? as i16).into()),
            opaque: reader.i32()?,
            flag: reader.i32()?,
            remark: text(reader.long_bytes()?)?.to_owned(),
            fields: Fields::default(),
            body: Bytes::new(),
            encoding: Encoding::Binary,
        };
        let entries = reader.long_bytes()?;
        frame.fields.reserve(entries.len());
        let mut entries = Reader::new(entries, "a header field");
        while !entries.is_empty() {
            if frame.fields.len() == MAX_FIELDS {
                return Err(reader.error("has too many fields"));
            }
            frame.fields.push(text(entries.short_bytes()?)?, text(entries.long_bytes()?)?);
        }
        frame.fields.drop_repeats();
        Ok(frame)
    }

    fn write_json(&self, out: &mut BytesMut) -> Result<(), String> {
        let header = JsonHeader {
            code: self.code,
            language: self.language.name().unwrap_or("OTHER").into(),
            version: self.version.0,
            opaque: self.opaque,
            flag: self.flag,
            remark: (!self.remark.is_empty()).then_some(self.remark.as_str().into()),
            ext_fields: Some(Cow::Borrowed(&self.fields)),
        };
        serde_json::to_writer(out.writer(), &header).map_err(|error| error.to_string())
    }

    fn read_json(header: &[u8]) -> Result<Self, DecodeError> {
        let header: JsonHeader = serde_json::from_slice(header)
            .map_err(|error| DecodeError::new(format_args!("a JSON header is broken: {error}")))?;
        Ok(Self {
            code: header.code,
            language: Language::from_name(&header.language),
            version: Version(header.version),
            opaque: header.opaque,
            flag: header.flag,
            remark: header.remark.unwrap_or_default().into_owned(),
            fields: header.ext_fields.unwrap_or_default().into_owned(),
            body: Bytes::new(),
            encoding: Encoding::Json,
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonHeader<'a> {
    code: i32,
    #[serde(default, borrow)]
    language: Cow<'a, str>,
    #[serde(default)]
    version: i32,
    #[serde(default)]
    opaque: i32,
    #[serde(default)]
    flag: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    remark: Option<Cow<'a, str>>,
    ext_fields: Option<Cow<'a, Fields>>,
}
