//! The rows of an input, in any format.

use std::io::Read;

use anyhow::{Error, Result, anyhow, ensure};
use clap::ValueEnum;
use rktmq_producer::Message;

use super::csv::Csv;
use super::lines::Lines;
use super::row::{Body, Key, MAX_ROW_BYTES, Row};
use super::text::{self, CarefulEnd};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Format {
    /// Each line is a body
    Lines,
    /// Each line is a JSON object: body or body_base64, and optionally id, tag, keys, properties,
    /// flag, order_key, delay_level, delay_ms or priority
    Jsonl,
    /// A header names the columns as in jsonl. Any other column, and priority too, is a property
    Csv,
    /// The whole input is one body, byte for byte
    Whole,
}

/// One row of the input.
pub(super) struct Item {
    /// Where it begins, from 1.
    pub(super) line: u64,
    /// If there is an error, this has only what decides the row's order.
    pub(super) row: Row,
    pub(super) error: Option<Error>,
}

impl Item {
    pub(super) fn new(line: u64, row: Row) -> Self {
        Self { line, row, error: None }
    }

    pub(super) fn malformed(line: u64, error: Error, order_key: Option<Key>) -> Self {
        Self { line, row: Row { order_key, ..Row::default() }, error: Some(error) }
    }
}

pub(super) enum Source {
    Lines(Lines),
    Jsonl {
        lines: Lines,
        has_begun: bool,
    },
    Csv(Box<Csv>),
    /// It has at most one row, which has been read.
    Read(Option<Box<Item>>),
}

impl Source {
    /// This waits for the first bytes, or for all of a [`Format::Whole`].
    pub(super) fn open(input: impl Read + 'static, format: Format) -> Result<Self> {
        let input = CarefulEnd::new(input);
        Ok(match format {
            Format::Lines => Self::Lines(Lines::new(text::open(input)?, Message::MAX_BODY_BYTES)),
            Format::Jsonl => Self::Jsonl {
                lines: Lines::new(text::open(input)?, MAX_ROW_BYTES),
                has_begun: false,
            },
            Format::Csv => match Csv::open(text::open(input)?)? {
                Some(csv) => Self::Csv(Box::new(csv)),
                None => Self::Read(None),
            },
            Format::Whole => Self::Read(Some(Box::new(whole(input)?))),
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<Item>> {
        let is_json = matches!(self, Self::Jsonl { .. });
        let (lines, is_first_json) = match self {
            Self::Lines(lines) => (lines, false),
            Self::Jsonl { lines, has_begun } => (lines, !std::mem::replace(has_begun, true)),
            Self::Csv(csv) => return csv.next(),
            Self::Read(item) => return Ok(item.take().map(|item| *item)),
        };
        while let Some(line) = lines.next()? {
            if line.is_blank() {
                continue;
            }
            if is_first_json && let Ok(text) = line.text {
                check_layout(text)?;
            }
            return Ok(Some(match line.text {
                Err(problem) => Item::malformed(line.number, Error::msg(problem), None),
                Ok(text) if !is_json => Item::new(line.number, Row::with_body(text)),
                Ok(text) => match Row::parse(text) {
                    Ok(row) => Item::new(line.number, row),
                    Err(error) => {
                        Item { line: line.number, row: Row::order_of(text), error: Some(error) }
                    }
                },
            }));
        }
        Ok(None)
    }
}

/// JSON in another layout is one error, and not one for each line. Some of its lines could even
/// pass for rows.
fn check_layout(first_line: &str) -> Result<()> {
    let text = first_line.trim();
    ensure!(
        !text.starts_with('['),
        "it is a JSON array, not one object to a line; convert it with jq -c '.[]'"
    );
    ensure!(text != "{", "its objects take several lines each; convert it with jq -c .");
    Ok(())
}

fn whole(input: impl Read) -> Result<Item> {
    let mut body = Vec::new();
    input.take(Message::MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body)?;
    if body.len() > Message::MAX_BODY_BYTES {
        return Ok(Item::malformed(1, anyhow!("the input is over the limit of 4 MiB"), None));
    }
    Ok(Item::new(1, Row { body: Some(Body(body)), ..Row::default() }))
}
