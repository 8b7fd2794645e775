//! The nodes of a private cluster: their names and addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const NETWORKS: [u8; 2] = [10, 77];

/// `node1`, `node2` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Node(u8);

impl Node {
    pub const FIRST: Self = Self(1);
    /// Each node knows each other's Ethernet address, so a start takes time quadratic in this.
    pub const MOST: u8 = 128;
    pub const MOST_NICS: u8 = 8;
    pub const PREFIX_LEN: u8 = 24;

    /// The nodes of a cluster that has `count`.
    pub fn all(count: u8) -> impl Iterator<Item = Self> {
        (1..=count).map(Self)
    }

    pub fn number(self) -> u8 {
        self.0
    }

    /// That of its interface `eth<nic>`.
    pub fn address(self, nic: u8) -> Ipv4Addr {
        Ipv4Addr::new(NETWORKS[0], NETWORKS[1], nic, self.0)
    }

    pub fn mac(self, nic: u8) -> [u8; 6] {
        let [a, b, c, d] = self.address(nic).octets();
        [2, 0, a, b, c, d]
    }

    /// What Linux makes of [`Self::mac`]. It is the device's GID 0.
    pub fn link_local(self, nic: u8) -> Ipv6Addr {
        let [a, b, c, d] = self.address(nic).octets();
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, 0xff, 0xfe, b, c, d].into()
    }

    /// The node that would have this address, in a cluster that is large enough.
    pub fn at(address: IpAddr) -> Option<Self> {
        let address = address.to_canonical();
        let [.., nic, number] = wire::Gid::from(address).0;
        let is_its = |node: &Self| address == node.address(nic) || address == node.link_local(nic);
        Self::numbered(number).filter(is_its).filter(|_| nic < Self::MOST_NICS)
    }

    fn numbered(number: u8) -> Option<Self> {
        (1..=Self::MOST).contains(&number).then_some(Self(number))
    }

    /// Finds a node of a cluster that has `count`, by its name or an address.
    pub fn find(text: &str, count: u8) -> Result<Self, String> {
        let found = text.parse().ok().or_else(|| Self::at(text.trim().parse().ok()?));
        found.filter(|node| node.0 <= count).ok_or_else(|| match count {
            0 => format!("there is no node {text:?}, because this is not a `run --nodes`"),
            1 => format!("there is no node {text:?}; the only one is node1"),
            _ => format!("there is no node {text:?}; the nodes are node1 to node{count}"),
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node{}", self.0)
    }
}

impl FromStr for Node {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let number = text.strip_prefix("node").and_then(|number| number.parse().ok());
        number.and_then(Self::numbered).ok_or_else(|| {
            format!("there is no node {text:?}; the names are node1, node2 and so on")
        })
    }
}
