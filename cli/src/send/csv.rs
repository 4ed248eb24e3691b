//! CSV with a header, as spreadsheets save it.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use rktmq_producer::Message;

use super::quotes;
use super::row::{Body, Key, Keys, Row, Whole};
use super::source::Item;
use super::text::{MARK, as_text};

/// The largest body with every quote doubled, and room for the rest.
const MAX_ROW_BYTES: usize = 2 * Message::MAX_BODY_BYTES + (1 << 20);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Spreadsheets use the second where a comma marks decimals, and the third for "Unicode text".
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];
const NO_HEADING: &str = "it has a cell under no heading; quote a cell that holds a delimiter";

#[derive(PartialEq)]
enum Column {
    Body,
    BodyBase64,
    Id,
    Tag,
    Keys,
    OrderKey,
    Flag,
    DelayLevel,
    DelayMs,
    Property(String),
    Unnamed,
}

impl Column {
    fn new(heading: &str) -> Self {
        match &*heading.trim().to_lowercase().replace([' ', '-'], "_") {
            "body" => Self::Body,
            "body_base64" => Self::BodyBase64,
            "id" => Self::Id,
            "tag" | "tags" => Self::Tag,
            "key" | "keys" => Self::Keys,
            "order_key" => Self::OrderKey,
            "flag" => Self::Flag,
            "delay_level" => Self::DelayLevel,
            "delay_ms" => Self::DelayMs,
            "" => Self::Unnamed,
            _ => Self::Property(heading.trim().into()),
        }
    }

    /// Puts a cell that is not empty into its row. Only a body and a property keep their spaces.
    fn fill(&self, row: &mut Row, cell: &str) -> Result<()> {
        let word = cell.trim();
        match self {
            Self::Body => row.body = Some(Body(cell.into())),
            _ if word.is_empty() => {}
            Self::BodyBase64 => row.body_base64 = Some(word.into()),
            Self::Id => row.id = Some(word.into()),
            Self::Tag => row.tag = Some(word.into()),
            Self::Keys => row.keys = Some(Keys::split(word)?),
            Self::OrderKey => row.order_key = Some(Key(word.into())),
            Self::Flag => row.flag = Some(Whole::parse(word).context("flag")?),
            Self::DelayLevel => row.delay_level = Some(Whole::parse(word).context("delay_level")?),
            Self::DelayMs => row.delay_ms = Some(Whole::parse(word).context("delay_ms")?),
            Self::Property(name) => {
                row.properties.get_or_insert_default().add(name.clone(), cell.into())?;
            }
            Self::Unnamed => bail!(NO_HEADING),
        }
        Ok(())
    }
}

pub(super) struct Csv {
    reader: Reader<Feed>,
    /// The header's line without its ending, and its cells.
    header_line: Vec<u8>,
    header: ByteRecord,
    columns: Vec<Column>,
    /// The header has a space after each delimiter, as people type it, and so will the rows.
    is_spaced: bool,
    /// The header's line ending. In a cell it stands for LF.
    ending: &'static str,
    /// How many lines have ended.
    lines: u64,
    /// A cell with backslashes before its quotes began in an earlier row, and has not ended.
    is_in_escaped_cell: bool,
    record: ByteRecord,
}

