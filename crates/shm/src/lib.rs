//! The link between processes on one host: rings, direct copies and wake-ups.
//!
//! Each process has an [`Endpoint`]: a doorbell that all its peers ring, and the grants that they
//! read. Each pair of processes has a [`Link`]: a request ring and a response ring each way.
//! Everything that is read from shared memory is input, and is checked.
//!
//! With `--cfg loom` only the lock-free parts are built, for the model checker.

#![forbid(unsafe_code)]

pub mod doorbell;
pub mod ring;

#[cfg(loom)]
use {
    loom::sync::atomic,
    stand_ins::{Backoff, barrier},
};
#[cfg(not(loom))]
use {os::barrier, os::lock::Backoff, std::sync::atomic};

#[cfg(not(loom))]
pub use self::{
    descriptor::Revoked,
    endpoint::{Endpoint, Introduction},
    express::{Room, WholeSend},
    grants::{Grant, Grants},
    link::{Link, RING_SLOTS},
    message::{Acknowledged, ConnHeader, Epoch, PathTag, Payload, RequestResult, UdHeader},
    offer::Offer,
    receiver::{Receiver, Responses, Urgency},
    record::{HeaderTemplate, Incoming},
    sender::Sender,
    sharing::{Offered, TakenOffer},
};

#[cfg_attr(loom, allow(dead_code))]
mod descriptor;
#[cfg(not(loom))]
mod direct;
#[cfg(not(loom))]
mod endpoint;
#[cfg(not(loom))]
mod express;
#[cfg(not(loom))]
mod grants;
#[cfg(not(loom))]
mod link;
#[cfg(not(loom))]
mod message;
#[cfg(all(loom, test))]
mod model;
#[cfg_attr(loom, allow(dead_code))]
mod offer;
#[cfg(not(loom))]
mod receiver;
#[cfg(not(loom))]
mod record;
#[cfg(not(loom))]
mod sender;
#[cfg(not(loom))]
mod sharing;
#[cfg(not(loom))]
mod shortcut;
#[cfg(loom)]
#[path = "../../os/tests/models/stand_ins.rs"]
mod stand_ins;
