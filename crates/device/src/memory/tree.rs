//! An interval tree that never allocates or frees, so that it can be used inside `free`.
//!
//! It is a treap: ordered by each range's start, and balanced by a priority that looks random.

use std::cmp::Ordering;
use std::ops::Range;

/// Ranges that start alike are told apart by their ids.
pub struct Node<T> {
    pub value: T,
    range: Range<u64>,
    id: u32,
    /// The highest end of any range here or below.
    highest_end: u64,
    children: [Tree<T>; 2],
}

pub struct Tree<T>(Option<Box<Node<T>>>);

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Node<T> {
    pub fn new(range: Range<u64>, id: u32, value: T) -> Box<Self> {
        Box::new(Self { value, highest_end: range.end, range, id, children: Default::default() })
    }

    fn position(&self) -> (u64, u32) {
        (self.range.start, self.id)
    }

    fn priority(&self) -> u64 {
        fastrand::Rng::with_seed(self.id.into()).u64(..)
    }

    fn into_tree(mut self: Box<Self>) -> Tree<T> {
        let below = self.children.iter().filter_map(|child| child.0.as_ref());
        self.highest_end = below.map(|it| it.highest_end).fold(self.range.end, u64::max);
        Tree(Some(self))
    }
}

impl<T> Tree<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn insert(&mut self, node: Box<Node<T>>) {
        let (before, after) = self.take().split(&|other| other < node.position());
        *self = before.join(node.into_tree()).join(after);
    }

    pub fn remove(&mut self, start: u64, id: u32) -> Option<Box<Node<T>>> {
        let (before, rest) = self.take().split(&|other| other < (start, id));
        let (found, after) = rest.split(&|other| other == (start, id));
        *self = before.join(after);
        found.0
    }

    pub fn get(&self, start: u64, id: u32) -> Option<&T> {
        let node = self.0.as_ref()?;
        match (start, id).cmp(&node.position()) {
            Ordering::Equal => Some(&node.value),
            side => node.children[usize::from(side.is_gt())].get(start, id),
        }
    }

    pub fn for_each_overlapping(&mut self, range: &Range<u64>, visit: &mut impl FnMut(&mut T)) {
        let Some(node) = self.0.as_mut().filter(|it| it.highest_end > range.start) else { return };
        node.children[0].for_each_overlapping(range, visit);
        if node.range.start < range.end {
            if node.range.end > range.start {
                visit(&mut node.value);
            }
            node.children[1].for_each_overlapping(range, visit);
        }
    }

    fn take(&mut self) -> Self {
        Self(self.0.take())
    }

    /// The nodes for which `is_first` holds, which all come before the others, and the others.
    fn split(self, is_first: &impl Fn((u64, u32)) -> bool) -> (Self, Self) {
        let Some(mut node) = self.0 else { return Default::default() };
        if is_first(node.position()) {
            let (first, second) = node.children[1].take().split(is_first);
            node.children[1] = first;
            (node.into_tree(), second)
        } else {
            let (first, second) = node.children[0].take().split(is_first);
            node.children[0] = second;
            (first, node.into_tree())
        }
    }

    /// All of `later` comes after all of this.
    fn join(self, later: Self) -> Self {
        match (self.0, later.0) {
            (Some(mut first), Some(second)) if first.priority() > second.priority() => {
                first.children[1] = first.children[1].take().join(Self(Some(second)));
                first.into_tree()
            }
            (Some(first), Some(mut second)) => {
                second.children[0] = Self(Some(first)).join(second.children[0].take());
                second.into_tree()
            }
            (first, second) => Self(first.or(second)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn depth<T>(tree: &Tree<T>) -> usize {
        tree.0.as_ref().map_or(0, |node| 1 + node.children.iter().map(depth).max().unwrap())
    }

    #[test]
    fn it_finds_what_a_search_of_every_range_finds() {
        let (mut random, mut tree) = (fastrand::Rng::with_seed(1), Tree::default());
        let mut model = BTreeMap::<u32, Range<u64>>::new();
        for _ in 0..5000 {
            let (id, start) = (random.u32(..200), random.u64(..300));
            let range = start..start + random.u64(1..40);
            let mut found = Vec::new();
            tree.for_each_overlapping(&range, &mut |id| found.push(*id));
            found.sort();
            let overlapping =
                model.iter().filter(|(_, it)| it.start < range.end && range.start < it.end);
            assert_eq!(found, overlapping.map(|(id, _)| *id).collect::<Vec<_>>());
            if let Some(old) = model.remove(&id) {
                assert_eq!(tree.get(old.start, id), Some(&id));
                assert_eq!(tree.remove(old.start, id).map(|node| node.value), Some(id));
            } else {
                tree.insert(Node::new(range.clone(), id, id));
                model.insert(id, range);
            }
        }
    }

    #[test]
    fn ranges_that_come_in_order_keep_it_shallow() {
        let mut tree = Tree::default();
        (0..20_000)
            .for_each(|id| tree.insert(Node::new(id.into()..u64::from(id) + 1, id << 14, ())));
        assert!(depth(&tree) < 50, "{}", depth(&tree));
    }
}
