//! A process's devices: owns the objects, picks a link and drives progress.
//!
//! Dropping an object destroys it. A caller that follows the rules of verbs first calls the
//! object's `retire`, which refuses while others use it and waits for its events' acknowledgements.
//! `docs/architecture.md` has the order of locks.

#![forbid(unsafe_code)]

mod ah;
pub mod cm;
mod context;
mod cq;
mod device;
mod dm;
mod engine;
mod error;
mod events;
mod faults;
mod memory;
mod misuse;
mod mr;
mod mw;
mod numbers;
mod pd;
mod qp;
mod records;
mod regions;
mod report;
mod srq;
pub mod sysfs;
mod xrcd;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use ah::Ah;
pub use context::Context;
pub use control::records::Kind;
pub use control::{GidKind, Limit};
pub use cq::{Channel, Cq, CqSetup};
pub use device::{Device, Identity, Port};
pub use dm::{Dm, MAX_DEVICE_MEMORY};
pub use engine::multicast::{MAX_GROUPS, MAX_QPS_PER_GROUP};
pub use error::{Error, Result};
pub use events::{AsyncEvent, Cookie};
pub use faults::{admit_call, admit_post, tightest};
pub use misuse::explain_failure;
pub use mr::{Advice, Extent, Mr};
pub use mw::Mw;
pub use numbers::{Labelled, limit};
pub use pd::{Pd, Td};
pub use qp::{Draft, Qp, QpSetup, ReceiveBatch, SendBatch};
pub use records::for_library;
pub use report::say;
pub use srq::{Srq, SrqSetup};
pub use xrcd::Xrcd;

/// A panic is reported as an error by the call that it hit, and later calls go on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
