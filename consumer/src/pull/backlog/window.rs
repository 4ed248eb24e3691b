//! The unfinished messages of one queue, and the offset that may be committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tokio::time::Instant;

use crate::batch::{Batch, Record};

/// Names one message in a [`Window`]. Places sort as their offsets do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    chunk: u64,
    /// Where the message was in its pull.
    number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// It waits for its first delivery, or for another one in place.
    Waiting,
    /// The application has it. The time is filled in later, to spare each delivery a clock read.
    Unsettled {
        since: Option<Instant>,
    },
    /// It is on its way to the retry topic or the dead letters.
    SendingBack,
    Finished,
}

/// All that delivery needs to know of a message. The record itself is far larger, and is seldom in
/// this core's cache.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// As in its [`Place`]. It is also the entry's index, until the chunk is compacted.
    number: usize,
    pub(crate) state: State,
    pub(crate) offset: i64,
    pub(crate) key: u64,
    /// How often the message has been delivered: by the brokers' count, and by this window.
    pub(crate) attempts: u32,
    pub(crate) is_damaged: bool,
}

/// A message of a [`Window`].
pub(crate) struct Slot<'a> {
    pub(crate) batch: &'a Arc<Batch>,
    /// Which of the batch's records it is.
    pub(crate) index: usize,
    pub(crate) entry: &'a mut Entry,
}

struct Chunk {
    number: u64,
    batch: Arc<Batch>,
    /// One for each of the batch's records.
    entries: Vec<Entry>,
    unfinished: usize,
}

impl Chunk {
    fn index_of(&self, place: Place) -> Option<usize> {
        if self.entries.get(place.number).is_some_and(|entry| entry.number == place.number) {
            return Some(place.number);
        }
        self.entries.binary_search_by_key(&place.number, |entry| entry.number).ok()
    }

    /// Keeps only the unfinished messages, if all of them wait and that frees enough.
    fn compact(&mut self) -> bool {
        let is_idle = |entry: &Entry| matches!(entry.state, State::Waiting | State::Finished);
        if self.unfinished == self.entries.len() || !self.entries.iter().all(is_idle) {
            return false;
        }
        let waits = |index: &usize| self.entries[*index].state == State::Waiting;
        let kept: Vec<usize> = (0..self.entries.len()).filter(waits).collect();
        let Some(copy) = self.batch.copy_of(&kept) else { return false };
        self.batch = Arc::new(copy);
        self.entries = kept.into_iter().map(|index| self.entries[index]).collect();
        true
    }
}

/// A chunk leaves as soon as all its messages are finished, wherever it is. So one stuck message
/// holds back the committed offset, but only the memory of its own chunk.
pub(crate) struct Window {
    chunks: VecDeque<Chunk>,
    next_number: u64,
    /// The offset after the last one that was pulled.
    end: i64,
    /// The first place that [`advance`](Self::advance) has not given out.
    cursor: Place,
}

impl Window {
    pub(crate) fn new(offset: i64) -> Self {
        Self { chunks: VecDeque::new(), next_number: 0, end: offset, cursor: Place::default() }
    }

    /// The offset to commit: every message below it is finished.
    pub(crate) fn offset(&self) -> i64 {
        let Some(chunk) = self.chunks.front() else { return self.end };
        let first = chunk.entries.iter().find(|entry| entry.state != State::Finished);
        first.expect("a finished chunk leaves the window").offset
    }

    /// The first unfinished message.
    pub(crate) fn oldest(&self) -> Option<Place> {
        let chunk = self.chunks.front()?;
        let first = chunk.entries.iter().find(|entry| entry.state != State::Finished)?;
        Some(Place { chunk: chunk.number, number: first.number })
    }

    /// The first unfinished message with this id.
    pub(crate) fn find_id(&self, id: &str) -> Option<(Place, State)> {
        self.chunks.iter().find_map(|chunk| {
            let mut messages = chunk.entries.iter().zip(&chunk.batch.records);
            let (entry, _) = messages
                .find(|(entry, it)| entry.state != State::Finished && it.message.id() == id)?;
            Some((Place { chunk: chunk.number, number: entry.number }, entry.state))
        })
    }

    pub(crate) fn end(&self) -> i64 {
        self.end
    }

    /// Adds the batch's messages within `offsets`, which start where the last ones ended. Offsets
    /// without a message, which a filter left out, count as finished.
    pub(crate) fn push(&mut self, batch: Batch, offsets: Range<i64>) {
        debug_assert_eq!(offsets.start, self.end);
        self.end = offsets.end;
        let entry = |(number, record): (usize, &Record)| {
            let offset = record.message.queue_offset;
            Entry {
                number,
                state: if offsets.contains(&offset) { State::Waiting } else { State::Finished },
                offset,
                key: record.key,
                attempts: record.earlier_attempts(),
                is_damaged: record.damage.is_some(),
            }
        };
        let entries: Vec<Entry> = batch.records.iter().enumerate().map(entry).collect();
        let unfinished = entries.iter().filter(|entry| entry.state == State::Waiting).count();
        if unfinished > 0 {
            let (number, batch) = (self.next_number, Arc::new(batch));
            self.chunks.push_back(Chunk { number, batch, entries, unfinished });
            self.next_number += 1;
        }
    }

