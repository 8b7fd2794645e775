//! UDP sockets for RoCEv2, which move many equal segments in one call.
//!
//! `sendmsg` and `recvmsg` are made as raw system calls, since libc's are cancellation points.

mod group;
mod message;
mod receive;
mod relay;
mod sender;
mod sockopt_cache;

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

pub use self::group::{
    LEAST_OVERHEAD, can_steer, check_unused, empty_foreign_datagrams, join_group, overflows,
    queued_memory, receive_buffer_limit, steer_by_qpn,
};
pub(crate) use self::group::{can_coalesce, can_filter};
pub use self::receive::{Received, receive};
pub use self::relay::{Relay, open_relayed_member};
pub use self::sender::Sender;
pub(crate) use self::sender::can_segment;

/// The most that one call moves: an IPv4 datagram's payload, and what older kernels segment.
pub const MAX_BYTES: usize = 65_507;
pub const MAX_SEGMENTS: usize = 64;
/// The kernel lowers this to `net.core.rmem_max` or `wmem_max`.
const BUFFER: usize = 8 << 20;

/// The IP header of a datagram, as far as sockets can choose or see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressing {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The scope of link-local and multicast addresses.
    pub interface: u32,
    pub traffic_class: u8,
    /// When sending, 0 leaves it to the route.
    pub hop_limit: u8,
    pub flow_label: u32,
}

impl Addressing {
    /// Whether the ECN field says that a switch on the way was congested.
    #[inline]
    pub fn has_met_congestion(&self) -> bool {
        self.traffic_class & 3 == 3
    }

    pub fn with_congestion_mark(self) -> Self {
        Self { traffic_class: self.traffic_class | 3, ..self }
    }

    fn socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.interface).into()
            }
            _ => SocketAddr::new(ip, port),
        }
    }

    /// Asks the kernel whether it could send this way, without sending.
    pub fn check(&self) -> io::Result<()> {
        let socket = open(self.source.is_ipv6())?;
        net::bind(&socket, &self.socket_address(self.source, 0))?;
        Ok(net::connect(&socket, &self.socket_address(self.destination, 1))?)
    }
}

pub(crate) fn open(ipv6: bool) -> rustix::io::Result<OwnedFd> {
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

fn bind_to_all(socket: &OwnedFd, ipv6: bool, port: u16) -> rustix::io::Result<()> {
    let any: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    net::bind(socket, &SocketAddr::new(any, port))
}

pub(crate) fn set<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (fd, value) = (socket.as_fd().as_raw_fd(), ptr::from_ref(value).cast());
    // SAFETY: the value is as long as we say, and is only read.
    match unsafe { libc::setsockopt(fd, level, name, value, size_of::<T>() as _) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether the kernel has an option. Setting it would not tell, since gVisor accepts and ignores
/// those that it lacks.
pub(crate) fn knows(socket: impl AsFd, level: c_int, name: c_int) -> bool {
    let (fd, mut value, mut len) = (socket.as_fd().as_raw_fd(), 0, size_of::<c_int>() as _);
    // SAFETY: `value` is writable for the `len` bytes that the kernel is told of.
    unsafe {
        libc::getsockopt(fd, level, name, ptr::from_mut::<c_int>(&mut value).cast(), &mut len) == 0
    }
}

/// Overlooks the kernel's lack of an option that we can do without, or a sandbox's refusal.
pub(crate) fn if_supported(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOPROTOOPT | Errno::OPNOTSUPP | Errno::PERM) => Ok(()),
        _ => Err(error),
    })
}

/// Each instruction is its code, how many to skip if it is a test that holds, and its operand.
pub(crate) fn attach<const N: usize>(
    socket: impl AsFd,
    option: c_int,
    program: [(u32, u8, u32); N],
) -> io::Result<()> {
    let mut program =
        program.map(|(code, jt, k)| libc::sock_filter { code: code as u16, jt, jf: 0, k });
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    set(socket, libc::SOL_SOCKET, option, &program)
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn port_of(socket: &OwnedFd) -> u16 {
        SocketAddr::try_from(net::getsockname(socket).unwrap()).unwrap().port()
    }

    fn wait_and_receive(member: &OwnedFd, buffer: &mut [u8]) -> Received {
        let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(member, PollFlags::IN)], Some(&patience)), Ok(1));
        receive(member, buffer).unwrap()
    }

    #[test]
    fn a_run_of_like_calls_leaves_no_trace_on_the_next() {
        let member = join_group(0).unwrap();
        let mut sender = Sender::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        let route_hops = net::sockopt::ip_ttl(&member).unwrap() as u8;
        // The source's last byte, the traffic class, the hop limit and the segment.
        let calls =
            [(1, 0x68, 9, 10), (1, 0, 0, 28), (1, 0x20, 0, 12), (1, 0, 7, 28), (2, 0, 0, 28)];
        let pairs = calls.iter().flat_map(|first| calls.iter().flat_map(move |next| [first, next]));
        for &(source, traffic_class, hop_limit, segment) in pairs {
            let way = Addressing {
                source: [127, 0, 0, source].into(),
                destination: [127, 0, 0, 3].into(),
                interface: 1,
                traffic_class,
                hop_limit,
                flow_label: 0,
            };
            let hop_limit = if hop_limit == 0 { route_hops } else { hop_limit };
            for _ in 0..sockopt_cache::CACHES_AFTER + 2 {
                sender.send(&way, port_of(&member), &[5; 28], segment).unwrap();
                let got = wait_and_receive(&member, &mut [0; 64]);
                assert_eq!((got.len, got.segment), (28, segment));
                assert_eq!(got.way, Addressing { hop_limit, ..way });
            }
        }
    }

    #[test]
    fn segments_reach_the_member_of_their_qpn_with_their_header() {
        let first = join_group(0).unwrap();
        let port = port_of(&first);
        let members = [first, join_group(port).unwrap(), join_group(port).unwrap()];
        steer_by_qpn(&members[0], 8).unwrap();

        let (source, destination) = ([127, 0, 0, 2].into(), [127, 0, 0, 3].into());
        let way = Addressing {
            source,
            destination,
            interface: 1,
            traffic_class: 0x68,
            hop_limit: 9,
            flow_label: 0,
        };
        let mut sender = Sender::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        for (number, member) in members.iter().enumerate() {
            let segment = [0, 0, 0, 0, 0xff, 0, number as u8, 7, 1, 2];
            let bytes = &segment.repeat(3)[..28];
            sender.send(&way, port, bytes, segment.len()).unwrap();

            let mut buffer = [0; 64];
            let got = wait_and_receive(member, &mut buffer);
            assert_eq!((&buffer[..got.len], got.segment), (bytes, segment.len()));
            assert_eq!((got.way, got.source_port), (way, sender.port()));
            assert!(members.iter().all(|member| receive(member, &mut buffer).is_none()));
        }
    }
}
