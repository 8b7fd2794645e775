//! The entry points of libibverbs.
//!
//! # Safety
//! Each function trusts its caller as libibverbs does: a pointer is null, or valid for what the
//! manual page says, and an object is one that we returned and that has not been destroyed.

pub mod ah;
pub mod context;
pub mod cq;
pub mod device_list;
pub mod memory;
mod multicast;
pub mod object;
mod post;
pub mod qp;
mod query;
pub mod srq;
