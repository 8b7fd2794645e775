//! What processes share: broker messages, the GID table and settings.
//!
//! A process talks to the broker through a [`Client`]. `softverbs run` holds a [`Keeper`] instead.
//! The broker itself builds on [`protocol`] and [`connection`].

#![forbid(unsafe_code)]

mod client;
mod cm;
pub mod connection;
mod error;
mod host;
mod keeper;
mod multicast;
mod patience;
pub mod protocol;
mod rendezvous;
mod settings;

pub use client::{Card, Client, Notice, Welcome};
pub use cm::{CmAction, PortClaim, PortHolder};
pub use error::{Error, Result};
pub use host::{DeviceName, GID_TABLE_LEN, Host, Interface};
pub use keeper::Keeper;
pub use multicast::{Members, MulticastGroup, Reception};
pub use settings::{DeviceSpec, LinkChoice, RunId, Settings};
