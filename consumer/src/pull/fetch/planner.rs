//! Pipelined pulls on one queue.
//!
//! A broker answers a pull with at most 32 messages by default, or fewer if they are large or old.
//! So the planner learns how far one answer reaches, and asks for several such ranges at once.
//! Its guesses may be wrong, and answers come in any order. What it guarantees is that
//! [`Planner::pop`] gives out each offset exactly once, in order, and never passes a gap.

use std::collections::VecDeque;
use std::ops::Range;

use super::probes::Probe;

/// The most ranges of one queue that are asked for at once.
const MAX_DEPTH: usize = 16;
/// More than a default broker gives, so that a raised limit is noticed.
const MAX_MESSAGES: usize = 256;
/// A default broker's limits for one answer.
const USUAL_MESSAGES: usize = 32;
const USUAL_BYTES: usize = 256 << 10;

/// A request that the planner wants to have made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pull {
    pub(crate) id: u64,
    pub(crate) offset: i64,
    pub(crate) max_messages: u32,
    /// The queue is read to its end, so the broker should hold the pull until a message comes.
    pub(crate) long_poll: bool,
    /// Nothing can be delivered until this pull is answered.
    pub(crate) is_first: bool,
    /// The likely size of the answer. A long poll expects nothing, since it may wait for ever.
    pub(crate) expected_bytes: usize,
    /// Where the answer will probably end.
    expected_end: i64,
    pub(crate) probe: Option<Probe>,
}

impl Pull {
    /// A look at one record. The planner knows nothing of it.
    pub(crate) fn probe(id: u64, probe: Probe, offset: i64) -> Self {
        Self {
            id,
            offset,
            max_messages: 1,
            long_poll: false,
            is_first: true,
            expected_bytes: 0,
            expected_end: offset,
            probe: Some(probe),
        }
    }
}

/// What an answer says about the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// The answer covers the offsets from the pull's up to this one.
    pub(crate) next: i64,
    /// The offset after the queue's last message.
    pub(crate) queue_end: i64,
    pub(crate) records: usize,
    pub(crate) bytes: usize,
}

/// A range that is asked for or answered.
struct Slot<T> {
    id: u64,
    /// The end is a guess until the answer is here.
    offsets: Range<i64>,
    answer: Option<T>,
}

pub(crate) struct Planner<T> {
    /// Everything below this offset has been given out.
    position: i64,
    queue_end: Option<i64>,
    /// Sorted by their first offset.
    slots: VecDeque<Slot<T>>,
    next_id: u64,
    /// How many offsets a full answer covers.
    stride: usize,
    record_bytes: Option<usize>,
    /// A little more than the largest recent answer. Each pull reserves at least this, because an
    /// answer that outgrows its reservation may have to be dropped and pulled again.
    peak_bytes: usize,
    /// Grows by one with each answer that could have been predicted.
    depth: usize,
    max_answer_bytes: usize,
}

impl<T> Planner<T> {
    pub(crate) fn new(position: i64, max_answer_bytes: usize) -> Self {
        Self {
            position,
            queue_end: None,
            slots: VecDeque::new(),
            next_id: 0,
            stride: USUAL_MESSAGES,
            record_bytes: None,
            peak_bytes: 0,
            depth: 1,
            max_answer_bytes,
        }
    }

    pub(crate) fn position(&self) -> i64 {
        self.position
    }

