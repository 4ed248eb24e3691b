//! How the members of a group divide the queues of a topic.
//!
//! There is no leader. Each member computes its own share from the same two lists, so the result
//! must equal the Java client's in every detail, including the order of the lists.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use rktmq_protocol::consumer::TopicQueue;

type Strategy = dyn Fn(&str, &[String], &[TopicQueue]) -> Vec<TopicQueue> + Send + Sync;

/// How the members of a group divide the queues of each topic.
///
/// All members must use the same one. Brokers cannot check that: with different strategies, some
/// queues have two readers and others have none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Allocation {
    /// Each member gets a run of neighbouring queues, as with Java's default,
    /// `AllocateMessageQueueAveragely`.
    #[default]
    Average,
    /// The queues are dealt out one by one, as with Java's `AllocateMessageQueueAveragelyByCircle`.
    Circle,
    /// A strategy of your own, from [`Allocation::custom`].
    Custom(CustomAllocation),
}

/// The function that was given to [`Allocation::custom`].
#[derive(Clone)]
pub struct CustomAllocation(Arc<Strategy>);

impl fmt::Debug for CustomAllocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Allocation {
    /// Makes a strategy of your own. The function gets this member's id, the ids of all members and
    /// the queues of one topic, and returns this member's queues. Both lists are sorted as Java
    /// sorts them.
    ///
    /// ```
    /// use rktmq_consumer::Allocation;
    ///
    /// // The first member reads everything, and the others stand by.
    /// let standby = Allocation::custom(|me, members, queues| {
    ///     if members[0] == me { queues.to_vec() } else { Vec::new() }
    /// });
    /// ```
    pub fn custom(
        strategy: impl Fn(&str, &[String], &[TopicQueue]) -> Vec<TopicQueue> + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(CustomAllocation(Arc::new(strategy)))
    }

    /// The share of member `me`. An id that is listed twice counts twice, as it does in Java.
    pub(crate) fn share(
        &self,
        me: &str,
        mut members: Vec<String>,
        mut queues: Vec<TopicQueue>,
    ) -> Vec<TopicQueue> {
        members.sort_by(|a, b| java_order(a, b));
        queues.sort_by(|a, b| {
            java_order(&a.broker_name, &b.broker_name).then(a.queue_id.cmp(&b.queue_id))
        });
        let Some(place) = members.iter().position(|member| member == me) else {
            return Vec::new();
        };
        match self {
            Self::Average => {
                let (each, spare) = (queues.len() / members.len(), queues.len() % members.len());
                let first = place * each + place.min(spare);
                queues.into_iter().skip(first).take(each + usize::from(place < spare)).collect()
            }
            Self::Circle => queues.into_iter().skip(place).step_by(members.len()).collect(),
            Self::Custom(strategy) => {
                let mut chosen = (strategy.0)(me, &members, &queues);
                chosen.retain(|queue| queues.contains(queue));
                chosen
            }
        }
    }
}

/// Java compares strings by UTF-16 unit, which differs from Rust's order above U+FFFF.
fn java_order(a: &str, b: &str) -> Ordering {
    a.encode_utf16().cmp(b.encode_utf16())
}

#[cfg(test)]
mod tests {
    use rktmq_protocol::Queue;

    use super::*;

    fn queues(broker: &str, count: u32) -> Vec<TopicQueue> {
        (0..count).rev().map(|id| TopicQueue::new("t", &Queue::new(broker, id))).collect()
    }

    fn ids(allocation: &Allocation, me: &str, members: &[&str], count: u32) -> Vec<u32> {
        let members = members.iter().map(|id| id.to_string()).collect();
        allocation.share(me, members, queues("a", count)).iter().map(|q| q.queue_id).collect()
    }

    #[test]
    fn average_gives_the_spare_queues_to_the_first_members() {
        let shares = ["x", "y", "z"].map(|me| ids(&Allocation::Average, me, &["z", "x", "y"], 8));
        assert_eq!(shares, [vec![0, 1, 2], vec![3, 4, 5], vec![6, 7]]);
    }

    #[test]
    fn circle_deals_the_queues_out() {
        let shares = ["x", "y", "z"].map(|me| ids(&Allocation::Circle, me, &["z", "x", "y"], 8));
        assert_eq!(shares, [vec![0, 3, 6], vec![1, 4, 7], vec![2, 5]]);
    }

    #[test]
    fn every_queue_has_exactly_one_reader() {
        let names = ["a", "b", "c", "d", "e", "f", "g"];
        for allocation in [Allocation::Average, Allocation::Circle] {
            for size in 1..=names.len() {
                for count in 0..30 {
                    let members = &names[..size];
                    let mut all: Vec<u32> = members
                        .iter()
                        .flat_map(|me| ids(&allocation, me, members, count))
                        .collect();
                    all.sort();
                    assert_eq!(all, Vec::from_iter(0..count));
                }
            }
        }
    }

    #[test]
    fn a_repeated_id_keeps_both_places_and_an_absent_one_gets_nothing() {
        assert_eq!(ids(&Allocation::Average, "x", &["x", "x", "y"], 6), [0, 1]);
        assert_eq!(ids(&Allocation::Average, "y", &["x", "x", "y"], 6), [4, 5]);
        assert!(ids(&Allocation::Average, "w", &["x", "y"], 6).is_empty());
    }

    #[test]
    fn names_sort_as_text_in_utf16_and_queue_ids_as_numbers() {
        assert_eq!(ids(&Allocation::Average, "\u{1F600}", &["\u{FF5E}", "\u{1F600}"], 2), [0]);
        assert_eq!(ids(&Allocation::Circle, "x", &["x"], 12), Vec::from_iter(0..12));
        let both = [queues("b2", 1), queues("b10", 1)].concat();
        let share = Allocation::Average.share("x", vec!["x".into(), "y".into()], both);
        assert_eq!(share, queues("b10", 1));
    }

    #[test]
    fn a_custom_strategy_cannot_invent_queues() {
        let greedy = Allocation::custom(|_, _, _| queues("a", 5));
        assert_eq!(ids(&greedy, "x", &["x"], 2), [1, 0]);
    }
}
