//! This process's end of the connection manager.

use std::time::Instant;

use crate::engine::Engine;

/// Its hooks run on the background thread, which must not wait for the broker's replies.
#[derive(Default)]
pub(crate) struct Agent {}

impl Agent {
    pub fn on_notice(&self, _engine: &Engine, _notice: control::Notice) {}

    /// A deadline that was given to `Timers::schedule` with `Alarm::Cm` has passed.
    pub fn on_timer(&self, _engine: &Engine, _now: Instant) {}
}
