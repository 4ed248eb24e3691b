//! A JVM that runs `xtask/java/Peer.java`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Java;
use crate::cluster::Scratch;
use crate::command::{spawn, tail};

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
const ERRORS: &str = "stderr";

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Answer<T> {
    Item(T),
    Error(String),
    Done,
}

/// Dropping it kills the JVM, which also halts by itself when this process ends.
#[derive(Debug)]
pub(super) struct Program {
    child: Child,
    lines: Receiver<String>,
    home: Scratch,
}

impl Program {
    pub(super) fn start(java: &Java) -> Result<Self> {
        let home = Scratch::new()?;
        let mut command = java.command(home.path(), "Peer")?;
        let errors = File::create(home.path().join(ERRORS))?;
        let mut child = spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors))?;
        let output = BufReader::new(child.stdout.take().expect("standard output is piped"));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, home })
    }

    /// Makes a call and collects its items. After an error the JVM must not be used again.
    pub(super) fn call<T: DeserializeOwned>(&mut self, call: &Value) -> Result<Vec<T>> {
        let input = self.child.stdin.as_mut().expect("standard input is piped");
        let sent = input.write_all(format!("{call}\n").as_bytes());
        sent.with_context(|| self.failure())?;
        let mut items = Vec::new();
        loop {
            let line = self.lines.recv_timeout(SILENCE_LIMIT).with_context(|| self.failure())?;
            let answer = serde_json::from_str(&line);
            match answer.with_context(|| format!("the Java client said: {line:.500}"))? {
                Answer::Item(item) => items.push(item),
                Answer::Error(error) => bail!("the Java client failed: {error}"),
                Answer::Done => return Ok(items),
            }
        }
    }

    fn failure(&self) -> String {
        let errors = fs::read(self.home.path().join(ERRORS)).unwrap_or_default();
        format!("the Java client ended or hangs:\n{}", tail(&String::from_utf8_lossy(&errors)))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
