//! The entry points of libibverbs.
//!
//! # Safety
//! Each function trusts its caller as libibverbs does: a pointer is null, or valid for what the
//! manual page says, and an object is one that we returned and that has not been destroyed.

pub mod ah;
mod async_event;
mod buffer;
mod builders;
pub mod context;
pub mod cq;
mod cq_ex;
pub mod device_list;
mod device_memory;
pub mod domain;
mod memory;
mod multicast;
pub mod object;
mod post;
pub mod qp;
pub mod qp_create;
mod query;
pub mod srq;
mod wc;
mod window;

pub use query::DEVICE_CAPABILITIES;
