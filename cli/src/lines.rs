//! Text files as people save them, line by line, in bounded memory.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

const BUFFER_BYTES: usize = 64 << 10;
/// Room for a byte-order mark and a line ending, which do not count towards the limit.
const FRAMING_BYTES: usize = 8;
/// The units that start a surrogate pair in UTF-16.
const FIRST_HALVES: Range<u16> = 0xd800..0xdc00;

pub(crate) struct Line<'a> {
    /// From 1, with blank lines counted.
    pub(crate) number: u64,
    /// The text without its ending, or what is wrong with it.
    pub(crate) text: Result<&'a str, String>,
    /// The input ended in place of a newline.
    pub(crate) is_unfinished: bool,
}

impl Line<'_> {
    pub(crate) fn is_blank(&self) -> bool {
        self.text.as_ref().is_ok_and(|text| text.trim_start().is_empty())
    }
}

pub(crate) struct Lines {
    input: Box<dyn BufRead>,
    limit: usize,
    number: u64,
    buffer: Vec<u8>,
}

impl Lines {
    /// Waits for the first bytes.
    pub(crate) fn new(input: impl Read + 'static, limit: usize) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            // Only what starts as UTF-16's byte-order mark does is worth waiting for a second byte.
            [0xfe | 0xff, ..] => {
                let mut mark = Vec::new();
                (&mut input).take(2).read_to_end(&mut mark)?;
                match mark[..] {
                    [0xff, 0xfe] => Box::new(Utf16::decode(input, u16::from_le_bytes)),
                    [0xfe, 0xff] => Box::new(Utf16::decode(input, u16::from_be_bytes)),
                    _ => Box::new(io::Cursor::new(mark).chain(input)),
                }
            }
            [] => Box::new(io::empty()),
            _ => Box::new(input),
        };
        Ok(Self { input, limit, number: 0, buffer: Vec::new() })
    }

    pub(crate) fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        self.buffer.clear();
        let most = self.limit + FRAMING_BYTES;
        let size = (&mut self.input).take(most as u64).read_until(b'\n', &mut self.buffer)?;
        if size == 0 {
            return Ok(None);
        }
        self.number += 1;
        let has_newline = self.buffer.ends_with(b"\n");
        let is_cut = size == most && !has_newline;
        let is_unfinished = !has_newline && !is_cut;
        if is_cut {
            self.input.skip_until(b'\n')?;
        }
        if is_unfinished {
            // A terminal would be read again after its Ctrl-D.
            self.input = Box::new(io::empty());
        }
        // Files that were joined have a mark each.
        let mut bytes = self.buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.buffer);
        while let [rest @ .., b'\r' | b'\n'] = bytes {
            bytes = rest;
        }
        let text = if is_cut || bytes.len() > self.limit {
            Err(format!("the line is over the limit of {} MiB", self.limit >> 20))
        } else if bytes.contains(&b'\r') {
            Err("the line holds a CR alone; save the file with LF or CRLF".into())
        } else {
            str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
                "the line is damaged or not UTF-8 text; save the file as UTF-8, or give bytes as \
                 body_base64 with --input jsonl"
                    .into()
            })
        };
        Ok(Some(Line { number: self.number, text, is_unfinished }))
    }
}

/// UTF-16 as UTF-8. Damage becomes a byte that UTF-8 never has, where the usual U+FFFD would pass
/// for text.
struct Utf16<R> {
    bytes: io::Bytes<R>,
    to_unit: fn([u8; 2]) -> u16,
    /// What followed half a surrogate pair in place of the other half.
    ahead: Option<u16>,
}

impl<R: BufRead> Utf16<R> {
    fn decode(input: R, to_unit: fn([u8; 2]) -> u16) -> BufReader<Self> {
        BufReader::new(Self { bytes: input.bytes(), to_unit, ahead: None })
    }

    fn unit(&mut self) -> io::Result<Option<u16>> {
        if self.ahead.is_some() {
            return Ok(self.ahead.take());
        }
        let Some(first) = self.bytes.next().transpose()? else { return Ok(None) };
        let second = self.bytes.next().transpose()?;
        // A cut unit counts as a pair that is never finished.
        Ok(Some(second.map_or(FIRST_HALVES.start, |second| (self.to_unit)([first, second]))))
    }
}

impl<R: BufRead> Read for Utf16<R> {
    /// Gives one character, so it never waits for more. Its `BufReader` always has room for that.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Some(first) = self.unit()? else { return Ok(0) };
        let second = if FIRST_HALVES.contains(&first) { self.unit()? } else { None };
        if let Some(Ok(character)) = char::decode_utf16([first].into_iter().chain(second)).next() {
            return Ok(character.encode_utf8(out).len());
        }
        self.ahead = second;
        out[0] = 0xff;
        Ok(1)
    }
}
