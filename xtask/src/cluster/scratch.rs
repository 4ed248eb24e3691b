//! A temporary folder that goes away even if this process is killed.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use crate::command::spawn;

/// A folder that is removed when this is dropped, or when this process ends.
#[derive(Debug)]
pub struct Scratch {
    folder: TempDir,
    /// Removes the folder when its input closes, after a pause for the JVMs to halt.
    janitor: Child,
}

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("rktmq-").tempdir()?;
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"read _; sleep 2; rm -rf -- "$0""#]).arg(folder.path());
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Ok(Self { janitor: spawn(&mut shell)?, folder })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Leaves the folder in place for good.
    pub(super) fn keep(&mut self) {
        self.folder.disable_cleanup(true);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.janitor.kill();
        let _ = self.janitor.wait();
    }
}
