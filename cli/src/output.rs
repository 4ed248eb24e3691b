//! Standard output and standard error. All text passes through here, so that no control character
//! from a message, a file or a server reaches a terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, Stdout, Write};

use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = None)]
pub(crate) struct OutputOption {
    /// Print text for people, or one JSON object a line
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

impl OutputOption {
    pub(crate) fn open(self) -> Output {
        Output { is_json: self.output == Format::Json, stdout: BufWriter::new(io::stdout()) }
    }
}

pub(crate) struct Output {
    pub(crate) is_json: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    /// Prints one line: `item` as JSON, or else as text.
    pub(crate) fn print(&mut self, item: &(impl Serialize + Display)) -> io::Result<()> {
        match self.is_json {
            true => self.json(item),
            false => self.text(item),
        }
    }

    pub(crate) fn text(&mut self, text: impl Display) -> io::Result<()> {
        self.line(printable(text))
    }

    pub(crate) fn json(&mut self, item: &impl Serialize) -> io::Result<()> {
        // JSON itself escapes only what is below the space. The rest can only be in strings.
        let as_json = |c: char, out: &mut String| write!(out, "\\u{:04x}", u32::from(c));
        self.line(escape(serde_json::to_string(item)?, as_json))
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }

    fn line(&mut self, mut line: String) -> io::Result<()> {
        line.push('\n');
        self.stdout.write_all(line.as_bytes())
    }
}

/// Prints a line on standard error. If that is closed, there is nobody left to tell.
pub(crate) fn note(text: impl Display) {
    let _ = io::stderr().write_all((printable(text) + "\n").as_bytes());
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn printable(text: impl Display) -> String {
    escape(text.to_string(), |c, out| write!(out, "{}", c.escape_default()))
}

fn escape(text: String, write: impl Fn(char, &mut String) -> std::fmt::Result) -> String {
    // Besides controls: what breaks a line, or reverses the text around it.
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text;
    }
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match is_unsafe(c) {
            true => write(c, &mut out).expect("a string takes any text"),
            false => out.push(c),
        }
    }
    out
}

/// An error and its causes, in one line.
pub(crate) fn with_causes(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        parts.push(cause.to_string());
        // The library's errors already tell their own causes.
        if cause.is::<rktmq_producer::Error>() || cause.is::<rktmq_producer::SendError>() {
            break;
        }
    }
    parts.join(": ")
}
