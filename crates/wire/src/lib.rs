//! RoCEv2 identifiers, packets and CM messages as checked types.

#![forbid(unsafe_code)]

pub mod cm;
mod gid;
mod grh;
mod number;
pub mod packet;

pub use gid::Gid;
pub use grh::Grh;
pub use number::{Mtu, Psn, Qpn, Slot};
