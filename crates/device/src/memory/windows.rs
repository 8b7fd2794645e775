//! A process's memory windows. Peers cannot see them, so their requests all come to us.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use control::records::{Kind, Label};
use queue::{Key, Window};

use crate::schedule::CaughtUp;
use crate::{Error, Result, lock};

#[derive(Default)]
pub(crate) struct Windows {
    by_number: Mutex<HashMap<u32, Window>>,
    removals: AtomicU64,
}

impl Windows {
    pub fn insert(&self, number: u32, window: Window) -> Result<()> {
        let mut windows = lock(&self.by_number);
        windows.try_reserve(1).map_err(queue::Error::from)?;
        windows.insert(number, window);
        Ok(())
    }

    /// Returns once no thread is copying through the window.
    pub fn remove(&self, number: u32, _: CaughtUp) {
        lock(&self.by_number).remove(&number);
        self.removals.fetch_add(1, Release);
        os::memory::wait_for_accesses();
    }

    /// Tells a copy that is about to begin whether a window has gone since it looked its own up.
    pub(super) fn removals(&self) -> u64 {
        self.removals.load(Acquire)
    }

    pub(super) fn with<T>(&self, key: Key, work: impl FnOnce(&mut Window) -> T) -> Option<T> {
        let number = key.window()?;
        lock(&self.by_number).get_mut(&number).map(work)
    }

    /// Refuses while a window is bound to the region that has this key.
    pub fn check_unbound(&self, key: Key) -> Result<()> {
        let windows = lock(&self.by_number);
        let bound = windows.iter().filter(|(_, window)| window.region() == Some(key));
        let mut users: Vec<_> =
            bound.map(|(&id, _)| Label { kind: Kind::Mw, id: id.into() }).collect();
        users.sort();
        users.is_empty().then_some(()).ok_or(Error::Busy { users })
    }
}
