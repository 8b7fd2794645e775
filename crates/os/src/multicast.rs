//! Receiving IP multicast.
//!
//! The sockets on the RoCEv2 port outlive their processes, so they join no group. A socket that
//! dies with its process does that, and they overhear what it brings to the host.

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, sockopt};

use crate::fork::Private;
use crate::udp;

/// While it exists, an interface takes in a group's packets, and tells the network so by IGMP or MLD.
pub struct Subscription {
    _socket: Private<OwnedFd>,
}

impl Subscription {
    /// `port` must be open already, in this user's group of sockets.
    pub fn new(group: IpAddr, port: u16, interface: u32) -> io::Result<Self> {
        let socket = udp::open(group.is_ipv6())?;
        match group {
            IpAddr::V4(group) => {
                // When just one socket wants an IPv4 datagram, recent kernels steer it within that
                // socket's reuseport group as if it were unicast, and so to some other member. This
                // socket is a second taker, in a group of its own, and throws its copy away.
                // Without a filter, the copies are lost once its buffer is full.
                let discard = [(libc::BPF_RET, 0, 0)];
                udp::if_supported(udp::attach(&socket, libc::SO_ATTACH_FILTER, discard))?;
                sockopt::set_socket_reuseport(&socket, true)?;
                rustix::net::bind(&socket, &SocketAddrV4::new(group, port))?;
                let any = Ipv4Addr::UNSPECIFIED;
                sockopt::set_ip_add_membership_with_ifindex(&socket, &group, &any, interface)?
            }
            IpAddr::V6(group) => sockopt::set_ipv6_add_membership(&socket, &group, interface)?,
        }
        Ok(Self { _socket: Private::new(socket) })
    }
}

/// Chooses whether a socket gets its port's packets for every group that the host subscribes to.
/// Before Linux 4.20 it gets those for IPv6 groups in any case.
pub fn overhear(socket: impl AsFd, on: bool) -> io::Result<()> {
    let set = |level, name| udp::if_supported(udp::set(&socket, level, name, &c_int::from(on)));
    if sockopt::socket_domain(&socket)? == AddressFamily::INET6 {
        set(libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL)?;
    }
    set(libc::IPPROTO_IP, libc::IP_MULTICAST_ALL)
}

/// True also of a kernel without IPv6.
pub(crate) fn can_ignore_ipv6_groups() -> bool {
    let knows = |socket| udp::knows(socket, libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL);
    udp::open(true).ok().is_none_or(knows)
}
