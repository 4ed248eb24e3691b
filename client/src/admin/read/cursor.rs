//! Reads a range of one queue in order, with several pulls in flight.
//!
//! A broker returns 32 messages for a pull, so waiting for each answer before the next question
//! would leave most of its speed unused. Each pull is given its own part of the range instead.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rktmq_protocol::{Queue, StoredMessage};
use tokio_util::task::AbortOnDropHandle;

use super::decode::Pulled;
use super::pull::Reader;
use crate::error::{Error, ErrorKind};
use crate::filter::Filter;
use crate::link::Link;

/// The most messages that a broker returns for one pull, by default.
const PULL_MESSAGES: i64 = 32;
pub(super) const MAX_PULLS: usize = 16;
/// About how much the pulls in flight may bring.
const MAX_BYTES_AHEAD: usize = 4 << 20;

/// What the cursors of one topic share.
pub(super) struct Source {
    pub(super) link: Arc<Link>,
    pub(super) topic: String,
    pub(super) filter: Filter,
}

/// Shows `look` each message among these offsets of a queue, for as long as it returns true.
pub(crate) async fn visit(
    link: &Arc<Link>,
    topic: &str,
    queue: &Queue,
    offsets: Range<i64>,
    mut look: impl FnMut(&StoredMessage) -> bool,
) -> Result<(), Error> {
    let source = Source { link: link.clone(), topic: topic.into(), filter: Filter::all() };
    let mut cursor = Cursor::new(&Arc::new(source), queue.clone(), offsets, MAX_PULLS);
    loop {
        cursor.fill().await?;
        if cursor.messages.is_empty() || !cursor.messages.drain(..).all(|it| look(&it)) {
            return Ok(());
        }
    }
}

struct Pull {
    offsets: Range<i64>,
    answer: AbortOnDropHandle<Result<Pulled, Error>>,
}

pub(super) struct Cursor {
    source: Arc<Source>,
    pub(super) queue: Queue,
    /// What has been pulled and not taken yet.
    pub(super) messages: VecDeque<StoredMessage>,
    /// The records that were damaged or had expired. Reading goes on after them.
    pub(super) gaps: Vec<Error>,
    /// Every offset before this one has been pulled.
    pub(super) position: i64,
    /// The offsets that no pull has been given yet.
    unasked: Range<i64>,
    pulls: VecDeque<Pull>,
    /// How many offsets a new pull gets.
    step: i64,
    /// How many pulls are in flight. It starts at 1, so that a short read asks for little.
    depth: usize,
    max_depth: usize,
}

impl Cursor {
    pub(super) fn new(
        source: &Arc<Source>,
        queue: Queue,
        offsets: Range<i64>,
        max_depth: usize,
    ) -> Self {
        Self {
            source: source.clone(),
            queue,
            messages: VecDeque::new(),
            gaps: Vec::new(),
            position: offsets.start,
            unasked: offsets,
            pulls: VecDeque::new(),
            step: PULL_MESSAGES,
            depth: 1,
            max_depth,
        }
    }

    /// Starts the pulls that there is room for.
    pub(super) fn ask(&mut self) {
        while self.pulls.len() < self.depth && !self.unasked.is_empty() {
            let Range { start, mut end } = self.unasked;
            // Under a filter only the broker knows how far a pull gets, so one has the whole rest.
            if self.source.filter == Filter::all() {
                end = end.min(start.saturating_add(self.step));
            }
            self.unasked.start = end;
            self.pulls.push_back(self.pull(start..end));
        }
    }

    /// Waits until there are [`messages`](Self::messages), or the range has ended. After an error
    /// the cursor is at its end. This is cancel safe.
    pub(super) async fn fill(&mut self) -> Result<(), Error> {
        while self.messages.is_empty() {
            self.ask();
            let Some(first) = self.pulls.front_mut() else { break };
            let (offsets, answer) = (first.offsets.clone(), (&mut first.answer).await);
            self.pulls.pop_front();
            let pulled = answer.unwrap_or_else(|error| {
                Err(Error::new(ErrorKind::Closed, "a pull was cut short").with_source(error))
            });
            if let Err(error) = pulled.and_then(|pulled| self.accept(offsets, pulled)) {
                self.pulls.clear();
                self.unasked.start = self.unasked.end;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Takes the whole range, and keeps what `keep` makes of each message.
    pub(super) async fn collect<T>(
        &mut self,
        mut keep: impl FnMut(StoredMessage) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let mut kept: Vec<T> = Vec::new();
        loop {
            self.fill().await?;
            if self.messages.is_empty() {
                return Ok(kept);
            }
            kept.extend(self.messages.drain(..).filter_map(&mut keep));
        }
    }

    fn pull(&self, offsets: Range<i64>) -> Pull {
        let (source, queue) = (self.source.clone(), self.queue.clone());
        let (from, count) = (offsets.start, (offsets.end - offsets.start).min(PULL_MESSAGES));
        let answer = tokio::spawn(async move {
            let Source { link, topic, filter } = &*source;
            Reader(link).pull(topic, &queue, from, count as u32, filter).await
        });
        Pull { offsets, answer: AbortOnDropHandle::new(answer) }
    }

    fn accept(&mut self, asked: Range<i64>, mut pulled: Pulled) -> Result<(), Error> {
        let queue = &self.queue;
        if pulled.next_offset <= asked.start {
            let text = format!("the broker hands out nothing at offset {}", asked.start);
            return Err(Error::new(ErrorKind::BrokenResponse, text));
        }
        if pulled.messages.is_empty() && pulled.offsets.start > asked.start {
            let (first, end) = (asked.start, pulled.offsets.start.min(self.unasked.end));
            let text = format!("{queue}@{first} to {} expired before they were read", end - 1);
            self.gaps.push(Error::new(ErrorKind::Server, text));
            self.pulls.clear();
            (self.position, self.unasked.start) = (end, end);
            return Ok(());
        }
        for (offset, error) in pulled.unreadable.into_iter().filter(|(at, _)| *at < asked.end) {
            self.gaps.push(error.context(format_args!("cannot read {queue}@{offset}")));
        }

        self.position = pulled.next_offset.min(asked.end);
        if self.position < asked.end {
            // The broker's limit on bytes or messages cut the answer short.
            self.step = (self.position - asked.start).min(PULL_MESSAGES);
            self.pulls.push_front(self.pull(self.position..asked.end));
        } else {
            self.step = (self.step + 1).min(PULL_MESSAGES);
        }
        let bytes: usize = pulled.messages.iter().map(|message| message.body.len()).sum();
        self.depth = (2 * self.depth).min(MAX_BYTES_AHEAD / bytes.max(1)).clamp(1, self.max_depth);

        pulled.messages.retain(|message| {
            message.queue_offset < asked.end
                && self.source.filter.accepts(|| message.properties().tag())
        });
        self.messages = pulled.messages.into();
        Ok(())
    }
}
