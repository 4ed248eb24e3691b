//! Whether a row of CSV says what the parser made of it. The parser refuses nothing: it drops the
//! quotes that break the format, and goes on.

use anyhow::{Result, bail, ensure};
use csv::ByteRecord;

use super::text::MARK;

/// Holds each cell against the row's `text`, and tells which of them are quoted there.
pub(super) fn check(text: &[u8], cells: &ByteRecord) -> Result<Vec<bool>> {
    // The parser drops a byte-order mark at its very start.
    let has_kept_mark = cells.as_slice().starts_with(MARK);
    let mut rest = text.strip_prefix(MARK).filter(|_| !has_kept_mark).unwrap_or(text);
    let mut quoted = Vec::new();
    for cell in cells {
        quoted.push(rest.starts_with(b"\""));
        if let Some(inside) = rest.strip_prefix(b"\"") {
            rest = after_quoted(inside, cell)?;
        } else {
            // A quote further inside, as in `5" disk`, can only mean itself.
            ensure!(
                !cell.strip_prefix(MARK).unwrap_or(cell).trim_ascii_start().starts_with(b"\""),
                "a quote must follow the delimiter at once; remove the space before it"
            );
            rest = rest.get(cell.len()..).unwrap_or_default();
        }
        // The delimiter.
        rest = rest.get(1..).unwrap_or_default();
    }
    Ok(quoted)
}

/// What follows the closing quote, if `text` spells `cell` up to there.
fn after_quoted<'a>(mut text: &'a [u8], cell: &[u8]) -> Result<&'a [u8]> {
    let mut cell = cell.iter();
    loop {
        text = match (text, cell.next()) {
            ([b'"', b'"', rest @ ..], Some(b'"')) => rest,
            ([b'"', rest @ ..], None) => return Ok(rest),
            ([b'"', ..], Some(_)) => bail!(
                "text follows the closing quote of a cell; quote the whole cell, and double each \
                 quote inside it"
            ),
            ([_, rest @ ..], _) => rest,
            ([], _) => bail!("a quote in this row is never closed, so it takes in all later lines"),
        };
    }
}

/// Whether `text` opens or closes a cell, if a backslash escapes the character after it.
pub(super) fn has_odd_unescaped(text: &[u8]) -> bool {
    let mut is_odd = false;
    let mut bytes = text.iter();
    while let Some(&byte) = bytes.next() {
        is_odd ^= byte == b'"';
        if byte == b'\\' {
            bytes.next();
        }
    }
    is_odd
}
