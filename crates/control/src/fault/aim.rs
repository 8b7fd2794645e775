//! Narrowing a fault to a node, a device or a peer.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;

use arrayvec::ArrayString;

use super::Fault;
use super::spec::parse_address;
use crate::settings::MAX_NAME_LEN;
use crate::{DeviceName, Node};

/// What is `None` does not narrow the fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aim {
    /// Counts a run's processes on each host, in the order of their first call.
    pub process: Option<NonZeroU32>,
    pub node: Option<Node>,
    /// In lower case.
    pub device: Option<ArrayString<MAX_NAME_LEN>>,
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Node(Node),
    Address(IpAddr),
}

impl Peer {
    fn includes(self, other: Self) -> bool {
        match (self, other) {
            (Self::Node(node), Self::Address(address)) => Node::at(address) == Some(node),
            _ => self == other,
        }
    }
}

impl Aim {
    /// Takes what follows the fault and its time: lower-case items between commas.
    pub(super) fn parse(items: &str, fault: Fault) -> Result<Self, String> {
        let mut aim = Self::default();
        for item in items.split(',').filter(|item| !item.is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            let was_given = match key {
                "process" => {
                    let number = value.parse().map_err(|_| "processes count from 1")?;
                    aim.process.replace(number).is_some()
                }
                "node" => aim.node.replace(value.parse()?).is_some(),
                "device" if fault.can_aim_at_device() => {
                    let name = ArrayString::from(value).ok().filter(|name| !name.is_empty());
                    aim.device.replace(name.ok_or("expected the name of a device")?).is_some()
                }
                "peer" if fault.can_aim_at_peer() => {
                    let peer = value.parse().map(Peer::Node);
                    let peer = peer.or_else(|_| parse_address(value).map(Peer::Address));
                    let peer = peer.map_err(|_| "a peer is a node or a unicast IP address")?;
                    aim.peer.replace(peer).is_some()
                }
                "device" | "peer" => return Err(format!("{fault} cannot be aimed at a {key}")),
                _ => {
                    return Err("only process=, node=, device= and peer= may follow a comma; \
                                give each fault by itself"
                        .into());
                }
            };
            if was_given {
                return Err(format!("{key}= is given twice; give a fault for each"));
            }
        }
        Ok(aim)
    }

    /// Whether it takes in every device and peer that `other` does.
    pub fn covers_paths_of(&self, other: &Self) -> bool {
        self.device.is_none_or(|device| Some(device) == other.device)
            && self.peer.is_none_or(|peer| other.peer.is_some_and(|it| peer.includes(it)))
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.process.is_none_or(|process| Some(process) == other.process)
            && self.includes_node(other.node)
            && self.covers_paths_of(other)
    }

    pub fn includes_node(&self, node: Option<Node>) -> bool {
        self.node.is_none() || self.node == node
    }

    pub fn includes_device(&self, name: &str) -> bool {
        self.device.is_none_or(|device| device.eq_ignore_ascii_case(name))
    }

    /// `devices` are the process's.
    pub fn includes_interface(&self, devices: &[DeviceName], index: u32) -> bool {
        self.device.is_none()
            || devices.iter().any(|it| it.interface == index && self.includes_device(&it.name))
    }

    pub fn includes_peer(&self, address: IpAddr) -> bool {
        self.peer.is_none_or(|peer| peer.includes(Peer::Address(address.to_canonical())))
    }

    /// Whether it leaves out some of a process's traffic.
    pub fn narrows_paths(&self) -> bool {
        self.device.is_some() || self.peer.is_some()
    }
}

/// With a comma before each item.
impl fmt::Display for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.process.iter().try_for_each(|number| write!(f, ",process={number}"))?;
        self.node.iter().try_for_each(|node| write!(f, ",node={node}"))?;
        self.device.iter().try_for_each(|device| write!(f, ",device={device}"))?;
        match self.peer {
            Some(Peer::Node(node)) => write!(f, ",peer={node}"),
            Some(Peer::Address(address)) => write!(f, ",peer={address}"),
            None => Ok(()),
        }
    }
}
