//! Throughput at the smallest body size, as a bar chart in SVG.

use crate::programs::Kind;
use crate::table::{Table, number, size_name};

const WIDTH: usize = 720;
const LINE: usize = 18;
const BARS_X: f64 = 250.0;
const BARS_WIDTH: f64 = 390.0;

/// Each mode has its own scale, as they lie a hundredfold apart. `None` if the table is empty.
pub(crate) fn draw(table: &Table) -> Option<String> {
    let rows = table.rows.chunk_by(|a, b| a.size == b.size).next()?;
    let text = |x: f64, y: usize, style: &str, text: &str| {
        format!("<text x=\"{x:.0}\" y=\"{y}\"{style}>{text}</text>\n")
    };
    let (bold, right) = (r#" font-weight="bold""#, r#" text-anchor="end""#);
    let title = format!("Acknowledged messages a second, {} bodies", size_name(rows[0].size));
    let mut body = text(12.0, 22, bold, &title);
    body += &text(WIDTH as f64 - 12.0, 22, right, "Each mode has its own scale");
    let mut y = 30;
    for mode in rows.chunk_by(|a, b| a.mode == b.mode) {
        y += LINE / 2;
        body += &text(12.0, y + LINE, bold, &mode[0].mode);
        let most = mode.iter().map(|row| row.rate.median).fold(0.0, f64::max);
        for row in mode {
            y += LINE;
            let (top, length) = (y - 11, row.rate.median / most * BARS_WIDTH);
            let (label, color) = match row.kind {
                Kind::Rktmq => (&*row.client, "#d9480f"),
                Kind::Replay => ("replay (plain sockets)", "#d0d7de"),
                _ => (&*row.client, "#6e8ca8"),
            };
            body += &text(BARS_X - 8.0, y, right, label);
            body += &format!(
                "<rect x=\"{BARS_X}\" y=\"{top}\" width=\"{length:.1}\" height=\"13\" fill=\"{color}\"/>\n"
            );
            body += &text(BARS_X + length + 6.0, y, "", &number(row.rate.median));
        }
    }
    let height = y + LINE;
    Some(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328" role="img">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
{body}</svg>
"##
    ))
}
