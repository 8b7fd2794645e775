//! What becomes of ids when their device goes.

use std::time::Instant;

use control::{CmAction, PortHolder};

use super::{Agent, Location};
use crate::engine::Engine;

impl Agent {
    /// Tears down the ids on the interfaces that are gone, and frees their ports.
    pub fn on_removal(&self, engine: &Engine, is_gone: impl Fn(u32) -> bool) {
        let is_gone = |at: &Location| is_gone(at.device.interface);
        let ids = self.step(engine, |state| state.manager.remove_device(is_gone, Instant::now()));
        let releases: Vec<_> =
            ids.iter().map(|id| CmAction::Port(PortHolder(id.0), None)).collect();
        engine.client.submit(&releases);
    }
}