    /// The pull to make next, if any. It counts as made only after [`sent`](Self::sent).
    pub(crate) fn next(&self) -> Option<Pull> {
        // Find the first offset that no slot covers, and the slot that follows it.
        let mut offset = self.position;
        let mut gap_end = None;
        for slot in &self.slots {
            if slot.offsets.start > offset {
                gap_end = Some(slot.offsets.start);
                break;
            }
            offset = offset.max(slot.offsets.end);
        }

        // A pull beyond the end would be told that its offset is wrong.
        let is_first = offset == self.position;
        let at_end = self.queue_end.is_some_and(|end| offset >= end);
        let is_deep = gap_end.is_none() && self.slots.len() >= self.depth;
        if !is_first && (at_end || is_deep) {
            return None;
        }

        let mut max_messages = match self.record_bytes {
            Some(bytes) => (self.max_answer_bytes / bytes).clamp(1, MAX_MESSAGES),
            None => USUAL_MESSAGES,
        };
        if let Some(end) = gap_end {
            max_messages = max_messages.min((end - offset) as usize);
        }
        let mut span = self.stride.min(max_messages);
        if let Some(end) = self.queue_end.filter(|_| !at_end) {
            span = span.min((end - offset) as usize);
        }
        let expected_bytes = match self.record_bytes {
            _ if at_end => 0,
            Some(bytes) => self.peak_bytes.max(bytes * span),
            None => USUAL_BYTES.min(self.max_answer_bytes),
        };
        Some(Pull {
            id: self.next_id,
            offset,
            max_messages: max_messages as u32,
            long_poll: at_end,
            is_first,
            expected_bytes,
            expected_end: offset.saturating_add(span as i64),
            probe: None,
        })
    }

    pub(crate) fn sent(&mut self, pull: &Pull) {
        self.next_id += 1;
        let place = self.slots.partition_point(|slot| slot.offsets.start <= pull.offset);
        let offsets = pull.offset..pull.expected_end;
        self.slots.insert(place, Slot { id: pull.id, offsets, answer: None });
    }

    /// Whether the answer to this pull is still of use.
    pub(crate) fn awaits(&self, pull: &Pull) -> bool {
        self.slots.iter().any(|slot| slot.id == pull.id)
    }

    /// Improves the guesses, even from an answer that there is no room to keep.
    pub(crate) fn learn(&mut self, pull: &Pull, extent: Extent) {
        self.queue_end = Some(extent.queue_end);
        let covered = extent.next.saturating_sub(pull.offset).max(0) as usize;
        if covered == 0 {
            return;
        }
        let mut is_surprise = false;
        if extent.records > 0 {
            let record_bytes = extent.bytes.div_ceil(extent.records).max(1);
            let before: Option<usize> = self.record_bytes.replace(record_bytes);
            is_surprise = before.is_some_and(|before| differ_twofold(before, record_bytes));
            let fading_peak = self.peak_bytes - self.peak_bytes / 128;
            let with_margin = (extent.bytes + extent.bytes / 4).min(2 * self.max_answer_bytes);
            self.peak_bytes = fading_peak.max(with_margin);
        }
        if extent.records != covered {
            // A filter or compaction has left holes, so nobody can tell where an answer will end.
            self.stride = self.stride.max(extent.records);
            self.depth = 1;
            return;
        }
        let broker_stopped = extent.next < extent.queue_end && covered < pull.max_messages as usize;
        if broker_stopped || covered > self.stride {
            is_surprise |= differ_twofold(self.stride, covered);
            self.stride = covered;
        }
        // Where small and large messages mix, ranges that are guessed ahead would mostly overlap.
        self.depth = if is_surprise { 1 } else { (self.depth + 1).min(MAX_DEPTH) };
    }

