//! Keeping an object where surveys find it.

use std::ops::Deref;
use std::sync::Arc;

use super::Number;
use crate::Result;
use crate::engine::Gauged;

pub(crate) trait Numbered: Gauged {
    fn number(&self) -> &Number;
}

/// The application's reference to an object. Surveys see the object while this lives.
pub(crate) struct Surveyed<T: Numbered>(Arc<T>);

impl<T: Numbered> Surveyed<T> {
    pub fn new(object: T) -> Self {
        let object = Arc::new(object);
        let Number { engine, record, .. } = object.number();
        engine.gauges.insert(record.label, object.clone());
        Self(object)
    }

    /// Refuses to let the object go while any but this and the surveys hold it.
    pub fn check_unused(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 2 { Ok(()) } else { Err(self.0.number().busy()) }
    }
}

impl<T: Numbered> Deref for Surveyed<T> {
    type Target = Arc<T>;

    #[inline(always)]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Numbered> Drop for Surveyed<T> {
    fn drop(&mut self) {
        let Number { engine, record, .. } = self.0.number();
        engine.gauges.remove(record.label);
    }
}
