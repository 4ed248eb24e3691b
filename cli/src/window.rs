//! How much `send` takes in ahead of its results.
//!
//! A row's time runs from its admission, so a backlog that the cluster cannot clear in time would
//! expire. The window holds only what recent results show that it can clear.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rktmq_producer::Message;
use tokio::sync::Notify;

/// The most bytes between reading and reporting. The producer's own bound is not enough: a failure
/// holds its message until it is printed.
const MAX_BYTES: usize = 16 << 20;
/// The least that a row takes of the window.
const ROW_BYTES: usize = 1 << 10;
/// Each delayed message needs a request, so quick batches before it say little of its cost.
const DELAYED_ROW_BYTES: usize = 16 << 10;
/// The first size, and the smallest.
const MIN_BYTES: usize = 4 * ROW_BYTES;
pub(crate) const MAX_ROWS: usize = MAX_BYTES / ROW_BYTES;

pub(crate) struct Window {
    /// How soon results should come. One step of growth may double that.
    target: Duration,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    size: usize,
    used: usize,
    is_closed: bool,
}

/// A row's place in the window.
pub(crate) struct Room {
    cost: usize,
    /// What the window held with this row as its last.
    backlog: usize,
    taken: Instant,
}

impl Window {
    pub(crate) fn new(timeout: Duration) -> Self {
        let state = State { size: MIN_BYTES, used: 0, is_closed: false };
        Self { target: timeout / 5, state: state.into(), changed: Notify::new() }
    }

    /// Waits for room; a row larger than the window goes alone. `None` once it is closed.
    pub(crate) async fn take(&self, message: Option<&Message>) -> Option<Room> {
        let cost = message.map_or(ROW_BYTES, |message| {
            let least = if message.is_delayed() { DELAYED_ROW_BYTES } else { ROW_BYTES };
            least.max(message.body().len() + message.properties().as_str().len())
        });
        loop {
            {
                let mut state = self.state();
                if state.is_closed {
                    return None;
                } else if state.used == 0 || state.used + cost <= state.size {
                    state.used += cost;
                    return Some(Room { cost, backlog: state.used, taken: Instant::now() });
                }
            }
            self.changed.notified().await;
        }
    }

    /// Frees a row's room. Only a stored row shows that the cluster can take more.
    pub(crate) fn give_back(&self, room: Room, is_stored: bool) {
        let (took, mut state) = (room.taken.elapsed(), self.state());
        state.used -= room.cost;
        if took > self.target {
            let in_time = room.backlog as f64 * self.target.div_duration_f64(took);
            state.size = state.size.min(in_time as usize).max(MIN_BYTES);
        } else if is_stored {
            state.size = state.size.max(2 * room.backlog).min(MAX_BYTES);
        }
        drop(state);
        self.changed.notify_one();
    }

    pub(crate) fn close(&self) {
        self.state().is_closed = true;
        self.changed.notify_one();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
