//! One server's process and log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Error, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};

use super::Node;
use super::ports::Ports;
use crate::command::{spawn, tail};

/// A server that can be started again and again. Dropping it kills it.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) node: Node,
    pub(super) ports: Ports,
    pub(super) log: PathBuf,
    /// Where the latest run's log begins.
    pub(super) log_start: u64,
    pub(super) child: Option<Child>,
    pub(super) frozen: bool,
    command: Command,
}

impl Process {
    pub(super) fn new(node: Node, ports: Ports, command: Command, log: PathBuf) -> Self {
        Self { node, ports, log, log_start: 0, child: None, frozen: false, command }
    }

    pub(super) fn start(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        self.log_start = log.metadata()?.len();
        // The agent halts the JVM when this pipe closes. A frozen JVM cannot notice, but in a
        // group of its own it is hung up and woken by the kernel once it is orphaned.
        self.command.stdin(Stdio::piped()).process_group(0);
        self.child = Some(spawn(self.command.stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    pub(super) fn kill(&mut self) -> Result<()> {
        self.frozen = false;
        if let Some(mut child) = self.child.take() {
            child.kill()?;
            child.wait()?;
        }
        Ok(())
    }

    /// Lets the server outlive this process: any input tells the agent to stop watching.
    pub(super) fn release(&mut self) -> Result<()> {
        if let Some(mut input) = self.child.take().and_then(|child| child.stdin) {
            input.write_all(b"\n")?;
        }
        Ok(())
    }

    pub(super) fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        // Once an exit is collected, the id may belong to another process.
        self.check_alive()?;
        let child = self.child.as_ref().with_context(|| format!("{} was killed", self.node))?;
        kill_process(Pid::from_child(child), if frozen { Signal::STOP } else { Signal::CONT })?;
        self.frozen = frozen;
        Ok(())
    }

    /// Whether it is neither killed nor frozen.
    pub(super) fn is_active(&self) -> bool {
        self.child.is_some() && !self.frozen
    }

    /// Fails if the server has ended by itself.
    pub(super) fn check_alive(&mut self) -> Result<()> {
        match self.child.as_mut().map(Child::try_wait).transpose()?.flatten() {
            Some(status) => Err(self.failure(&format!("ended ({status})"))),
            None => Ok(()),
        }
    }

    pub(super) fn log_from(&self, offset: u64) -> Result<String> {
        let mut file = File::open(&self.log)?;
        file.seek(SeekFrom::Start(offset))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(super) fn failure(&self, what: &str) -> Error {
        let log = self.log_from(self.log_start).unwrap_or_else(|error| error.to_string());
        anyhow!("{} {what}; its log ends with:\n{}", self.node, tail(&log))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Err(error) = self.kill() {
            eprintln!("cannot stop {}: {error}", self.node);
        }
    }
}
