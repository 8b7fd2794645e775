//! Memory windows.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use control::records::Label;
use queue::{Key, Window, WindowType};

use crate::numbers::Number;
use crate::{Error, Kind, Pd, Result, lock};

/// A process's windows by number. Peers cannot see them, so their requests all come to us.
#[derive(Default)]
pub(crate) struct Windows {
    by_number: Mutex<HashMap<u32, Window>>,
    removals: AtomicU64,
}

impl Windows {
    pub fn with<T>(&self, key: Key, work: impl FnOnce(&mut Window) -> T) -> Option<T> {
        let number = key.window()?;
        lock(&self.by_number).get_mut(&number).map(work)
    }

    /// Tells a copy that is about to begin whether a window has gone since it looked its own up.
    pub fn removals(&self) -> u64 {
        self.removals.load(Acquire)
    }

    /// Returns once no thread is copying through the window.
    fn remove(&self, number: u32) {
        lock(&self.by_number).remove(&number);
        self.removals.fetch_add(1, Release);
        os::memory::wait_for_accesses();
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

pub struct Mw {
    number: Number,
    kind: WindowType,
    first_key: Key,
    _pd: Pd,
}

impl Mw {
    pub fn new(pd: &Pd, kind: WindowType) -> Result<Self> {
        let number = pd.context().number(Kind::Mw)?;
        number.record.uses(pd.number());
        let first_key = Key::for_window(number.get(), number.engine.random());
        lock(&number.engine.windows.by_number)
            .insert(number.get(), Window::new(pd.id(), kind, first_key));
        Ok(Self { number, kind, first_key, _pd: pd.clone() })
    }

    pub(crate) fn number(&self) -> &Number {
        &self.number
    }

    pub fn id(&self) -> u32 {
        self.number.get()
    }

    pub fn kind(&self) -> WindowType {
        self.kind
    }

    /// Each bind gives it another low byte.
    pub fn first_key(&self) -> Key {
        self.first_key
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        let engine = &self.number.engine;
        engine.catch_up();
        engine.windows.remove(self.id());
    }
}
