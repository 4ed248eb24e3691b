//! The input as UTF-8, however it was saved.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::time::Duration;

const BUFFER_BYTES: usize = 64 << 10;
/// Ctrl-C also ends the program that writes our input, maybe in mid-line. So an input that does not
/// end in a newline waits this long for the signal.
const SIGNAL_TIME: Duration = Duration::from_millis(50);
/// The units that start a surrogate pair in UTF-16.
const FIRST_HALVES: Range<u16> = 0xd800..0xdc00;

/// A byte-order mark, which files that were joined have one each of.
pub(super) const MARK: &[u8] = "\u{feff}".as_bytes();

/// Decodes UTF-16 if the input starts with its byte-order mark. This waits for the first bytes.
pub(super) fn open(input: impl Read + 'static) -> io::Result<Box<dyn BufRead>> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    // Only what starts as that mark does is worth waiting for a second byte.
    if !matches!(input.fill_buf()?, [0xfe | 0xff, ..]) {
        return Ok(Box::new(input));
    }
    let mut mark = Vec::new();
    (&mut input).take(2).read_to_end(&mut mark)?;
    Ok(match mark[..] {
        [0xff, 0xfe] => Box::new(Utf16::decode(input, u16::from_le_bytes)),
        [0xfe, 0xff] => Box::new(Utf16::decode(input, u16::from_be_bytes)),
        _ => Box::new(io::Cursor::new(mark).chain(input)),
    })
}

/// Text, unless it is damaged or holds the NULs of UTF-16 without a mark.
pub(super) fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// An input that ends once, and in mid-line only after [`SIGNAL_TIME`].
pub(super) struct CarefulEnd<R> {
    /// `None` after its end, since a terminal would be read again after its Ctrl-D.
    input: Option<R>,
    is_in_line: bool,
}

impl<R> CarefulEnd<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input: Some(input), is_in_line: false }
    }
}

impl<R: Read> Read for CarefulEnd<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Some(input) = self.input.as_mut().filter(|_| !out.is_empty()) else { return Ok(0) };
        let count = input.read(out)?;
        match out[..count].last() {
            Some(last) => self.is_in_line = *last != b'\n',
            None => self.input = None,
        }
        if count == 0 && self.is_in_line {
            std::thread::sleep(SIGNAL_TIME);
        }
        Ok(count)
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
