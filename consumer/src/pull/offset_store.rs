//! Where a broadcasting consumer keeps its offsets. Brokers keep only one for a whole group.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use rktmq_protocol::consumer::TopicQueue;
use tokio::task::spawn_blocking;

use crate::{BoxError, lock};

type Table = BTreeMap<TopicQueue, i64>;

/// Keeps the offsets of one [broadcasting](crate::ConsumerBuilder::broadcast) consumer.
///
/// An offset is that of the next message to read. A call that fails or takes over 10 s is reported
/// and made again.
#[async_trait]
pub trait OffsetStore: Send + Sync + 'static {
    /// The queue's offset, or `None` if none was ever saved.
    async fn load(&self, queue: &TopicQueue) -> Result<Option<i64>, BoxError>;

    /// Replaces the queue's offset. This is called about once a second while the offset moves.
    async fn save(&self, queue: &TopicQueue, offset: i64) -> Result<(), BoxError>;
}

/// Offsets that do not outlast the process. After a restart, the consumer begins again at its
/// [`Start`](crate::Start). Clones share their offsets.
#[derive(Clone, Debug, Default)]
pub struct MemoryOffsets(Arc<Mutex<Table>>);

#[async_trait]
impl OffsetStore for MemoryOffsets {
    async fn load(&self, queue: &TopicQueue) -> Result<Option<i64>, BoxError> {
        Ok(lock(&self.0).get(queue).copied())
    }

    async fn save(&self, queue: &TopicQueue, offset: i64) -> Result<(), BoxError> {
        lock(&self.0).insert(queue.clone(), offset);
        Ok(())
    }
}

/// Offsets in a JSON file, which is replaced whole and so survives a crash.
///
/// Each consumer needs a file of its own, in a directory that exists. Two more files appear beside
/// it, whose names end in `.new` and `.lock`.
#[derive(Debug)]
pub struct FileOffsets {
    path: PathBuf,
    /// Offsets that wait to be written. One write serves all queues that wait.
    unsaved: Arc<Mutex<Table>>,
    file: Arc<tokio::sync::Mutex<Option<OpenFile>>>,
}

#[derive(Debug)]
struct OpenFile {
    table: Table,
    /// The table differs from the file, because a write failed.
    is_dirty: bool,
    _lock: File,
}

impl FileOffsets {
    /// Offsets in this file. It is made at the first commit.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), unsaved: Arc::default(), file: Arc::default() }
    }

    /// Runs `work` off the runtime's threads, one caller at a time.
    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut OpenFile, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, BoxError> {
        let (mut slot, path) = (self.file.clone().lock_owned().await, self.path.clone());
        let done = spawn_blocking(move || match &mut *slot {
            Some(file) => work(file, &path),
            None => work(slot.insert(OpenFile::open(&path)?), &path),
        });
        let name = |error: io::Error| format!("{}: {error}", self.path.display());
        Ok(done.await?.map_err(|error| io::Error::new(error.kind(), name(error)))?)
    }
}

#[async_trait]
impl OffsetStore for FileOffsets {
    async fn load(&self, queue: &TopicQueue) -> Result<Option<i64>, BoxError> {
        let queue = queue.clone();
        self.with_file(move |file, _| Ok(file.table.get(&queue).copied())).await
    }

    async fn save(&self, queue: &TopicQueue, offset: i64) -> Result<(), BoxError> {
        lock(&self.unsaved).insert(queue.clone(), offset);
        let unsaved = self.unsaved.clone();
        self.with_file(move |file, path| {
            let mut changes = std::mem::take(&mut *lock(&unsaved));
            file.is_dirty |= !changes.is_empty();
            file.table.append(&mut changes);
            file.write(path)
        })
        .await
    }
}

impl OpenFile {
    fn open(path: &Path) -> io::Result<Self> {
        // Windows enforces locks, so another consumer's file is not truncated before the attempt.
        let mut options = File::options();
        options.create(true).write(true).truncate(false);
        let lock = options.open(path.with_added_extension("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("another consumer uses this file; give each one its own")
            }
            TryLockError::Error(error) => error,
        })?;
        let entries: Vec<(TopicQueue, i64)> = match fs::read(path) {
            Ok(json) => serde_json::from_slice(&json)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(error),
        };
        Ok(Self { table: entries.into_iter().collect(), is_dirty: false, _lock: lock })
    }

    fn write(&mut self, path: &Path) -> io::Result<()> {
        if self.is_dirty {
            let new_path = path.with_added_extension("new");
            let mut new = File::create(&new_path)?;
            new.write_all(&serde_json::to_vec(&Vec::from_iter(&self.table))?)?;
            new.sync_all()?;
            fs::rename(new_path, path)?;
            self.is_dirty = false;
        }
        Ok(())
    }
}
