//! Text files as people save them, line by line, in bounded memory.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytes;

const BUFFER_BYTES: usize = 64 << 10;
/// Room for a byte-order mark and a line ending, which do not count towards the limit.
const FRAMING_BYTES: usize = 8;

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
        // The decoder waits for three bytes, which would hold back a short first line. So it gets
        // only what starts as UTF-16's byte-order mark does.
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            [0xfe | 0xff, ..] => Box::new(BufReader::new(DecodeReaderBytes::new(input))),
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
        } else if self.number == 1 && is_unfinished && bytes.contains(&b'\r') {
            Err("the lines end in CR alone; save the file with LF or CRLF".into())
        } else {
            str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
                "the line is not UTF-8 text; save the file as UTF-8, or give bytes as \
                 body_base64 with --input jsonl"
                    .into()
            })
        };
        Ok(Some(Line { number: self.number, text, is_unfinished }))
    }
}
