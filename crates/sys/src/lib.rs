//! The types and constants of rdma-core's headers, under their C names and at release 65's layout.
//!
//! C enums are integers, because a caller may pass any value. An anonymous C union appears as its
//! first or largest member. Every type's `Default` is all zeros.

#![allow(non_camel_case_types, non_snake_case)]

#[macro_use]
mod declare;
#[cfg(test)]
mod header_check;

mod cm;
mod constants;
mod device;
mod extended;
mod queue;

pub use cm::*;
pub use constants::*;
pub use device::*;
pub use extended::*;
pub use queue::*;
