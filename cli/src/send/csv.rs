//! CSV with a header, as spreadsheets save it.

use std::io::{self, BufRead, BufReader, Read};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use rktmq_producer::Message;

use super::row::{Body, Key, Keys, Row};
use super::source::Item;
use super::text::{MARK, as_text};

/// The largest body with every quote doubled, and room for the rest.
const MAX_ROW_BYTES: usize = 2 * Message::MAX_BODY_BYTES + (1 << 20);
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// Spreadsheets use the second where a comma marks decimals, and the third for "Unicode text".
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];
/// Follows the input. The parser takes a quote that is never closed for a last, long cell, and this
/// row then shows up inside that cell.
const LAST_ROW: &[u8] = b"\n\0\n";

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
            Self::Flag => row.flag = Some(number("flag", word)?),
            Self::DelayLevel => row.delay_level = Some(number("delay_level", word)?),
            Self::DelayMs => row.delay_ms = Some(number("delay_ms", word)?),
            Self::Property(name) => {
                row.properties.get_or_insert_default().add(name.clone(), cell.into())?;
            }
            Self::Unnamed => {
                bail!("it has a cell under no heading; quote a cell that holds a delimiter")
            }
        }
        Ok(())
    }
}

fn number<T: FromStr>(column: &str, cell: &str) -> Result<T> {
    cell.parse().map_err(|_| anyhow!("the {column} {cell:.64?} is not a whole number in its range"))
}

pub(super) struct Csv {
    reader: Reader<BufReader<Feed>>,
    header: ByteRecord,
    columns: Vec<Column>,
    /// The header has a space after each delimiter, as people type it, and so will the rows.
    is_spaced: bool,
    /// The lines up to the header's, which the reader has not seen.
    first_lines: u64,
    record: ByteRecord,
}

impl Csv {
    /// Reads the header. `None` for an input with nothing in it.
    pub(super) fn open(input: Box<dyn BufRead>) -> Result<Option<Self>> {
        let mut feed =
            BufReader::new(Feed { input, after_cr: false, row_bytes: 0, has_ended: false });
        let (mut first_lines, mut delimiters) = (0, DELIMITERS.to_vec());
        let line: Vec<u8> = loop {
            let mut line = Vec::new();
            (&mut feed).take(MAX_HEADER_BYTES).read_until(b'\n', &mut line)?;
            first_lines += 1;
            if line == LAST_ROW[1..] && feed.get_ref().has_ended {
                return Ok(None);
            }
            ensure!(line.ends_with(b"\n"), "the header is over 64 KiB");
            match line.strip_prefix(MARK).unwrap_or(&line) {
                // Excel's own way to name the delimiter.
                [b's', b'e', b'p', b'=', delimiter, b'\n'] => delimiters = vec![*delimiter],
                text if text
                    .iter()
                    .all(|it| it.is_ascii_whitespace() || DELIMITERS.contains(it)) => {}
                text => break text.into(),
            }
        };
        let text =
            as_text(&line).context("the header is not UTF-8 text; save the file as CSV UTF-8")?;

        ensure!(
            text.matches('"').count().is_multiple_of(2),
            "a heading in line {first_lines} has a line break, or a quote that is not closed"
        );

        for delimiter in delimiters {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).has_headers(false).flexible(true);
            let header = builder.from_reader(text.as_bytes()).into_records().next().transpose()?;
            let header = header.unwrap_or_default();
            let columns: Vec<Column> = header.iter().map(Column::new).collect();
            if columns.contains(&Column::Body) || columns.contains(&Column::BodyBase64) {
                check(&columns, &header)?;
                let is_spaced = header.iter().skip(1).all(|heading| heading.starts_with(' '));
                let (reader, header) = (builder.from_reader(feed), header.into_byte_record());
                return Ok(Some(Self {
                    reader,
                    header,
                    columns,
                    is_spaced,
                    first_lines,
                    record: ByteRecord::new(),
                }));
            }
        }
        bail!(
            "line {first_lines} should be a header with a column named body, but is {:.80?}",
            text.trim_end()
        )
    }

    pub(super) fn next(&mut self) -> Result<Option<Item>> {
        loop {
            self.reader.get_mut().get_mut().row_bytes = 0;
            if !self.reader.read_byte_record(&mut self.record)? {
                return Ok(None);
            }
            let bytes = self.record.as_slice();
            let has_ended = self.reader.get_ref().get_ref().has_ended;
            if has_ended && bytes == b"\0" {
                return Ok(None);
            }
            let is_unclosed = has_ended && bytes.ends_with(LAST_ROW);
            if bytes.trim_ascii().is_empty() || self.is_header() {
                continue;
            }
            // Counted back from the row's end, since its start may be that of blank lines before it.
            let newlines =
                bytes.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!is_unclosed);
            let line = self.first_lines + self.reader.position().line() - newlines as u64;
            let row = if is_unclosed {
                Err(anyhow!("a quote in this row is never closed, so it takes in all later lines"))
            } else {
                self.row()
            };
            return Ok(Some(match row {
                Ok(row) => Item::new(line, row),
                Err(error) => Item::malformed(line, error, self.order_key()),
            }));
        }
    }

    /// Files that were joined have a header each.
    fn is_header(&self) -> bool {
        let cells = self.record.as_slice();
        self.record.len() == self.header.len()
            && cells.strip_prefix(MARK).unwrap_or(cells) == self.header.as_slice()
    }

    fn row(&self) -> Result<Row> {
        let mut row = Row::default();
        for (index, cell) in self.record.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            let mut cell =
                as_text(cell).context("the row is not UTF-8 text; save the file as CSV UTF-8")?;
            if self.is_spaced && index > 0 {
                let remedy =
                    "a quote must follow the delimiter at once; remove the space before it";
                ensure!(!cell.starts_with(" \""), remedy);
                cell = cell.strip_prefix(' ').unwrap_or(cell);
            }
            self.columns.get(index).unwrap_or(&Column::Unnamed).fill(&mut row, cell)?;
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

/// The input with LF for every line ending, also inside a cell, and then [`LAST_ROW`].
struct Feed {
    input: Box<dyn BufRead>,
    after_cr: bool,
    /// What has been read for the current row.
    row_bytes: usize,
    has_ended: bool,
}

impl Read for Feed {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(io::Error::other(
                "a row is over the limit of 9 MiB; is a quote left open?",
            ));
        }
        let mut kept = 0;
        while kept == 0 && !self.has_ended {
            let count = self.input.read(out)?;
            if count == 0 {
                self.has_ended = true;
                // Its `BufReader` always has room for that.
                return (&mut &*LAST_ROW).read(out);
            }
            for index in 0..count {
                let byte = out[index];
                if !(self.after_cr && byte == b'\n') {
                    out[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_cr = byte == b'\r';
            }
        }
        self.row_bytes += kept;
        Ok(kept)
    }
}
