//! A running client JVM.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::cluster::Scratch;
use crate::command::spawn;

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
const ERRORS: &str = "stderr";

/// Dropping it kills the JVM and removes its home folder.
#[derive(Debug)]
pub(super) struct Program {
    child: Child,
    lines: Receiver<String>,
    home: Scratch,
}

impl Program {
    pub(super) fn start(mut command: Command, home: Scratch) -> Result<Self> {
        let errors = File::create(home.path().join(ERRORS))?;
        let mut child = spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors))?;
        let output = BufReader::new(child.stdout.take().expect("standard output is piped"));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = output.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { child, lines, home })
    }

    /// The next line of output, or `None` once the program has ended well.
    pub(super) fn line(&mut self) -> Result<Option<String>> {
        match self.lines.recv_timeout(SILENCE_LIMIT) {
            Ok(line) => Ok(Some(line)),
            Err(RecvTimeoutError::Timeout) => bail!("the Java client hangs:\n{}", self.errors()),
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.child.wait()?;
                ensure!(status.success(), "the Java client failed ({status}):\n{}", self.errors());
                Ok(None)
            }
        }
    }

    /// Closes the input and returns the rest of the output.
    pub(super) fn finish(&mut self) -> Result<String> {
        self.child.stdin = None;
        let mut output = String::new();
        while let Some(line) = self.line()? {
            output.extend([&line, "\n"]);
        }
        Ok(output)
    }

    pub(super) fn errors(&self) -> String {
        let bytes = fs::read(self.home.path().join(ERRORS)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
