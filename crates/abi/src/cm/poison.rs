//! Spoiling an event that has been acknowledged, so that a later use shows.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use device::{ChaosKind, Settings};
use os::memory::address_of;
use os::sanitizer::Sanitizer;
use sys::*;

const POISON: u8 = 0xdb;

/// Zeros, which the application may read or write through a pointer that it should not have.
struct NoId(UnsafeCell<MaybeUninit<rdma_cm_id>>);

// SAFETY: we only take its address.
unsafe impl Sync for NoId {}

static NO_ID: NoId = NoId(UnsafeCell::new(MaybeUninit::zeroed()));

/// What an acknowledged event names in place of its id.
pub fn id_of_acknowledged() -> *mut rdma_cm_id {
    NO_ID.0.get().cast()
}

/// # Safety
/// `event` has just been acknowledged, and is not yet freed.
pub unsafe fn spoil(event: *mut rdma_cm_event, private_data: *mut [u8]) {
    let Ok(settings) = Settings::of_program() else { return };
    let is_poisoned = settings.has_chaos(ChaosKind::Poison);
    // SAFETY: the caller's promise, and both are plain data.
    unsafe {
        if is_poisoned {
            event.write_bytes(POISON, 1);
            (*private_data).fill(POISON);
        }
        // glibc's `free` overwrites these two, so no program can rely on them.
        if is_poisoned || settings.audited {
            ((*event).id, (*event).listen_id) = (id_of_acknowledged(), id_of_acknowledged());
        }
        if let Some(sanitizer) = settings.audited.then(Sanitizer::of_program).flatten() {
            let (public, private) = (address_of(&*event), address_of(&*private_data));
            sanitizer.forbid(public..public + size_of::<rdma_cm_event>() as u64);
            sanitizer.forbid(private..private + private_data.len() as u64);
        }
    }
}
