//! Answering `softverbs res`, `top` and `why`, on the background thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use control::records::Label;
use control::survey::Survey;

use super::Engine;
use crate::lock;

/// An object that a survey cannot find through the table of QPs.
pub(crate) trait Gauged: Send + Sync + 'static {
    fn gauge(&self, survey: &mut Survey);
}

/// The lock comes before any QP's.
#[derive(Default)]
pub(crate) struct Gauges(Mutex<BTreeMap<Label, Arc<dyn Gauged>>>);

impl Gauges {
    pub fn insert(&self, label: Label, object: Arc<dyn Gauged>) {
        lock(&self.0).insert(label, object);
    }

    pub fn remove(&self, label: Label) {
        lock(&self.0).remove(&label);
    }
}

pub(super) fn take(engine: &Engine) -> Survey {
    let mut survey = Survey::default();
    engine.qps.for_each(|inner| {
        survey.qps.insert(inner.qp.qpn().get().into(), inner.gauge());
    });
    lock(&engine.gauges.0).values().for_each(|object| object.gauge(&mut survey));
    survey.events.extend(engine.port_events.pending());
    survey.events.extend(engine.cm.pending_events(&engine.services));
    survey.handshakes = engine.cm.handshakes(&engine.services);
    survey
}