    /// Takes back the last offsets, which held no message for this consumer, to have them pulled again.
    pub(crate) fn rewind(&mut self, offset: i64) {
        self.end = self.end.min(offset);
    }

    /// Copies stragglers out of their pulls. The few messages that wait behind a slow key would
    /// otherwise keep every later pull in memory. Returns whether there were any.
    pub(crate) fn compact(&mut self) -> bool {
        let mut has_freed = false;
        // `advance` counts on indices in the chunks that it has not passed.
        for chunk in self.chunks.iter_mut().take_while(|chunk| chunk.number < self.cursor.chunk) {
            has_freed |= chunk.compact();
        }
        has_freed
    }

    /// Whether [`advance`](Self::advance) may have more to give.
    pub(crate) fn has_unseen(&self) -> bool {
        self.cursor.chunk < self.next_number
    }

    /// Gives out each message once, in queue order.
    pub(crate) fn advance(&mut self) -> Option<Place> {
        while self.has_unseen() {
            let place = self.cursor;
            let entries = self.find(place).map_or(&[][..], |at| &self.chunks[at].entries);
            let is_new = entries.get(place.number).is_some_and(|at| at.state == State::Waiting);
            self.cursor = if place.number + 1 < entries.len() {
                Place { number: place.number + 1, ..place }
            } else {
                Place { chunk: place.chunk + 1, number: 0 }
            };
            if is_new {
                return Some(place);
            }
        }
        None
    }

    /// It may be `None` once the message is finished.
    pub(crate) fn get(&mut self, place: Place) -> Option<Slot<'_>> {
        let at = self.find(place)?;
        let chunk = &mut self.chunks[at];
        let index = chunk.index_of(place)?;
        Some(Slot { batch: &chunk.batch, index, entry: &mut chunk.entries[index] })
    }

    pub(crate) fn finish(&mut self, place: Place) {
        let Some(at) = self.find(place) else { return };
        let chunk = &mut self.chunks[at];
        let Some(index) = chunk.index_of(place) else { return };
        if std::mem::replace(&mut chunk.entries[index].state, State::Finished) != State::Finished {
            chunk.unfinished -= 1;
        }
        if chunk.unfinished == 0 {
            self.chunks.remove(at);
        }
    }

    /// The entries of the chunks that [`advance`](Self::advance) has reached.
    pub(crate) fn seen(&mut self) -> impl Iterator<Item = (Place, &mut Entry)> {
        let last = self.cursor.chunk;
        self.chunks.iter_mut().take_while(move |chunk| chunk.number <= last).flat_map(|chunk| {
            let first = Place { chunk: chunk.number, number: 0 };
            chunk
                .entries
                .iter_mut()
                .map(move |entry| (Place { number: entry.number, ..first }, entry))
        })
    }

    /// How many messages are unfinished.
    pub(crate) fn unfinished(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.unfinished).sum()
    }

    fn find(&self, place: Place) -> Option<usize> {
        // Most of the time the message is in the first chunk.
        if self.chunks.front()?.number == place.chunk {
            return Some(0);
        }
        self.chunks.binary_search_by_key(&place.chunk, |chunk| chunk.number).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(window: &mut Window, messages: &[i64], offsets: Range<i64>) -> Vec<Place> {
        window.push(Batch::of(messages.iter().map(|&offset| (offset, 0))), offsets);
        std::iter::from_fn(|| window.advance()).collect()
    }

    #[test]
    fn the_offset_is_the_lowest_unfinished_one() {
        let mut window = Window::new(10);
        let places = push(&mut window, &[10, 11, 12], 10..13);
        window.finish(places[2]);
        window.finish(places[0]);
        assert_eq!(window.offset(), 11);
        window.finish(places[1]);
        assert_eq!(window.offset(), 13);
    }

    #[test]
    fn offsets_that_a_filter_left_out_are_passed_only_after_earlier_messages() {
        let mut window = Window::new(0);
        let places = push(&mut window, &[40], 0..800);
        push(&mut window, &[], 800..1600);
        assert_eq!(window.offset(), 40);
        window.finish(places[0]);
        assert_eq!(window.offset(), 1600);
    }

    #[test]
    fn messages_that_an_earlier_answer_held_are_not_given_out_again() {
        let mut window = Window::new(5);
        let places = push(&mut window, &[3, 4, 5, 6], 5..7);
        assert_eq!(places.iter().map(|place| place.number).collect::<Vec<_>>(), [2, 3]);
        assert_eq!(window.offset(), 5);
    }

    #[test]
    fn a_stuck_message_holds_only_its_own_chunk() {
        let mut window = Window::new(0);
        push(&mut window, &[0], 0..1);
        for offset in 1..5000 {
            let places = push(&mut window, &[offset], offset..offset + 1);
            window.finish(places[0]);
        }
        assert_eq!((window.offset(), window.chunks.len()), (0, 1));
    }
}
