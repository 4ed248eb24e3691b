//! Damage to a broker's commit log, as a power cut does it.

use std::fs::{self, File};

use anyhow::{Result, ensure};

use crate::{Cluster, Node};

/// Erases a killed broker's commit log from `offset` on, as if that part had never been flushed.
/// SIGKILL alone loses nothing, since the system still writes the dead process's pages.
pub fn cut(cluster: &Cluster, broker: Node, offset: u64) -> Result<()> {
    ensure!(cluster.pid(broker).is_none(), "kill {broker} before cutting its log");
    let folder = cluster.folder().join(broker.to_string()).join("store/commitlog");
    for entry in fs::read_dir(folder)? {
        // Each file has a fixed size, and is named after the offset of its first byte.
        let entry = entry?;
        let start: u64 = entry.file_name().to_string_lossy().parse()?;
        let size = entry.metadata()?.len();
        let file = File::options().write(true).open(entry.path())?;
        file.set_len(offset.saturating_sub(start).min(size))?;
        file.set_len(size)?;
    }
    Ok(())
}
