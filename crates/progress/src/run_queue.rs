//! The tasks that have more to do, in the order of their turns.

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;

pub struct RunQueue<T> {
    order: VecDeque<T>,
    members: HashSet<T>,
}

impl<T> Default for RunQueue<T> {
    fn default() -> Self {
        Self { order: VecDeque::new(), members: HashSet::new() }
    }
}

impl<T: Copy + Eq + Hash> RunQueue<T> {
    /// A task that is waiting already keeps its place, so asking more often earns no more turns.
    pub fn push(&mut self, task: T) {
        if self.members.insert(task) {
            self.order.push_back(task);
        }
    }

    /// For a task that could not use its turn, and so has the next.
    pub fn push_front(&mut self, task: T) {
        if self.members.insert(task) {
            self.order.push_front(task);
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        self.order.pop_front().inspect(|task| _ = self.members.remove(task))
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eager_task_gets_no_more_turns_than_the_others() {
        let mut queue = RunQueue::default();
        "aabac".chars().for_each(|task| queue.push(task));
        let take_turn =
            |_| queue.pop().inspect(|task| [*task, 'a'].into_iter().for_each(|it| queue.push(it)));
        assert_eq!((0..7).filter_map(take_turn).collect::<String>(), "abcabca");
    }
}
