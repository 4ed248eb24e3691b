//! Text line by line, in bounded memory.

use std::io::{self, BufRead, Read};

use super::text::{MARK, as_text};

/// Room for a byte-order mark and a line ending, which do not count towards the limit.
const FRAMING_BYTES: usize = 8;

pub(super) struct Line<'a> {
    /// From 1, with blank lines counted.
    pub(super) number: u64,
    /// The text without its ending, or what is wrong with it.
    pub(super) text: Result<&'a str, String>,
}

impl Line<'_> {
    pub(super) fn is_blank(&self) -> bool {
        self.text.as_ref().is_ok_and(|text| text.trim_start().is_empty())
    }
}

pub(super) struct Lines {
    input: Box<dyn BufRead>,
    limit: usize,
    number: u64,
    buffer: Vec<u8>,
}

impl Lines {
    pub(super) fn new(input: Box<dyn BufRead>, limit: usize) -> Self {
        Self { input, limit, number: 0, buffer: Vec::new() }
    }

    pub(super) fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        self.buffer.clear();
        let most = self.limit + FRAMING_BYTES;
        let size = (&mut self.input).take(most as u64).read_until(b'\n', &mut self.buffer)?;
        if size == 0 {
            return Ok(None);
        }
        self.number += 1;
        let is_cut = size == most && !self.buffer.ends_with(b"\n");
        if is_cut {
            self.input.skip_until(b'\n')?;
        }
        let mut bytes = self.buffer.strip_prefix(MARK).unwrap_or(&self.buffer);
        while let [rest @ .., b'\r' | b'\n'] = bytes {
            bytes = rest;
        }
        let text = if is_cut || bytes.len() > self.limit {
            Err(format!("the line is over the limit of {} MiB", self.limit >> 20))
        } else if bytes.contains(&b'\r') {
            Err("the line holds a CR alone; save the file with LF or CRLF".into())
        } else {
            as_text(bytes).ok_or_else(|| {
                "the line is damaged or not UTF-8 text; save the file as UTF-8, or give bytes as \
                 body_base64 with --input jsonl"
                    .into()
            })
        };
        Ok(Some(Line { number: self.number, text }))
    }
}
