//! Memory for the bodies of answers and of decompressed messages, which comes back when they are dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;

/// Lets a reader or a [`Decompressor`](crate::Decompressor) use the memory of bodies that have been dropped.
///
/// A reader frees bodies in bursts. An allocator then gives their pages back to the system, and getting
/// them again for the next burst costs more than LZ4 does.
#[derive(Clone, Debug)]
pub struct BodyPool(Arc<Mutex<Idle>>);

#[derive(Debug)]
struct Idle {
    /// No list is empty.
    by_capacity: BTreeMap<usize, Vec<Vec<u8>>>,
    /// How many more bytes may be kept.
    room: usize,
}

impl BodyPool {
    /// A pool that keeps at most this many bytes that are not in use.
    pub fn new(max_idle_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Idle { by_capacity: BTreeMap::new(), room: max_idle_bytes })))
    }

    /// A copy of `body`, whose memory comes back when every view of it has been dropped.
    pub fn copy(&self, body: &[u8]) -> Bytes {
        // Bodies of about one size share buffers, of which less than an eighth is unused.
        let capacity = body.len().next_multiple_of((body.len().next_power_of_two() / 16).max(1));
        let idle: Option<Vec<u8>> = lock(&self.0).take(capacity);
        let mut buffer = idle.unwrap_or_else(|| Vec::with_capacity(capacity));
        buffer.extend_from_slice(body);
        Bytes::from_owner(Lent { buffer, pool: Arc::downgrade(&self.0) })
    }
}

impl Idle {
    fn take(&mut self, capacity: usize) -> Option<Vec<u8>> {
        if let Some(buffer) = self.pop(capacity) {
            return Some(buffer);
        }
        // The new buffer needs room when it comes back, or sizes that are no longer read would keep it all.
        while self.room < capacity {
            let largest: usize = *self.by_capacity.last_key_value()?.0;
            self.pop(largest);
        }
        None
    }

    fn pop(&mut self, capacity: usize) -> Option<Vec<u8>> {
        let buffers = self.by_capacity.get_mut(&capacity)?;
        let buffer = buffers.pop();
        if buffers.is_empty() {
            self.by_capacity.remove(&capacity);
        }
        self.room += capacity;
        buffer
    }
}

struct Lent {
    buffer: Vec<u8>,
    pool: Weak<Mutex<Idle>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut idle = lock(&pool);
        let capacity = self.buffer.capacity();
        if (1..=idle.room).contains(&capacity) {
            idle.room -= capacity;
            self.buffer.clear();
            idle.by_capacity.entry(capacity).or_default().push(std::mem::take(&mut self.buffer));
        }
    }
}

fn lock(idle: &Mutex<Idle>) -> MutexGuard<'_, Idle> {
    idle.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle_bytes(pool: &BodyPool) -> usize {
        lock(&pool.0).by_capacity.values().flatten().map(Vec::capacity).sum()
    }

    #[test]
    fn a_buffer_is_used_again_only_when_every_view_of_it_is_gone() {
        let pool = BodyPool::new(1 << 20);
        let view = pool.copy(&[1; 8000]).slice(..10);
        let other = pool.copy(&[2; 8000]);
        assert_eq!((&view[..], idle_bytes(&pool)), (&[1; 10][..], 0));
        let address = view.as_ptr();
        drop(view);
        let next = pool.copy(&[3; 7900]);
        assert_eq!(
            (next.as_ptr(), &next[..], &other[..]),
            (address, &[3; 7900][..], &[2; 8000][..])
        );
    }

    #[test]
    fn it_keeps_no_more_than_its_limit_and_follows_a_change_of_size() {
        let pool = BodyPool::new(40 << 10);
        drop(Vec::from_iter((0..20).map(|_| pool.copy(&[0; 4096]))));
        assert_eq!(idle_bytes(&pool), 40 << 10);
        drop(pool.copy(&[0; 32 << 10]));
        assert_eq!(lock(&pool.0).by_capacity[&(32 << 10)].len(), 1);
        assert_eq!(idle_bytes(&pool), 40 << 10);
    }
}
