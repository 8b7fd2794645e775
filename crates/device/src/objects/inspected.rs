//! Keeping an object where requests for statistics find it.

use std::ops::Deref;
use std::sync::Arc;

use super::Number;
use crate::Result;
use crate::engine::Inspect;

pub(crate) trait Numbered: Inspect {
    fn number(&self) -> &Number;
}

/// The application's reference to an object. Requests for statistics see the object while this lives.
pub(crate) struct Inspected<T: Numbered>(Arc<T>);

impl<T: Numbered> Inspected<T> {
    pub fn new(object: T) -> Self {
        let object = Arc::new(object);
        let Number { engine, record, .. } = object.number();
        engine.inspected.insert(record.label, object.clone());
        Self(object)
    }

    /// Refuses to let the object go while any but this and the requests for statistics hold it.
    pub fn check_unused(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 2 { Ok(()) } else { Err(self.0.number().busy()) }
    }
}

impl<T: Numbered> Deref for Inspected<T> {
    type Target = Arc<T>;

    #[inline(always)]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Numbered> Drop for Inspected<T> {
    fn drop(&mut self) {
        let Number { engine, record, .. } = self.0.number();
        engine.inspected.remove(record.label);
    }
}