    /// Keeps an answer that covers the offsets from the pull's up to `next`.
    pub(crate) fn answered(&mut self, pull: &Pull, next: i64, answer: T) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.id == pull.id) {
            slot.offsets.end = next;
            slot.answer = Some(answer);
        }
    }

    /// The next answer in queue order, with the offsets that are new. It may hold earlier ones too.
    pub(crate) fn pop(&mut self) -> Option<(Range<i64>, T)> {
        let place = self.find_next_answer()?;
        let slot = self.slots.remove(place)?;
        let start = std::mem::replace(&mut self.position, slot.offsets.end);
        Some((start..self.position, slot.answer?))
    }

    /// What [`pop`](Self::pop) would give.
    pub(crate) fn peek(&mut self) -> Option<&T> {
        let place = self.find_next_answer()?;
        self.slots[place].answer.as_ref()
    }

    fn find_next_answer(&mut self) -> Option<usize> {
        let start = self.position;
        self.slots.retain(|slot| slot.offsets.end > start);
        let mut reachable = self.slots.iter().take_while(|slot| slot.offsets.start <= start);
        reachable.position(|slot| slot.answer.is_some())
    }

    /// Has the offsets from this one on given out again, if it lies before the position.
    pub(crate) fn go_back(&mut self, offset: i64) {
        if offset < self.position {
            self.position = offset;
            self.rewind();
        }
    }

    /// Forgets all pulls and waiting answers, and starts again with one pull at the position.
    pub(crate) fn rewind(&mut self) {
        self.slots.clear();
        self.depth = 1;
    }

    /// Takes note of an answer that gave nothing to deliver.
    pub(crate) fn found_nothing(&mut self, queue_end: i64) {
        self.queue_end = Some(queue_end);
        self.rewind();
    }

    /// Has the next pull reserve only its likely size, for a queue that has long had no room.
    pub(crate) fn forget_peak(&mut self) {
        self.peak_bytes = 0;
    }

    /// Whether no pull is in flight.
    pub(crate) fn is_idle(&self) -> bool {
        self.slots.is_empty()
    }

    /// Whether answers wait for an earlier one, and so hold memory that cannot be freed by acks.
    pub(crate) fn holds_answers(&self) -> bool {
        self.slots.iter().any(|slot| slot.answer.is_some())
    }
}

