//! Answering `softverbs res`, `top` and `why`, on the background thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use control::records::Label;
use control::stats::StatsSnapshot;

use super::Engine;
use crate::lock;

/// An object that a request for statistics cannot find through the table of QPs.
pub(crate) trait Inspect: Send + Sync + 'static {
    fn stats(&self, stats: &mut StatsSnapshot);
}

/// The lock comes before any QP's.
#[derive(Default)]
pub(crate) struct InspectedObjects(Mutex<BTreeMap<Label, Arc<dyn Inspect>>>);

impl InspectedObjects {
    pub fn insert(&self, label: Label, object: Arc<dyn Inspect>) {
        lock(&self.0).insert(label, object);
    }

    pub fn remove(&self, label: Label) {
        lock(&self.0).remove(&label);
    }
}

pub(super) fn take(engine: &Engine) -> StatsSnapshot {
    let mut stats = StatsSnapshot::default();
    engine.qps.for_each(|inner| {
        stats.qps.insert(inner.qp.qpn().get().into(), inner.stats());
    });
    lock(&engine.inspected.0).values().for_each(|object| object.stats(&mut stats));
    stats.events.extend(engine.port_events.pending());
    stats.events.extend(engine.cm.pending_events(&engine.services));
    stats.handshakes = engine.cm.handshakes(&engine.services);
    stats
}
