//! The record and the GID reference of each id, which follow the manager after each step.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use cm::{IdKey, Manager, QpType};
use control::GidEntry;
use control::records::{CmIdDetail, Detail, Label, Origin};

use super::Location;
use crate::engine::Engine;
use crate::records::{GidRef, Record};
use crate::{Kind, Result, say};

#[derive(Default)]
pub(super) struct Records(HashMap<IdKey, Tracked>);

/// The id alone holds its GID. Its events, read or not, have none to lose.
struct Tracked {
    source: Option<GidRef>,
    record: Record,
}

impl Records {
    pub fn follow(&mut self, engine: &Engine, manager: &mut Manager<Location>) {
        while let Some((key, id)) = manager.next_change() {
            match id.map(|id| self.update(engine, key, id)) {
                None => drop(self.0.remove(&key)),
                Some(Ok(())) => {}
                Some(Err(error)) => {
                    say(format_args!("a CM id is destroyed, as it can have no record: {error}"));
                    manager.destroy_id(key, Instant::now());
                }
            }
        }
    }

    /// Until the application has been given an id, it cannot leak it.
    pub fn hand_over(&self, key: IdKey) {
        if let Some(tracked) = self.0.get(&key) {
            tracked.record.amend(|object| object.origin = Origin::Application);
        }
    }

    fn update(&mut self, engine: &Engine, key: IdKey, id: &cm::Id<Location>) -> Result<()> {
        let label = Label { kind: Kind::CmId, id: key.0 };
        let tracked = match self.0.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let record = crate::for_library(|| Record::new(engine, label, None, None))?;
                entry.insert(Tracked { source: None, record })
            }
        };
        let mut device = None;
        if let Some(port) = &id.port {
            let Location { device: place, gid_index: index } = &port.device;
            let entry = GidEntry { interface: place.interface, index: *index, gid: port.gid };
            if tracked.source.as_ref().is_none_or(|held| held.entry != entry) {
                tracked.source = Some(GidRef::new(engine, &place.name, entry, label)?);
                device = Some(engine.ledger.device(&place.name)?);
            }
        } else {
            tracked.source = None;
        }
        tracked.record.amend(|object| {
            object.device = device.or(object.device);
            object.detail = Detail::CmId(CmIdDetail {
                state: id.state.to_string(),
                space: id.space,
                qp_type: if id.qp_type == QpType::Rc { "RC" } else { "UD" }.to_owned(),
                source: id.local,
                destination: id.peer,
            });
        });
        Ok(())
    }
}
