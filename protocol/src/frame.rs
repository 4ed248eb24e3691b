//! A frame in memory, and how it is read in both header encodings.

use std::borrow::Cow;
use std::fmt;
use std::str::from_utf8;

use bytes::{Buf, Bytes, BytesMut};
use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, Visitor};

use crate::encode::{MAX_FRAME_BYTES, ONEWAY_FLAG, RESPONSE_FLAG};
use crate::fields::{MAX_FIELDS, Text};
use crate::reader::Reader;
use crate::{BodySink, DecodeError, Encode, Fields, Head, InvalidInput, Language, Payload};
use crate::{Request, RequestCode, ResponseCode, Version};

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
    pub const MAX_BYTES: usize = MAX_FRAME_BYTES;

    /// A request with no fields and no body.
    pub fn new(code: RequestCode) -> Self {
        let Head { code, language, version, flag, encoding, .. } = Head::request(code);
        let (remark, fields, body) = (String::new(), Fields::default(), Bytes::new());
        Self { code, language, version, opaque: 0, flag, remark, fields, body, encoding }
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
        let mut frame =
            Self { opaque, encoding, flag: RESPONSE_FLAG, ..Self::new(RequestCode(code.0)) };
        payload.write(&mut frame);
        frame
    }

    /// Marks a request as wanting no response.
    pub fn oneway(self) -> Self {
        Self { flag: self.flag | ONEWAY_FLAG, ..self }
    }

    /// Whether this answers a request.
    pub fn is_response(&self) -> bool {
        self.flag & RESPONSE_FLAG != 0
    }

    /// Whether this is a request that wants no response.
    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY_FLAG != 0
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
        self.write_header(self.opaque, out)?;
        self.write_body(out);
        Ok(())
    }

    /// Takes the first frame off `input`, or returns `None` if it is not whole yet.
    ///
    /// An oversize frame is refused from its first four bytes. After an error the stream has
    /// lost its place and must be closed.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Self>, DecodeError> {
        let mut frame = Self::new(RequestCode(0));
        Ok(frame.decode_next(input)?.then_some(frame))
    }

    /// As [`decode`](Self::decode), but it overwrites this frame and tells whether it did.
    /// A reader that keeps one frame for this purpose allocates nothing for a header.
    pub fn decode_next(&mut self, input: &mut BytesMut) -> Result<bool, DecodeError> {
        let Some(total) = Self::next_len(input)?.filter(|&total| total <= input.len()) else {
            return Ok(false);
        };
        let mut reader = Reader::new(&input[4..total], "a frame");
        let mark = reader.u32()?;
        let header = reader.take(mark as usize & 0xFF_FFFF)?;
        self.remark.clear();
        self.fields.clear();
        self.fields.reserve(header.len());
        match mark >> 24 {
            0 => self.read_json(header)?,
            1 => self.read_binary(header)?,
            _ => return Err(reader.error("has an unknown header encoding")),
        }
        // Only requests are signed, and only signed headers repeat their fields.
        if !self.is_response() {
            self.fields.drop_repeats();
        }
        let body_start = 8 + header.len();
        input.advance(body_start);
        // An empty body must not keep the read buffer alive.
        self.body = match total - body_start {
            0 => Bytes::new(),
            length => input.split_to(length).freeze(),
        };
        Ok(true)
    }

    /// The whole length of the frame that `input` starts with, once its first four bytes are there.
    pub fn next_len(input: &[u8]) -> Result<Option<usize>, DecodeError> {
        let Some(prefix) = input.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*prefix) as usize;
        if !(4..=Self::MAX_BYTES - 4).contains(&length) {
            return Err(DecodeError::new(format_args!(
                "a frame claims {length} bytes, where 4 bytes to 16 MiB are allowed; is the peer \
                 RocketMQ, and without TLS?"
            )));
        }
        Ok(Some(4 + length))
    }

    fn read_binary(&mut self, header: &[u8]) -> Result<(), DecodeError> {
        let mut reader = Reader::new(header, "a binary header");
        let text = |bytes| from_utf8(bytes).map_err(|_| DecodeError::new("a header is not UTF-8"));
        self.encoding = Encoding::Binary;
        self.code = (reader.u16()? as i16).into();
        self.language = Language(reader.u8()?);
        self.version = Version((reader.u16()? as i16).into());
        self.opaque = reader.i32()?;
        self.flag = reader.i32()?;
        self.remark.push_str(text(reader.long_bytes()?)?);
        let mut entries = Reader::new(reader.long_bytes()?, "a header field");
        while !entries.is_empty() {
            if self.fields.len() == MAX_FIELDS {
                return Err(reader.error("has too many fields"));
            }
            self.fields.push(text(entries.short_bytes()?)?, text(entries.long_bytes()?)?);
        }
        Ok(())
    }

    fn read_json(&mut self, header: &[u8]) -> Result<(), DecodeError> {
        let broken = |error: &dyn fmt::Display| {
            DecodeError::new(format_args!("a JSON header is broken: {error}"))
        };
        (self.encoding, self.language) = (Encoding::Json, Language::OTHER);
        (self.version, self.opaque, self.flag) = (Version(0), 0, 0);
        // Checking the text once is much quicker than checking each string in it.
        let text = from_utf8(header).map_err(|error| broken(&error))?;
        let mut json = serde_json::Deserializer::from_str(text);
        let read = serde::Deserializer::deserialize_map(&mut json, JsonHeader(self));
        read.and_then(|()| json.end()).map_err(|error| broken(&error))
    }
}

impl Encode for Frame {
    fn head(&self) -> Head<'_> {
        let Self { code, language, version, flag, encoding, .. } = *self;
        Head { code, language, version, flag, remark: &self.remark, encoding }
    }

    fn visit_fields(&self, visit: &mut impl FnMut(&str, &str)) {
        for (name, value) in self.fields.iter() {
            visit(name, value);
        }
    }

    fn body_len(&self) -> usize {
        self.body.len()
    }

    fn write_body(&self, out: &mut impl BodySink) {
        out.put_shared(&self.body);
    }
}

/// Reads a JSON header into a frame's own buffers.
struct JsonHeader<'a>(&'a mut Frame);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum JsonKey {
    Code,
    Language,
    Version,
    Opaque,
    Flag,
    Remark,
    ExtFields,
    #[serde(other)]
    Other,
}

impl<'de> Visitor<'de> for JsonHeader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a frame's header")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (frame, mut code) = (self.0, None);
        while let Some(key) = map.next_key()? {
            match key {
                JsonKey::Code => code = Some(map.next_value()?),
                JsonKey::Language => frame.language = Language::from_name(&text(&mut map)?),
                JsonKey::Version => frame.version = Version(map.next_value()?),
                JsonKey::Opaque => frame.opaque = map.next_value()?,
                JsonKey::Flag => frame.flag = map.next_value()?,
                JsonKey::Remark => frame.remark.push_str(&text(&mut map)?),
                JsonKey::ExtFields => map.next_value_seed(&mut frame.fields)?,
                JsonKey::Other => {
                    map.next_value::<IgnoredAny>()?;
                }
            }
        }
        frame.code = code.ok_or_else(|| serde::de::Error::missing_field("code"))?;
        Ok(())
    }
}

/// The next value, which is a string or null.
fn text<'de, A: MapAccess<'de>>(map: &mut A) -> Result<Cow<'de, str>, A::Error> {
    Ok(map.next_value::<Option<Text<'de>>>()?.map(|text| text.0).unwrap_or_default())
}
