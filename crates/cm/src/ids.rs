//! The table of ids, which notes each one that may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use crate::{Id, IdKey};

/// It is read as a map. Every way to change an id is below, so none escapes the caller's records.
pub(crate) struct Ids<D> {
    /// Like each table that grows with the objects, a tree needs no large allocation, which could fail.
    by_key: BTreeMap<IdKey, Id<D>>,
    changed: BTreeSet<IdKey>,
}

impl<D> Ids<D> {
    pub fn new() -> Self {
        Self { by_key: BTreeMap::new(), changed: BTreeSet::new() }
    }

    pub fn insert(&mut self, key: IdKey, id: Id<D>) {
        self.changed.insert(key);
        self.by_key.insert(key, id);
    }

    pub fn get_mut(&mut self, key: &IdKey) -> Option<&mut Id<D>> {
        self.by_key.get_mut(key).inspect(|_| _ = self.changed.insert(*key))
    }

    pub fn remove(&mut self, key: &IdKey) -> Option<Id<D>> {
        self.by_key.remove(key).inspect(|_| _ = self.changed.insert(*key))
    }

    pub fn next_change(&mut self) -> Option<(IdKey, Option<&Id<D>>)> {
        self.changed.pop_first().map(|key| (key, self.by_key.get(&key)))
    }
}

impl<D> Deref for Ids<D> {
    type Target = BTreeMap<IdKey, Id<D>>;

    fn deref(&self) -> &Self::Target {
        &self.by_key
    }
}
