//! How IP addresses and ports travel in a request (annex A11).

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::PrivateData;
use super::codec::plain_bits;

/// A table of ports. It has nothing to do with the TCP or UDP sockets that it is named after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    pub fn from_code(code: u64) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib]
            .into_iter()
            .find(|space| *space as u64 == code)
    }
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceId(pub u64);

impl ServiceId {
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | port as u64)
    }

    /// `None` for a service that is not named by an IP port.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        Some((PortSpace::from_code(self.0 >> 16)?, self.0 as u16))
    }
}

plain_bits! {
    ServiceId: |service| service.0, |bits| ServiceId(bits);
}

/// The start of a request's private data. Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const LEN: usize = 36;

    pub fn parse(bytes: &PrivateData<{ Self::LEN }>) -> Option<Self> {
        let ([version, family, port @ ..], addresses) = bytes.0.split_first_chunk::<4>()?;
        let address = |bytes: &[u8; 16]| match (version, family >> 4) {
            (0, 4) => bytes.last_chunk::<4>().map(|octets| IpAddr::from(*octets)),
            (0, 6) => Some(IpAddr::from(*bytes)),
            _ => None,
        };
        let source = SocketAddr::new(address(addresses.first_chunk()?)?, u16::from_be_bytes(*port));
        Some(Self { source, destination: address(addresses.last_chunk()?)? })
    }

    pub fn encode(&self) -> PrivateData<{ Self::LEN }> {
        // Unlike in a GID, an IPv4 address is only padded with zeros.
        let wide = |address| match address {
            IpAddr::V4(address) => Ipv6Addr::from_bits(address.to_bits().into()).octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&wide(self.source.ip()));
        bytes[20..].copy_from_slice(&wide(self.destination));
        PrivateData(bytes)
    }
}
