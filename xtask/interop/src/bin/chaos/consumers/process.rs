//! A member's process, of either language.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::delivery::Deliveries;

/// How long a member may take to start, and to stop.
const LIMIT: Duration = Duration::from_secs(90);

/// Dropping it kills the process.
pub(crate) struct Member {
    child: Child,
    /// Gets one signal when the member is ready, and closes at the end of its output.
    output: Receiver<()>,
}

impl Member {
    /// Returns once the member has joined its groups. `on_remark` gets its other lines.
    pub(crate) fn start(
        command: &mut Command,
        deliveries: Deliveries,
        on_remark: impl Fn(String) + Send + 'static,
    ) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("standard output is piped")).lines();
        let (ready, output) = mpsc::channel();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                match line.parse() {
                    Ok(delivery) => deliveries.push(delivery),
                    Err(_) if line == "ready" => drop(ready.send(())),
                    Err(_) => on_remark(line),
                }
            }
        });
        let member = Self { child, output };
        member.output.recv_timeout(LIMIT).context("a member did not start")?;
        Ok(member)
    }

    /// A planned stop: a member closes its consumers when its input ends.
    pub(crate) fn stop(mut self) -> Result<()> {
        drop(self.child.stdin.take());
        let ended = self.output.recv_timeout(LIMIT) == Err(RecvTimeoutError::Disconnected);
        ensure!(ended, "a member did not stop");
        let status = self.child.wait()?;
        ensure!(status.success(), "a member failed ({status})");
        Ok(())
    }

    /// SIGKILL.
    pub(crate) fn kill(self) {
        drop(self);
    }

    pub(crate) fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        let signal = if frozen { Signal::STOP } else { Signal::CONT };
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
