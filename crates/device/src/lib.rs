//! A process's devices: owns the objects, picks a link and drives progress.
//!
//! Dropping an object destroys it. A caller that follows the rules of verbs first calls the
//! object's `retire`, which refuses while others use it and waits for its events' acknowledgements.
//! `docs/architecture.md` has the order of locks.

#![forbid(unsafe_code)]

// Each module uses only those above it, which `tests/layers.rs` checks.
mod error;

mod host;

mod diag;

mod schedule;

mod inject;

mod monitor;

mod memory;

mod services;

mod completions;

mod link;

mod qp;

mod cm_agent;

mod engine;

mod objects;

pub mod cm;

pub mod sysfs;

mod calls;

#[cfg(feature = "simulation")]
pub mod simulation;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use calls::{admit_call, admit_post, explain_failure, pause_after_cm_call};
pub use completions::{AsyncEvent, Cookie};
pub use control::records::Kind;
pub use control::{ChaosKind, GidKind, Limit, Settings};
pub use diag::{for_library, say};
pub use engine::limit;
pub use error::{Error, Result};
pub use host::Port;
pub use inject::faults::tightest;
pub use link::{MAX_GROUPS, MAX_QPS_PER_GROUP};
pub use objects::{
    Advice, Ah, Channel, Context, Cq, CqSetup, Device, Dm, Draft, Extent, Identity, Labelled,
    MAX_DEVICE_MEMORY, Mr, Mw, Pd, Qp, QpSetup, ReceiveBatch, SendBatch, Srq, SrqSetup, Td,
    UndefinedFields, Xrcd,
};

/// A panic is reported as an error by the call that it hit, and later calls go on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
