//! What processes share: broker messages, the GID table, records, faults and settings.
//!
//! A process talks to the broker through a [`Client`]. `softverbs run` holds a [`RunMonitor`] instead.
//! The broker itself builds on [`protocol`] and [`connection`].

#![forbid(unsafe_code)]

mod added_devices;
pub mod agent;
mod chaos;
mod client;
mod cm;
pub mod connection;
pub mod duration;
mod enclosing;
mod error;
mod fault;
mod finding;
mod host;
mod member;
mod monitor;
mod multicast;
mod node;
mod owner;
mod profile;
pub mod protocol;
pub mod records;
mod rendezvous;
mod settings;
mod spares;
pub mod stats;
pub mod tap;
mod timeout;
pub mod trace;
mod users;

pub use added_devices::AddedDevices;
pub use chaos::{ChaosKind, ChaosKinds};
pub use client::{Client, Notice, PeerInfo, Welcome};
pub use cm::{CmAction, PortClaim, PortHolder};
pub use enclosing::{Published, outermost_run};
pub use error::{Error, Result};
pub use fault::{
    ActiveFaults, Aim, FAULT_FORMS, FallibleCall, Fault, FaultSpec, GidChoice, Injection, Limit,
    Moment, PacketFault, Peer, Scope, When,
};
pub use finding::{Finding, FindingKind, Frame};
pub use host::{DeviceName, GID_TABLE_LEN, GidEntry, Host, Interface, Stamp};
pub use member::{Effect, Member, MemberKey, Profile, Role};
pub use monitor::{RunEvent, RunMonitor};
pub use multicast::{Members, MulticastGroup, Reception};
pub use node::Node;
pub use owner::{Name, Owner, status_of};
pub use profile::{DeviceProfile, GidKind};
pub use queue::Rule;
pub use settings::{DeviceSpec, LinkChoice, RunId, Settings, parse_list};

/// The one of `choices` that the user means, whatever its case, spaces, `-` and `_`.
pub fn choose<T: Copy>(
    text: &str,
    choices: &[T],
    name: fn(T) -> &'static str,
) -> Result<T, String> {
    let letters = |text: &str| {
        text.to_lowercase().replace(|c: char| c.is_whitespace() || "-_".contains(c), "")
    };
    let found = choices.iter().copied().find(|choice| letters(name(*choice)) == letters(text));
    found.ok_or_else(|| {
        let names: Vec<_> = choices.iter().copied().map(name).collect();
        format!("expected one of: {}", names.join(", "))
    })
}

/// Follows any mention of a wrong ICRC, which covers addresses and ports.
pub const NAT_ADVICE: &str = "; NAT or a port mapping between the hosts spoils every ICRC";
