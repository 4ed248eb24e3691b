//! Standard output and standard error. All text passes through here, so that no control character
//! from a message, a file or a server reaches a terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use serde::Serialize;

/// What a pipe holds on Linux.
const BUFFER_BYTES: usize = 64 << 10;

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
        Output::new(self.output == Format::Json)
    }
}

pub(crate) struct Output {
    is_json: bool,
    pub(crate) is_terminal: bool,
    stdout: BufWriter<Stdout>,
    /// Reused for each row of JSON.
    line: Vec<u8>,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        let stdout = BufWriter::with_capacity(BUFFER_BYTES, io::stdout());
        Self { is_json, is_terminal: io::stdout().is_terminal(), stdout, line: Vec::new() }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is_json
    }

    /// Prints one line: `item` as JSON, or else as text.
    pub(crate) fn print(&mut self, item: &(impl Serialize + Display)) -> io::Result<()> {
        if self.is_json { self.json(item) } else { self.text(item) }
    }

    pub(crate) fn text(&mut self, text: impl Display) -> io::Result<()> {
        let line = printable(text) + "\n";
        self.stdout.write_all(line.as_bytes())
    }

    pub(crate) fn json(&mut self, item: &impl Serialize) -> io::Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, item)?;
        // JSON itself escapes only what is below the space. The other unsafe characters begin with
        // these bytes, and can only be in strings.
        if memchr::memchr3(0x7f, 0xc2, 0xe2, &self.line).is_some() {
            let as_json = |c: char, out: &mut String| write!(out, "\\u{:04x}", u32::from(c));
            self.line = escape(String::from_utf8_lossy(&self.line).into(), as_json).into();
        }
        self.line.push(b'\n');
        self.stdout.write_all(&self.line)
    }

    /// Prints bytes and a newline: exactly for a program, and as text for a terminal.
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.is_terminal {
            return self.text(String::from_utf8_lossy(bytes));
        }
        self.stdout.write_all(bytes)?;
        self.stdout.write_all(b"\n")
    }

    /// Makes room for the next refresh of a table.
    pub(crate) fn clear_screen(&mut self) -> io::Result<()> {
        if self.is_terminal && !self.is_json {
            self.stdout.write_all(b"\x1b[H\x1b[2J")?;
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

/// Prints a line on standard error. If that is closed, there is nobody left to tell.
pub(crate) fn note(text: impl Display) {
    let _ = io::stderr().write_all((printable(text) + "\n").as_bytes());
}

/// Prints what kept a result from being complete, and gives the exit status.
pub(crate) fn note_errors(errors: &[rktmq_producer::Error]) -> ExitCode {
    for error in errors {
        note(format_args!("error: {error}"));
    }
    u8::from(!errors.is_empty()).into()
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) fn printable(text: impl Display) -> String {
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
        if cause.is::<rktmq_producer::Error>()
            || cause.is::<rktmq_producer::SendError>()
            || cause.is::<rktmq_transaction::SqlError>()
        {
            break;
        }
    }
    parts.join(": ")
}
