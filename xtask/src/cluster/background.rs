//! Clusters that outlive the command that started them: at most one for each [`Deployment`].

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::process::Process;
use super::{Cluster, Options, POLL_INTERVAL, START_TIMEOUT};
use crate::Deployment;
use crate::command::spawn;
use crate::jvm::{cache, lock};

/// Starts a cluster with default settings and leaves it running, unless it is up already.
/// Returns the name server address for clients and the scratch folder.
pub fn up(deployment: Deployment) -> Result<(String, PathBuf)> {
    let _lock = lock("background")?;
    if let Some(record) = Record::load(deployment)? {
        if record.running()? == record.pids {
            return Ok((record.name_server, record.folder));
        }
        record.stop(deployment)?;
    }
    let mut cluster = Cluster::start(Options::new(deployment))?;
    let children = cluster.processes.iter().filter_map(|process| process.child.as_ref());
    let record = Record {
        name_server: cluster.name_server(),
        folder: cluster.folder().to_owned(),
        pids: children.map(|child| Pid::from_child(child).as_raw_pid()).collect(),
    };
    fs::write(Record::path(deployment)?, serde_json::to_vec(&record)?)?;
    cluster.scratch.keep();
    cluster.processes.iter_mut().try_for_each(Process::release)?;
    Ok((cluster.name_server(), record.folder))
}

/// Stops the cluster that [`up`] left and removes its folder. Tells whether there was one.
pub fn down(deployment: Deployment) -> Result<bool> {
    let _lock = lock("background")?;
    Ok(Record::load(deployment)?.map(|record| record.stop(deployment)).transpose()?.is_some())
}

#[derive(Serialize, Deserialize)]
struct Record {
    name_server: String,
    folder: PathBuf,
    pids: Vec<i32>,
}

impl Record {
    fn path(deployment: Deployment) -> Result<PathBuf> {
        Ok(cache()?.join(format!("cluster-{deployment}.json")))
    }

    fn load(deployment: Deployment) -> Result<Option<Self>> {
        let path = Self::path(deployment)?;
        if !path.exists() {
            return Ok(None);
        }
        serde_json::from_slice(&fs::read(&path)?)
            .with_context(|| format!("{} is damaged", path.display()))
    }

    /// The recorded ids that are still our servers, known by the folder in their arguments.
    fn running(&self) -> Result<Vec<i32>> {
        let mark = format!("-Duser.home={}/", self.folder.display());
        let mut ours = Vec::new();
        for &pid in &self.pids {
            let mut ps = Command::new("ps");
            ps.args(["-ww", "-o", "args=", "-p", &pid.to_string()]).stdout(Stdio::piped());
            if String::from_utf8_lossy(&spawn(&mut ps)?.wait_with_output()?.stdout).contains(&mark)
            {
                ours.push(pid);
            }
        }
        Ok(ours)
    }

    fn stop(self, deployment: Deployment) -> Result<()> {
        for pid in self.running()?.into_iter().filter_map(Pid::from_raw) {
            kill_process(pid, Signal::KILL)?;
        }
        let started = Instant::now();
        while !self.running()?.is_empty() {
            ensure!(started.elapsed() < START_TIMEOUT, "{:?} did not end", self.running()?);
            std::thread::sleep(POLL_INTERVAL);
        }
        if self.folder.exists() {
            fs::remove_dir_all(&self.folder)?;
        }
        Ok(fs::remove_file(Self::path(deployment)?)?)
    }
}
