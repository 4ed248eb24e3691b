//! Rows that are a table for people, and one JSON object each for programs.

use std::io;

use serde::Serialize;

use crate::output::{Output, printable};

/// The cell for what could not be learned.
pub(crate) const UNKNOWN: &str = "?";

pub(crate) trait TableRow: Serialize {
    const HEADINGS: &[&str];

    /// One for each heading.
    fn cells(&self) -> Vec<String>;
}

pub(crate) fn print<R: TableRow>(output: &mut Output, rows: &[R]) -> io::Result<()> {
    if output.is_json() {
        rows.iter().try_for_each(|row| output.json(row))?;
    } else {
        lines(rows).iter().try_for_each(|line| output.text(line))?;
    }
    output.flush()
}

/// The headings and the rows, in aligned columns.
pub(crate) fn lines<R: TableRow>(rows: &[R]) -> Vec<String> {
    let mut grid: Vec<Vec<String>> = vec![R::HEADINGS.iter().map(|it| it.to_string()).collect()];
    grid.extend(rows.iter().map(|row| row.cells().into_iter().map(printable).collect()));
    let width = |column: usize| grid.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..R::HEADINGS.len()).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| pad(cell, width));
        cells.collect::<Vec<String>>().join("  ").trim_end().to_owned()
    };
    grid.iter().map(line).collect()
}

/// A width in a format string cannot be over 65,535, and a server's text may be.
fn pad(cell: &str, width: usize) -> String {
    cell.to_owned() + &" ".repeat(width - cell.chars().count())
}

/// The cell for a value that could not always be learned.
pub(crate) fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or(UNKNOWN.into(), |value| value.to_string())
}

/// The cell for a value that may not exist.
pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or("-".into())
}
