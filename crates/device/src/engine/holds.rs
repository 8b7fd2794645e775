//! Ending the holds of chaos.

use std::time::Duration;

use control::ChaosKind;
use os::thread::Tid;

use super::Engine;
use crate::monitor::{Held, Hold};

/// No lock may be held.
#[inline]
pub(super) fn release(engine: &Engine, is_wanted: impl Fn(&Hold) -> bool) {
    let holds = &engine.services.monitors().holds;
    if holds.has_any() {
        for Hold { qpn, held, .. } in holds.take(is_wanted, &engine.services.timers) {
            engine.qps.with(qpn, |inner| inner.release(&engine.links, held));
        }
    }
}

/// For a thread that has begun to wait.
pub(super) fn release_own_late(engine: &Engine) {
    release(engine, |hold| {
        hold.kind == ChaosKind::Late
            && matches!(hold.held, Held::Request(_, thread) if thread == Tid::current())
    });
}

/// As if the calling thread had lost its core for `time`, while the device went on.
pub(crate) fn stand_still(engine: &Engine, time: Duration) {
    release_own_late(engine);
    os::clock::pause(time);
    engine.catch_up();
}
