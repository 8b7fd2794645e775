//! Standing in for a kernel that cannot steer datagrams within a group.
//!
//! The group's first member is then alone on the port. The others are sockets on loopback, to which
//! its reader passes each datagram on, with a trailer that holds what the IP header said.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, SendFlags, sockopt};

use super::message::array;
use super::{Addressing, BUFFER, Received, if_supported, open, set};

/// Where relayed datagrams come from. No other socket of this host can send from RoCEv2's port.
const RELAY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 4791);
const TRAILER_LEN: usize = 44;

/// A member that takes datagrams only from the [`Relay`].
pub fn open_relayed_member() -> io::Result<OwnedFd> {
    let socket = open(false)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    net::connect(&socket, &RELAY)?;
    Ok(socket)
}

/// The sending side of the group's first member.
pub struct Relay {
    /// The first member may serve both IP versions, and then needs addresses in IPv6's form.
    localhost: IpAddr,
    datagram: Vec<u8>,
}

impl Relay {
    /// Prepares `first` for relaying, unless the kernel steers to `second` by itself.
    pub fn if_needed(first: impl AsFd, second: impl AsFd) -> io::Result<Option<Self>> {
        if port_of(second)? == RELAY.port() {
            return Ok(None);
        }
        // Coalesced datagrams would leave no room for the trailer.
        if_supported(set(&first, libc::SOL_UDP, libc::UDP_GRO, &0))?;
        // gVisor tells an IPv4 datagram's destination only by this option, even on an IPv6 socket.
        set(&first, libc::IPPROTO_IP, libc::IP_PKTINFO, &1)?;
        crate::multicast::overhear(&first, true)?;
        sockopt::set_socket_send_buffer_size(&first, BUFFER)?;
        let localhost = match sockopt::socket_domain(&first)? {
            AddressFamily::INET6 => RELAY.ip().to_ipv6_mapped().into(),
            _ => (*RELAY.ip()).into(),
        };
        Ok(Some(Self { localhost, datagram: Vec::new() }))
    }

    /// Passes on what `first` has received. What the kernel refuses counts as lost on the way.
    pub fn pass_on(
        &mut self,
        first: BorrowedFd<'_>,
        received: &Received,
        bytes: &[u8],
        members: &[OwnedFd],
    ) {
        self.datagram.clear();
        self.datagram.extend(bytes);
        append_trailer(&mut self.datagram, received);
        for port in members.iter().flat_map(port_of) {
            let to = SocketAddr::new(self.localhost, port);
            let _ = net::sendto(first, &self.datagram, SendFlags::empty(), &to);
        }
    }
}

fn port_of(socket: impl AsFd) -> io::Result<u16> {
    Ok(SocketAddr::try_from(net::getsockname(socket)?)?.port())
}

fn append_trailer(datagram: &mut Vec<u8>, Received { source_port, way, .. }: &Received) {
    for address in [way.source, way.destination] {
        datagram.extend(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        });
    }
    datagram.extend(way.interface.to_ne_bytes());
    datagram.extend(way.flow_label.to_ne_bytes());
    datagram.extend(source_port.to_ne_bytes());
    datagram.extend([way.traffic_class, way.hop_limit]);
}

#[inline]
pub(super) fn is_from_relay(source: SocketAddr) -> bool {
    source == SocketAddr::V4(RELAY)
}

/// What the first member received, which is the start of `datagram`.
#[cold]
pub(super) fn unwrap(datagram: &[u8]) -> Option<Received> {
    let (bytes, trailer) = datagram.split_last_chunk::<TRAILER_LEN>()?;
    let address = |at| Some(Ipv6Addr::from(array(trailer, at)?).to_canonical());
    let way = Addressing {
        source: address(0)?,
        destination: address(16)?,
        interface: u32::from_ne_bytes(array(trailer, 32)?),
        flow_label: u32::from_ne_bytes(array(trailer, 36)?),
        traffic_class: trailer[42],
        hop_limit: trailer[43],
    };
    let source_port = u16::from_ne_bytes(array(trailer, 40)?);
    Some(Received { len: bytes.len(), segment: bytes.len().max(1), source_port, way })
}
