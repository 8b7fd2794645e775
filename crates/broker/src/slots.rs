//! Leases on ranges of QP numbers.
//!
//! A lease is an abstract socket name that its process keeps bound. So the kernel keeps the record,
//! and a new broker cannot give away the slot of a process that has yet to find it.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use control::Settings;
use control::protocol::Refusal;
use os::unix::MarkerProbe;
use wire::Slot;

/// Long enough for what was sent to a dead process's QPs to have timed out, at usual settings.
const REST: Duration = Duration::from_secs(5);
/// Each slot up to the highest costs a socket on the wire, so a burst of short processes must not
/// use up all the numbers.
const MOST_RESTING: usize = 128;

pub struct Slots {
    settings: Settings,
    probe: MarkerProbe,
    released: HashMap<Slot, Instant>,
}

impl Slots {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            probe: MarkerProbe::new()?,
            released: HashMap::new(),
        })
    }

    pub fn all() -> impl Iterator<Item = Slot> {
        (1..Slot::COUNT).filter_map(Slot::new)
    }

    /// Leases the lowest slot that is free and rested, or else the one that has rested longest.
    pub fn lease(
        &mut self,
        now: Instant,
        in_use: impl Fn(Slot) -> bool,
    ) -> Result<(Slot, OwnedFd), Refusal> {
        self.released.retain(|_, since| now - *since < REST);
        let mut candidates: Vec<_> = Self::all().filter(|slot| !in_use(*slot)).collect();
        candidates.sort_by_key(|slot| self.released.get(slot));
        for slot in candidates {
            if let Some(lease) = os::unix::mark(&self.settings.slot_socket(slot))? {
                return Ok((slot, lease));
            }
        }
        Err(Refusal::NoSlot)
    }

    pub fn release(&mut self, slot: Slot, now: Instant) {
        self.released.insert(slot, now);
        let oldest = self.released.iter().min_by_key(|(_, since)| **since).map(|(slot, _)| *slot);
        oldest
            .filter(|_| self.released.len() > MOST_RESTING)
            .map(|slot| self.released.remove(&slot));
    }

    /// Whether some process holds the lease, from this broker or an earlier one.
    pub fn is_leased(&self, slot: Slot) -> bool {
        self.probe.finds(&self.settings.slot_socket(slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(test: &str) -> Slots {
        let instance = Some(format!("{test}-{}", std::process::id()));
        Slots::new(&Settings { instance, ..Settings::default() }).unwrap()
    }

    #[test]
    fn a_slot_rests_before_it_is_leased_again() {
        let (mut slots, start) = (slots("rest"), Instant::now());
        let (first, lease) = slots.lease(start, |_| false).unwrap();
        assert!(first.index() == 1 && slots.is_leased(first));
        drop(lease);
        slots.release(first, start);
        assert_eq!(slots.lease(start + REST / 2, |_| false).unwrap().0.index(), 2);
        assert_eq!(slots.lease(start + REST, |_| false).unwrap().0, first);
    }

    #[test]
    fn short_processes_keep_to_low_slots() {
        let (mut slots, start) = (slots("short"), Instant::now());
        for now in (0..300).map(|tick| start + Duration::from_micros(tick)) {
            let (slot, _lease) = slots.lease(now, |_| false).unwrap();
            assert!(slot.index() <= MOST_RESTING + 1);
            slots.release(slot, now);
        }
    }

    #[test]
    fn a_resting_slot_is_better_than_none() {
        let (mut slots, now) = (slots("last"), Instant::now());
        let last = Slot::new(7).unwrap();
        slots.release(last, now);
        let (slot, _lease) = slots.lease(now, |slot| slot != last).unwrap();
        assert_eq!(slot, last);
        assert_eq!(slots.lease(now, |slot| slot != last).unwrap_err(), Refusal::NoSlot);
    }
}
