//! Writes down what members and brokers do, in the order in which it happens.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use rktmq_consumer::TopicQueue;
use rktmq_testkit::Group;
use tokio::time::Instant;

use super::audit::Entry;
use crate::rig::number;

pub(crate) struct Journal {
    group: Group,
    started: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: Vec<(Duration, Entry)>,
    /// How many of the brokers' commits, retries and dead letters are written down.
    commits: usize,
    copies: [usize; 2],
    /// The kinds of things that have happened.
    notes: BTreeSet<String>,
}

impl Journal {
    pub(crate) fn new(group: Group) -> Self {
        Self { group, started: Instant::now(), state: Mutex::default() }
    }

    pub(crate) fn write(&self, entry: Entry) {
        self.catch_up();
        self.state.lock().unwrap().entries.push((self.started.elapsed(), entry));
    }

    /// A test's output is shown only if it fails.
    pub(crate) fn log(&self, line: impl std::fmt::Display) {
        println!("{:?} {line}", self.started.elapsed());
    }

    pub(crate) fn note(&self, happening: &str) {
        self.state.lock().unwrap().notes.insert(happening.into());
    }

    pub(crate) fn notes(&self) -> BTreeSet<String> {
        self.state.lock().unwrap().notes.clone()
    }

    /// Whether the member has a handler running for a message of the queue.
    pub(crate) fn is_handling(&self, who: u32, queue: &TopicQueue) -> bool {
        let change = |(_, entry): &(Duration, Entry)| match entry {
            Entry::Delivered { member, spot, .. } if *member == who && spot.0 == *queue => 1,
            Entry::Settled { member, spot, .. } | Entry::Dropped { member, spot, .. }
                if *member == who && spot.0 == *queue =>
            {
                -1
            }
            _ => 0,
        };
        self.state.lock().unwrap().entries.iter().map(change).sum::<i32>() > 0
    }

    /// Writes down what the brokers have stored since the last call.
    pub(crate) fn catch_up(&self) {
        let (mut state, now) = (self.state.lock().unwrap(), self.started.elapsed());
        let commits = self.group.commits().split_off(state.commits);
        // Finding the retries is slow, and they matter only to a commit.
        let retries = (!commits.is_empty()).then(|| self.group.retries());
        for (is_dead, copies) in [(false, retries), (true, Some(self.group.dead_letters()))] {
            for copy in copies.iter().flatten().skip(state.copies[usize::from(is_dead)]) {
                let (number, failures) = (number(copy), copy.reconsume_times);
                state.copies[usize::from(is_dead)] += 1;
                state.entries.push((now, Entry::Copied { number, failures, is_dead }));
            }
        }
        state.commits += commits.len();
        state.entries.extend(commits.into_iter().map(|spot| (now, Entry::Committed(spot))));
    }

    pub(crate) fn entries(&self) -> Vec<(Duration, Entry)> {
        self.catch_up();
        self.state.lock().unwrap().entries.clone()
    }
}
