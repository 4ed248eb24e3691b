//! The driver's hold on a process of the service.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use xtask::database::{SETPRIV, tethered};

/// What all processes of a case have reported: for each first word, the rest of its lines.
#[derive(Clone, Default)]
pub(crate) struct Events(Arc<Mutex<HashMap<String, Vec<String>>>>);

impl Events {
    pub(crate) fn all(&self, event: &str) -> Vec<String> {
        self.0.lock().unwrap().get(event).cloned().unwrap_or_default()
    }

    pub(crate) fn count(&self, event: &str) -> usize {
        self.0.lock().unwrap().get(event).map_or(0, Vec::len)
    }

    pub(crate) fn add(&self, line: &str) {
        let (event, rest) = line.split_once(' ').unwrap_or((line, ""));
        self.0.lock().unwrap().entry(event.into()).or_default().push(rest.into());
    }
}

/// Dropping it sends SIGKILL, and waits for its last events.
pub(crate) struct Process {
    child: Child,
    reader: Option<JoinHandle<()>>,
}

impl Process {
    /// Runs `program`, or else this one.
    pub(crate) fn start(
        program: Option<&Path>,
        role: &str,
        args: &[String],
        events: &Events,
    ) -> Result<Self> {
        // Not its path, which a build may have given to another file by now.
        let own = format!("/proc/{}/exe", std::process::id());
        let mut command = tethered("KILL");
        command.arg(program.unwrap_or(Path::new(&own))).arg(role).args(args);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context(SETPRIV)?;
        let (output, events) = (child.stdout.take().context("no output")?, events.clone());
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        let reader = std::thread::spawn(move || {
            for line in lines {
                events.add(&line);
            }
        });
        Ok(Self { child, reader: Some(reader) })
    }

    /// A process that has just died misses the command, as a service would miss a request.
    pub(crate) fn tell(&mut self, command: &str) {
        if let Some(input) = &mut self.child.stdin {
            let _ = input.write_all(format!("{command}\n").as_bytes());
        }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether the process is frozen or dead.
    pub(crate) fn has_halted(&self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap_or_default();
        // The state is the first field after the program's name.
        stat.rsplit_once(") ").is_none_or(|(_, fields)| fields.starts_with(['T', 'Z']))
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::CONT)?)
    }

    /// Fails if the process has ended in any other way than by SIGKILL.
    pub(crate) fn check(&mut self) -> Result<()> {
        let status = self.child.try_wait()?;
        let is_killed = |status: std::process::ExitStatus| status.signal() == Some(9);
        ensure!(status.is_none_or(is_killed), "a service ended by itself: {status:?}");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.reader.take().map(JoinHandle::join);
    }
}
