//! Answering `softverbs res`, `top` and `why`, on the background thread.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use control::records::Label;
use control::survey::Survey;

use super::Engine;
use crate::numbers::Number;
use crate::{Result, lock};

/// An object that a survey cannot find through the table of QPs.
pub(crate) trait Gauged: Send + Sync + 'static {
    fn number(&self) -> &Number;
    fn gauge(&self, survey: &mut Survey);
}

/// The lock comes before any QP's.
#[derive(Default)]
pub(crate) struct Gauges {
    objects: Mutex<BTreeMap<Label, Arc<dyn Gauged>>>,
}

/// The application's reference to an object. Surveys see the object while this lives.
pub(crate) struct Surveyed<T: Gauged>(Arc<T>);

impl<T: Gauged> Surveyed<T> {
    pub fn new(object: T) -> Self {
        let object = Arc::new(object);
        let Number { engine, record, .. } = object.number();
        lock(&engine.gauges.objects).insert(record.label, object.clone());
        Self(object)
    }

    /// Refuses to let the object go while any but this and the surveys hold it.
    pub fn check_unused(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 2 { Ok(()) } else { Err(self.0.number().busy()) }
    }
}

impl<T: Gauged> Deref for Surveyed<T> {
    type Target = Arc<T>;

    #[inline(always)]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Gauged> Drop for Surveyed<T> {
    fn drop(&mut self) {
        let Number { engine, record, .. } = self.0.number();
        lock(&engine.gauges.objects).remove(&record.label);
    }
}

impl Engine {
    pub(super) fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.qps.for_each(|live| {
            survey.qps.insert(live.qp.qpn().get().into(), live.gauge());
        });
        lock(&self.gauges.objects).values().for_each(|object| object.gauge(&mut survey));
        survey.events.extend(self.pending_async_events());
        survey.events.extend(self.cm.pending_events(self));
        survey.handshakes = self.cm.handshakes(self);
        survey
    }
}