fn differ_twofold(a: usize, b: usize) -> bool {
    a.max(b) >= 2 * a.min(b)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send_all<T>(planner: &mut Planner<T>) -> Vec<Pull> {
        let mut pulls = Vec::new();
        while let Some(pull) = planner.next() {
            planner.sent(&pull);
            pulls.push(pull);
        }
        pulls
    }

    fn answer(planner: &mut Planner<i64>, pull: &Pull, count: i64, queue_end: i64) {
        let next = (pull.offset + count.min(pull.max_messages.into())).min(queue_end);
        let records = (next - pull.offset) as usize;
        planner.learn(pull, Extent { next, queue_end, records, bytes: records * 100 });
        planner.answered(pull, next, pull.offset);
    }

    /// A planner at full depth, with nothing in flight.
    fn warm(count: i64, queue_end: i64) -> Planner<i64> {
        let mut planner = Planner::new(0, 1 << 20);
        while planner.depth < MAX_DEPTH {
            for pull in send_all(&mut planner) {
                answer(&mut planner, &pull, count, queue_end);
            }
            while planner.pop().is_some() {}
        }
        planner
    }

    #[test]
    fn it_learns_the_brokers_limit_and_asks_for_ranges_of_that_size() {
        for count in [8, 32, 100] {
            let mut planner = warm(count, 1_000_000);
            let first = planner.position();
            let offsets: Vec<_> = send_all(&mut planner).iter().map(|pull| pull.offset).collect();
            assert_eq!(offsets, Vec::from_iter((0..16).map(|nth| first + nth * count)));
        }
    }

    #[test]
    fn a_short_answer_holds_back_the_later_ones_until_its_gap_is_filled() {
        let mut planner = warm(32, 1_000_000);
        let first = planner.position();
        let pulls = send_all(&mut planner);
        answer(&mut planner, &pulls[1], 32, 1_000_000);
        assert_eq!(planner.pop(), None);
        answer(&mut planner, &pulls[0], 20, 1_000_000);
        assert_eq!(planner.pop().unwrap().0, first..first + 20);
        assert_eq!(planner.pop(), None);

        let fill = planner.next().unwrap();
        assert_eq!((fill.offset, fill.max_messages, fill.is_first), (first + 20, 12, true));
        planner.sent(&fill);
        answer(&mut planner, &fill, 32, 1_000_000);
        assert_eq!(planner.pop().unwrap().0, first + 20..first + 32);
        assert_eq!(planner.pop().unwrap().0, first + 32..first + 64);
    }

    #[test]
    fn at_the_end_there_is_one_long_poll_that_reserves_nothing() {
        let mut planner = Planner::new(5, 1 << 20);
        let [first] = send_all(&mut planner)[..] else { panic!() };
        assert!(!first.long_poll && first.expected_bytes > 0);
        answer(&mut planner, &first, 32, 5);
        assert_eq!(planner.pop(), None);
        let [poll] = send_all(&mut planner)[..] else { panic!() };
        assert_eq!((poll.offset, poll.long_poll, poll.expected_bytes), (5, true, 0));
    }

    #[test]
    fn a_filter_that_skips_messages_gets_one_pull_at_a_time() {
        let mut planner = warm(32, 1_000_000);
        let pull = planner.next().unwrap();
        planner.sent(&pull);
        let next = pull.offset + 700;
        planner.learn(&pull, Extent { next, queue_end: 1_000_000, records: 3, bytes: 300 });
        planner.answered(&pull, next, 0);
        planner.pop().unwrap();
        assert_eq!(send_all(&mut planner).len(), 1);
    }

    #[test]
    fn large_messages_are_asked_for_in_small_numbers() {
        let mut planner: Planner<()> = Planner::new(0, 1 << 20);
        let pull = planner.next().unwrap();
        planner.learn(&pull, Extent { next: 4, queue_end: 99, records: 4, bytes: 2 << 20 });
        let pull = planner.next().unwrap();
        assert_eq!((pull.max_messages, pull.expected_bytes), (2, 2 << 20));
    }

    #[test]
    fn small_and_large_messages_together_are_seldom_pulled_twice() {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes: Vec<usize> =
            (0..20_000).map(|_| if random.u8(..20) == 0 { 1 << 20 } else { 500 }).collect();
        let (mut planner, mut flying) = (Planner::new(0, 1 << 20), VecDeque::new());
        let (mut pulled, mut answers, mut outgrown) = (0, 0, 0);
        while planner.position() < 20_000 {
            flying.extend(send_all(&mut planner));
            let pull = flying.pop_front().unwrap();
            // As a broker does, this gives a large message only at the start of an answer.
            let wanted = &sizes[pull.offset as usize..];
            let most = if wanted[0] > 500 { 1 } else { pull.max_messages.min(32) as usize };
            let records = 1 + wanted.iter().take(most).skip(1).take_while(|it| **it == 500).count();
            let (next, bytes) = (pull.offset + records as i64, wanted[..records].iter().sum());
            (pulled, answers) = (pulled + bytes, answers + 1);
            outgrown += usize::from(bytes > pull.expected_bytes);
            if planner.awaits(&pull) {
                planner.learn(&pull, Extent { next, queue_end: 20_000, records, bytes });
                planner.answered(&pull, next, ());
            }
            while planner.pop().is_some() {}
        }
        assert!(pulled < sizes.iter().sum::<usize>() * 101 / 100);
        assert!(outgrown < answers / 100, "{outgrown} of {answers}");
    }

    #[test]
    fn any_answers_in_any_order_give_each_offset_once() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut planner = Planner::new(0, 1 << 20);
            let (mut flying, mut given) = (Vec::new(), 0);
            while given < 3000 {
                flying.extend(send_all(&mut planner));
                let pull = flying.swap_remove(random.usize(..flying.len()));
                assert!(pull.offset < 3000);
                match random.u8(..40) {
                    _ if !planner.awaits(&pull) => {}
                    0 => planner.rewind(),
                    1..8 => answer(&mut planner, &pull, random.i64(1..90), 3000),
                    _ => answer(&mut planner, &pull, 32, 3000),
                }
                while let Some((offsets, asked_from)) = planner.pop() {
                    assert!(asked_from <= offsets.start && offsets.start == given);
                    assert!(!offsets.is_empty());
                    given = offsets.end;
                }
            }
        }
    }
}