impl Csv {
    /// Reads the header. `None` for an input with nothing in it.
    pub(super) fn open(mut input: Box<dyn BufRead>) -> Result<Option<Self>> {
        let mut lines = 0;
        let mut delimiters = DELIMITERS.to_vec();
        let (header_line, ending) = loop {
            let Some((line, ending)) = read_line(&mut input)? else { return Ok(None) };
            lines += 1;
            match line.strip_prefix(MARK).unwrap_or(&line) {
                // Excel's own way to name the delimiter.
                [b's', b'e', b'p', b'=', delimiter] => delimiters = vec![*delimiter],
                text if text
                    .iter()
                    .all(|it| it.is_ascii_whitespace() || DELIMITERS.contains(it)) => {}
                text => break (text.to_vec(), ending),
            }
        };
        let text = as_text(&header_line)
            .context("the header is not UTF-8 text; save the file as CSV UTF-8")?;
        ensure!(
            text.matches('"').count().is_multiple_of(2),
            "a heading in line {lines} has a line break, or a quote that is not closed"
        );

        for delimiter in delimiters {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).has_headers(false).flexible(true);
            let header = builder.from_reader(text.as_bytes()).into_records().next().transpose()?;
            let header = header.unwrap_or_default();
            let columns: Vec<Column> = header.iter().map(Column::new).collect();
            if columns.contains(&Column::Body) || columns.contains(&Column::BodyBase64) {
                quotes::check(&header_line, header.as_byte_record())
                    .with_context(|| format!("the header in line {lines}"))?;
                check(&columns, &header)?;
                return Ok(Some(Self {
                    reader: builder.from_reader(Feed { input, copy: Vec::new(), taken: 0 }),
                    is_spaced: header.iter().skip(1).all(|heading| heading.starts_with(' ')),
                    header_line,
                    header: header.into_byte_record(),
                    columns,
                    ending,
                    lines,
                    is_in_escaped_cell: false,
                    record: ByteRecord::new(),
                }));
            }
        }
        bail!("line {lines} should be a header with a column named body, but is {text:.80?}")
    }

    pub(super) fn next(&mut self) -> Result<Option<Item>> {
        loop {
            let start = self.reader.position().byte();
            if !self.reader.read_byte_record(&mut self.record)? {
                return Ok(None);
            }
            let length = self.reader.position().byte() - start;
            let source = self.reader.get_mut().take_parsed(length as usize);
            // Blank lines come with the row after them, and so does the LF of a CRLF.
            let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
            let (breaks, text) = source.split_at(source.iter().take_while(is_break).count());
            let text = &text[..text.len() - text.iter().rev().take_while(is_break).count()];
            let first_line = self.lines + self.count_lines(breaks) + 1;
            let last_line = first_line + self.count_lines(text);
            self.lines += self.count_lines(&source);

            if self.is_filler(text) {
                continue;
            }
            let row = self.check_quotes(text).and_then(|quoted| self.row(text, &quoted));
            return Ok(Some(match row {
                Ok(row) => Item::new(first_line, row),
                Err(mut error) => {
                    if last_line > first_line {
                        error =
                            error.context(format!("the row is lines {first_line} to {last_line}"));
                    }
                    Item::malformed(first_line, error, self.order_key())
                }
            }));
        }
    }

    fn count_lines(&self, bytes: &[u8]) -> u64 {
        let last = if self.ending == "\r" { b'\r' } else { b'\n' };
        memchr::memchr_iter(last, bytes).count() as u64
    }

    /// The parser ends a cell at its first `\"`, and would take the cell's further lines for rows.
    fn check_quotes(&mut self, text: &[u8]) -> Result<Vec<bool>> {
        if self.is_in_escaped_cell {
            self.is_in_escaped_cell = !quotes::has_odd_unescaped(text);
            bail!("it is part of the refused cell before it");
        }
        quotes::check(text, &self.record).map_err(|error| {
            if !text.windows(2).any(|pair| pair == b"\\\"") {
                return error;
            }
            self.is_in_escaped_cell = quotes::has_odd_unescaped(text);
            anyhow!(
                "a quote in a cell has a backslash before it; CSV doubles it, so export the file \
                 with \" as the escape character"
            )
        })
    }

    /// Whether the row is blank, or the header of another file that was joined to this one.
    fn is_filler(&self, text: &[u8]) -> bool {
        let cells = self.record.as_slice();
        let quotes = memchr::memchr_iter(b'"', text).count();
        (cells.is_empty() && quotes.is_multiple_of(2))
            || (cells.trim_ascii().is_empty() && quotes == 0)
            || text.strip_prefix(MARK) == Some(&self.header_line[..])
            || (self.header.len() > 1 && self.record == self.header)
    }

    fn row(&self, text: &[u8], quoted: &[bool]) -> Result<Row> {
        ensure!(
            text != self.header_line,
            "it repeats the header; remove it, or quote it to send it"
        );
        // Such a row was cut off or split at a delimiter, so its cells may not be what they seem.
        ensure!(self.record.len() <= self.columns.len(), NO_HEADING);
        let named = self.columns.iter().rposition(|column| *column != Column::Unnamed);
        let needed = named.map_or(0, |last| last + 1);
        ensure!(
            self.record.len() >= needed,
            "it has only {} of the header's {needed} cells; give empty ones their delimiters, and \
             quote a cell that holds a line break",
            self.record.len()
        );
        let mut row = Row::default();
        for (index, cell) in self.record.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            let mut cell = as_text(cell)
                .context("the row holds a NUL or is not UTF-8 text; save the file as CSV UTF-8")?;
            if self.is_spaced && index > 0 && !quoted[index] {
                cell = cell.strip_prefix(' ').unwrap_or(cell);
            }
            self.columns[index].fill(&mut row, &cell.replace(self.ending, "\n"))?;
        }
        Ok(row)
    }

    /// Of a row that is wrong in other ways.
    fn order_key(&self) -> Option<Key> {
        let index = self.columns.iter().position(|column| *column == Column::OrderKey)?;
        let key = as_text(self.record.get(index)?)?.trim();
        (!key.is_empty()).then(|| Key(key.into()))
    }
}

/// A line up to the header's, and its ending.
fn read_line(input: &mut impl BufRead) -> Result<Option<(Vec<u8>, &'static str)>> {
    let mut line = Vec::new();
    loop {
        match input.bytes().next().transpose()? {
            None if line.is_empty() => return Ok(None),
            None | Some(b'\n') => return Ok(Some((line, "\n"))),
            Some(b'\r') if input.fill_buf()?.starts_with(b"\n") => {
                input.consume(1);
                return Ok(Some((line, "\r\n")));
            }
            Some(b'\r') => return Ok(Some((line, "\r"))),
            Some(byte) => line.push(byte),
        }
        ensure!(line.len() < MAX_HEADER_BYTES, "the header is over 64 KiB");
    }
}

/// A fault of the header is one error, and not one for each row.
fn check(columns: &[Column], header: &csv::StringRecord) -> Result<()> {
    for (index, column) in columns.iter().enumerate() {
        let is_repeat = *column != Column::Unnamed && columns[..index].contains(column);
        ensure!(!is_repeat, "the header has two columns for {:.64?}", header[index].trim());
        if let Column::Property(name) = column {
            Message::new("-", "-").property(name, "-").validate()?;
        }
    }
    Ok(())
}

/// The input, with a copy of what the parser has read, to hold its cells against.
struct Feed {
    input: Box<dyn BufRead>,
    copy: Vec<u8>,
    /// How much of the copy belongs to earlier rows.
    taken: usize,
}

impl Feed {
    fn take_parsed(&mut self, length: usize) -> Vec<u8> {
        self.taken += length;
        self.copy[self.taken - length..self.taken].to_vec()
    }
}

impl Read for Feed {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.copy.drain(..std::mem::take(&mut self.taken));
        if self.copy.len() > MAX_ROW_BYTES {
            return Err(io::Error::other(
                "a row is over the limit of 9 MiB; is a quote left open?",
            ));
        }
        let count = self.input.read(out)?;
        self.copy.extend_from_slice(&out[..count]);
        Ok(count)
    }
}
