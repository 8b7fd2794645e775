//! The network header that a UD receive finds before its payload.

use std::net::{IpAddr, Ipv4Addr};

use crate::Gid;

const UDP: u8 = 17;
const IPV4_LEN: usize = 20;
const DONT_FRAGMENT: u16 = 0x4000;

/// An IPv6 header, or 20 unused bytes and an IPv4 header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    pub source: Gid,
    pub destination: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    /// The length of the UDP datagram.
    pub payload_len: u16,
}

impl Grh {
    pub const LEN: usize = 40;

    /// The length of the UDP datagram that carries a UD send of `len` bytes.
    pub fn datagram_len(len: u32, has_immediate: bool) -> u16 {
        const UDP_BTH_DETH_ICRC: u32 = 8 + 12 + 8 + 4;
        (UDP_BTH_DETH_ICRC + 4 * u32::from(has_immediate) + len.next_multiple_of(4)) as u16
    }

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        if let (IpAddr::V4(source), IpAddr::V4(destination)) =
            (self.source.ip(), self.destination.ip())
        {
            let header = &mut bytes[Self::LEN - IPV4_LEN..];
            header[..2].copy_from_slice(&[0x45, self.traffic_class]);
            let total = self.payload_len.wrapping_add(IPV4_LEN as u16);
            header[2..4].copy_from_slice(&total.to_be_bytes());
            header[6..8].copy_from_slice(&DONT_FRAGMENT.to_be_bytes());
            header[8..10].copy_from_slice(&[self.hop_limit, UDP]);
            header[12..16].copy_from_slice(&source.octets());
            header[16..].copy_from_slice(&destination.octets());
            let checksum = checksum(header);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
            bytes[..4].copy_from_slice(&first.to_be_bytes());
            bytes[4..6].copy_from_slice(&self.payload_len.to_be_bytes());
            bytes[6..8].copy_from_slice(&[UDP, self.hop_limit]);
            bytes[8..24].copy_from_slice(&self.source.0);
            bytes[24..].copy_from_slice(&self.destination.0);
        }
        bytes
    }

    /// The unused half may hold anything, so a valid IPv4 header wins over an IPv6 version number.
    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[offset + index])
        }
        let v4 = &bytes[Self::LEN - IPV4_LEN..];
        if v4[0] == 0x45 && checksum(v4) == 0 {
            let gid = |offset| IpAddr::from(Ipv4Addr::from(at::<4>(v4, offset))).into();
            return Some(Self {
                source: gid(12),
                destination: gid(16),
                traffic_class: v4[1],
                flow_label: 0,
                hop_limit: v4[8],
                payload_len: u16::from_be_bytes(at(v4, 2)).wrapping_sub(IPV4_LEN as u16),
            });
        }
        let first = u32::from_be_bytes(at(bytes, 0));
        (first >> 28 == 6).then(|| Self {
            source: Gid(at(bytes, 8)),
            destination: Gid(at(bytes, 24)),
            traffic_class: (first >> 20) as u8,
            flow_label: first & 0xf_ffff,
            hop_limit: bytes[7],
            payload_len: u16::from_be_bytes(at(bytes, 4)),
        })
    }
}

fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    !fold(fold(words.sum())) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grh(source: &str, destination: &str, flow_label: u32) -> Grh {
        let gid = |text: &str| text.parse::<IpAddr>().unwrap().into();
        let (source, destination) = (gid(source), gid(destination));
        Grh { source, destination, traffic_class: 0, flow_label, hop_limit: 64, payload_len: 95 }
    }

    #[test]
    fn an_ipv4_header_fills_the_second_half() {
        let grh = grh("192.168.0.1", "192.168.0.199", 0);
        let expected = [
            0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0,
            199,
        ];
        let mut bytes = grh.encode();
        assert_eq!(bytes[20..], expected);
        bytes[0] = 0x60;
        assert_eq!(Grh::decode(&bytes), Some(grh));
    }

    #[test]
    fn an_ipv6_header_comes_back_whole() {
        let grh = Grh { traffic_class: 0xa5, ..grh("fd00::1", "fd00::2", 0xf_1234) };
        assert_eq!(grh.encode()[..8], [0x6a, 0x5f, 0x12, 0x34, 0, 95, 17, 64]);
        assert_eq!(Grh::decode(&grh.encode()), Some(grh));
        assert_eq!(Grh::decode(&[0; 40]), None);
    }
}
