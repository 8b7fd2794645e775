//! The entry points of librdmacm.
//!
//! Those that can wait for an event, as any call on a synchronous id can, are `C-unwind` and do
//! their waiting outside [`call`](crate::edge::call), so that the thread can be cancelled there.
//!
//! # Safety
//! Each function trusts its caller as librdmacm does: a pointer is null, or valid for what the
//! manual page says, and an object is one that we returned and that has not been destroyed.

mod address;
mod addrinfo;
mod channel;
mod connect;
mod devices;
mod endpoint;
mod event;
mod id;
mod lookup;
mod multicast;
mod poison;
mod queues;
mod sockaddr;
