//! Memory windows.

use queue::{Key, Window, WindowType};

use super::Number;
use crate::{Kind, Pd, Result};

pub struct Mw {
    number: Number,
    kind: WindowType,
    first_key: Key,
    _pd: Pd,
}

impl Mw {
    pub fn new(pd: &Pd, kind: WindowType) -> Result<Self> {
        let number = pd.context().number(Kind::Mw)?;
        number.uses(pd.number());
        let first_key = Key::for_window(number.get(), number.engine.numbers.random());
        let windows = &number.engine.services.memory.windows;
        windows.insert(number.get(), Window::new(pd.id(), kind, first_key))?;
        let mw = Self { number, kind, first_key, _pd: pd.clone() };
        super::check_headroom().map(|()| mw)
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
        engine.services.memory.windows.remove(self.id(), engine.catch_up());
    }
}
