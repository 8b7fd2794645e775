//! RoCEv2 identifiers and CM messages as checked types.

#![forbid(unsafe_code)]

mod gid;
mod number;

pub use gid::Gid;
pub use number::{Mtu, Psn, Qpn, Slot};
