//! The connection state machines, their ids and event queues.
//!
//! A [`Manager`] is all of one process's connection management: what Linux splits between
//! `ib_cm`, `rdma_cm` and `rdma_ucm`. It does no I/O. The caller passes in the application's calls,
//! arriving messages and the time, and after each carries out [`Manager::outputs`] and notes
//! [`Manager::deadline`]. [`Shared`] does that for many threads.
//!
//! Two invariants hold by construction:
//!
//! - Queueing, fetching, migrating and destroying are each one call on `&mut Manager`, so none can
//!   see another half done, and a call that is refused has changed nothing.
//! - A connection owns all that it needs to retransmit or to sit out timewait, and outlives its id
//!   to do so. Destroying an id therefore never waits for the network.

#![forbid(unsafe_code)]

mod connection;
mod error;
mod event;
mod id;
mod ids;
mod manager;
mod queues;
mod shared;

pub use connection::{ConnectionState, Terms};
pub use error::{Error, Result};
pub use event::{AddrFailure, Event, EventKind, PeerOffer, UnreachableCause};
pub use id::{Id, IdKey, IdOption, IdState, Membership, Options, Port, QpType, Route};
pub use manager::{Arrival, EntryState, Manager, Output, Proposal};
pub use queues::{ChannelKey, Mark, Receipt};
pub use shared::{Handle, Shared, State, Tokens, Wait, World};

/// The Q_Key of every UD QP that the connection manager sets up.
pub const UD_QKEY: u32 = 0x0123_4567;
