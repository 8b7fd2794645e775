//! UDP sockets for RoCEv2, which move many equal segments in one call.
//!
//! `sendmsg` and `recvmsg` are made as raw system calls, since libc's are cancellation points.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{io, mem};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};

use crate::fork::Private;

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

/// A socket for both IP versions, and `true`, unless the kernel lacks IPv6.
fn open_for_both() -> rustix::io::Result<(OwnedFd, bool)> {
    match open(true) {
        Ok(socket) => sockopt::set_ipv6_v6only(&socket, false).map(|()| (socket, true)),
        Err(Errno::AFNOSUPPORT) => Ok((open(false)?, false)),
        Err(errno) => Err(errno),
    }
}

/// Fails with `EADDRINUSE` if any socket has `port`, even one that would share it.
pub fn check_unused(port: u16) -> io::Result<()> {
    let (socket, ipv6) = open_for_both()?;
    Ok(bind_to_all(&socket, ipv6, port)?)
}

/// What a member of a group may ask for as its receive buffer, as far as `net.core.rmem_max` allows.
pub fn receive_buffer_limit() -> io::Result<usize> {
    let socket = open(false)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    // The kernel doubles it, for its own bookkeeping.
    Ok(sockopt::socket_recv_buffer_size(&socket)? / 2)
}

fn bind_to_all(socket: &OwnedFd, ipv6: bool, port: u16) -> rustix::io::Result<()> {
    let any: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    net::bind(socket, &SocketAddr::new(any, port))
}

pub(crate) fn set<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (fd, value) = (socket.as_fd().as_raw_fd(), std::ptr::from_ref(value).cast());
    // SAFETY: the value is as long as we say, and is only read.
    match unsafe { libc::setsockopt(fd, level, name, value, size_of::<T>() as _) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Adds a socket to this user's group on `port`, for both IP versions where the kernel has both.
/// Members are numbered in the order in which they join, for as long as none is closed.
pub fn join_group(port: u16) -> io::Result<OwnedFd> {
    let (socket, ipv6) = open_for_both()?;
    sockopt::set_socket_reuseport(&socket, true)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    report_marks(&socket, true)?;
    let mut options = vec![(SOL_UDP, libc::UDP_GRO)];
    if ipv6 {
        // Linux's own device sends no UDP checksum.
        options.push((SOL_UDP, libc::UDP_NO_CHECK6_RX));
        let wanted = [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVHOPLIMIT, libc::IPV6_FLOWINFO];
        options.extend(wanted.map(|name| (IPPROTO_IPV6, name)));
    } else {
        options.push((IPPROTO_IP, libc::IP_PKTINFO));
    }
    options.into_iter().try_for_each(|(level, name)| set(&socket, level, name, &1))?;
    crate::multicast::overhear(&socket, false)?;
    bind_to_all(&socket, ipv6, port)?;
    Ok(socket)
}

/// Chooses whether a member reports each IPv4 datagram's traffic class and hop limit, which makes a
/// receive some 100 ns slower.
pub fn report_marks(member: impl AsFd, on: bool) -> io::Result<()> {
    [libc::IP_RECVTOS, libc::IP_RECVTTL]
        .into_iter()
        .try_for_each(|name| set(&member, IPPROTO_IP, name, &c_int::from(on)))
}

/// Has the group give each datagram to the member whose number is the destination QPN shifted
/// right by `shift`. A runt goes to member 0, and one for a missing member to any.
pub fn steer_by_qpn(member: impl AsFd, shift: u32) -> io::Result<()> {
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_LD, BPF_RET, BPF_RSH, BPF_W};
    let program = [
        (BPF_LD | BPF_W | BPF_ABS, 0, 4),
        (BPF_ALU | BPF_AND, 0, 0xff_ffff),
        (BPF_ALU | BPF_RSH, 0, shift),
        (BPF_RET | BPF_A, 0, 0),
    ];
    attach(member, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}

/// Has the kernel empty each datagram that did not come through the loopback device, or stops that.
/// Unlike its source address, the way that a datagram came cannot be forged.
pub fn empty_foreign_datagrams(member: impl AsFd, on: bool) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    const UDP_HEADER: u32 = 8;
    if !on {
        // This fails only if there is no filter.
        return set(member, SOL_SOCKET, libc::SO_DETACH_FILTER, &0).or(Ok(()));
    }
    let program = [
        (BPF_LD | BPF_W | BPF_ABS, 0, (libc::SKF_AD_OFF + libc::SKF_AD_HATYPE) as u32),
        (BPF_JMP | BPF_JEQ, 1, libc::ARPHRD_LOOPBACK.into()),
        (BPF_RET, 0, UDP_HEADER),
        (BPF_RET, 0, u32::MAX),
    ];
    attach(member, libc::SO_ATTACH_FILTER, program)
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
    set(socket, SOL_SOCKET, option, &program)
}

/// Ancillary data, aligned for its headers.
#[repr(C, align(8))]
struct Control([u8; 192]);

const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

impl Control {
    /// Writes a message at `at`, and returns where the next goes.
    fn put(&mut self, at: usize, level: c_int, name: c_int, parts: &[&[u8]]) -> usize {
        let mut end = at + CONTROL_HEADER;
        for part in parts {
            self.0[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        self.0[at..][..8].copy_from_slice(&(end - at).to_ne_bytes());
        self.0[at + 8..][..4].copy_from_slice(&level.to_ne_bytes());
        self.0[at + 12..][..4].copy_from_slice(&name.to_ne_bytes());
        end.next_multiple_of(8)
    }

    fn messages(&self, len: usize) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.0[..len];
        std::iter::from_fn(move || {
            let (len, level, name) = (array(rest, 0)?, array(rest, 8)?, array(rest, 12)?);
            let len = usize::from_ne_bytes(len);
            let data = rest.get(CONTROL_HEADER..len)?;
            rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
            Some((c_int::from_ne_bytes(level), c_int::from_ne_bytes(name), data))
        })
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// A socket that only sends, from a port of its own.
///
/// It is unconnected and never fragments, so the IPv4 IDs of each call's segments count from 0.
pub struct Sender {
    socket: Private<OwnedFd>,
    bound: SocketAddr,
}

impl Sender {
    /// It sends from any address of `usual`'s IP version, and from that one a little faster.
    pub fn open(usual: IpAddr) -> io::Result<Self> {
        let ipv6 = usual.is_ipv6();
        let socket = open(ipv6)?;
        if ipv6 {
            sockopt::set_ipv6_v6only(&socket, true)?;
            set(&socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_DO)?;
        } else {
            set(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_DO)?;
        }
        sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
        // Nobody reads what strangers send here.
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        if ipv6 || net::bind(&socket, &SocketAddr::new(usual, 0)).is_err() {
            bind_to_all(&socket, ipv6, 0)?;
        }
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok(Self { socket: Private::new(socket), bound })
    }

    pub fn port(&self) -> u16 {
        self.bound.port()
    }

    /// Chooses whether this host's own subscribers get what is sent to a multicast group.
    pub fn echo_multicast(&self, on: bool) -> io::Result<()> {
        match sockopt::socket_domain(&self.socket)? {
            AddressFamily::INET6 => Ok(sockopt::set_ipv6_multicast_loop(&self.socket, on)?),
            _ => Ok(sockopt::set_ip_multicast_loop(&self.socket, on)?),
        }
    }

    /// From now on an ICMP error fails the next send, and waits for [`Self::take_bounces`].
    pub fn keep_bounces(&self) -> io::Result<()> {
        match sockopt::socket_domain(&self.socket)? {
            AddressFamily::INET6 => set(&self.socket, IPPROTO_IPV6, libc::IPV6_RECVERR, &1),
            _ => set(&self.socket, IPPROTO_IP, libc::IP_RECVERR, &1),
        }
    }

    /// The hosts that datagrams have not reached, and why. The socket holds only a few.
    pub fn take_bounces(&self) -> Vec<(IpAddr, Errno)> {
        let errors = std::iter::from_fn(|| read_message(&self.socket, &mut [], libc::MSG_ERRQUEUE));
        let bounce = |(_, to, control, len): (_, Option<SocketAddr>, Control, _)| {
            // `struct sock_extended_err` begins with the errno and its origin.
            let (_, _, data) = control.messages(len).next()?;
            let is_icmp =
                matches!(*data.get(4)?, libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6);
            let errno = c_int::from_ne_bytes(array(data, 0).filter(|_| is_icmp)?);
            Some((to?.ip(), Errno::from_raw_os_error(errno)))
        };
        errors.take(64).filter_map(bounce).collect()
    }

    /// Sends `bytes` to `port`, as datagrams of `segment` bytes of which the last may be shorter.
    pub fn send(
        &self,
        way: &Addressing,
        port: u16,
        bytes: &[u8],
        segment: usize,
    ) -> io::Result<()> {
        let int = |value: u8| c_int::from(value).to_ne_bytes();
        let mut control = Control([0; _]);
        let (level, class, hops, mut end);
        match way.source {
            IpAddr::V4(source) => {
                (level, class, hops) = (IPPROTO_IP, libc::IP_TOS, libc::IP_TTL);
                let scope = if way.destination.is_multicast() { way.interface } else { 0 };
                let parts: [&[u8]; 3] = [&scope.to_ne_bytes(), &source.octets(), &[0; 4]];
                end = match scope == 0 && way.source == self.bound.ip() {
                    true => 0,
                    false => control.put(0, level, libc::IP_PKTINFO, &parts),
                };
            }
            IpAddr::V6(source) => {
                (level, class, hops) = (IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT);
                let is_scoped = source.is_unicast_link_local() || way.destination.is_multicast();
                let scope = if is_scoped { way.interface } else { 0 };
                end = control.put(
                    0,
                    level,
                    libc::IPV6_PKTINFO,
                    &[&source.octets(), &scope.to_ne_bytes()],
                );
                if way.flow_label != 0 {
                    let label = (way.flow_label & 0xf_ffff).to_be_bytes();
                    end = control.put(end, level, libc::IPV6_FLOWINFO, &[&label]);
                }
            }
        }
        for (name, value) in [(class, way.traffic_class), (hops, way.hop_limit)] {
            if value != 0 {
                end = control.put(end, level, name, &[&int(value)]);
            }
        }
        if bytes.len() > segment {
            end = control.put(end, SOL_UDP, libc::UDP_SEGMENT, &[&(segment as u16).to_ne_bytes()]);
        }
        let to = way.socket_address(way.destination, port).as_any();
        let mut data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let message =
            message(to.as_ptr().cast_mut().cast(), to.addr_len(), &mut data, &mut control, end);
        // SAFETY: all that the message points to is alive, and is only read.
        let sent =
            unsafe { libc::syscall(libc::SYS_sendmsg, self.socket.as_raw_fd(), &message, 0) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

fn message(
    address: *mut libc::c_void,
    address_len: u32,
    data: &mut libc::iovec,
    control: &mut Control,
    control_len: usize,
) -> libc::msghdr {
    libc::msghdr {
        msg_name: address,
        msg_namelen: address_len,
        msg_iov: data,
        msg_iovlen: 1,
        msg_control: std::ptr::from_mut(control).cast(),
        msg_controllen: control_len,
        msg_flags: 0,
    }
}

/// Datagrams of one sender, which lie one after the other in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub len: usize,
    /// The length of each but the last. It is never zero.
    pub segment: usize,
    pub source_port: u16,
    pub way: Addressing,
}

/// The length, the address, and the ancillary data with its length. It does not wait.
#[inline(always)]
fn read_message(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: c_int,
) -> Option<(usize, Option<SocketAddr>, Control, usize)> {
    // SAFETY: all-zero is a valid socket address.
    let mut from: libc::sockaddr_in6 = unsafe { mem::zeroed() };
    let mut control = Control([0; _]);
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let (from_len, room) = (size_of_val(&from) as u32, size_of::<Control>());
    let mut message = message((&raw mut from).cast(), from_len, &mut data, &mut control, room);
    let (fd, flags) = (socket.as_fd().as_raw_fd(), flags | libc::MSG_DONTWAIT);
    // SAFETY: all that the message points to is alive, writable and as long as it says.
    let len = unsafe { libc::syscall(libc::SYS_recvmsg, fd, &mut message, flags) };
    let len = usize::try_from(len).ok()?;
    // SAFETY: the kernel wrote an address of that length.
    let read = || unsafe { SocketAddrAny::read((&raw const from).cast(), message.msg_namelen) };
    let from = (message.msg_namelen > 0).then(read).and_then(|from| from.try_into().ok());
    Some((len, from, control, message.msg_controllen))
}

/// Takes what waits next on a member of the group, if anything does. `buffer` should hold 64 KiB.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Option<Received> {
    let (len, Some(from), control, control_len) = read_message(socket, buffer, 0)? else {
        return None;
    };
    let (source, destination) = (from.ip().to_canonical(), Ipv6Addr::UNSPECIFIED.into());
    let way = Addressing {
        source,
        destination,
        interface: 0,
        traffic_class: 0,
        hop_limit: 0,
        flow_label: 0,
    };
    let mut received = Received { len, segment: len.max(1), source_port: from.port(), way };
    for (level, name, data) in control.messages(control_len) {
        received.learn(level, name, data);
    }
    Some(received)
}

impl Received {
    fn learn(&mut self, level: c_int, name: c_int, data: &[u8]) -> Option<()> {
        let (way, int) = (&mut self.way, |at| array(data, at).map(u32::from_ne_bytes));
        match (level, name) {
            (SOL_UDP, libc::UDP_GRO) => self.segment = (int(0)? as usize).max(1),
            (IPPROTO_IP, libc::IP_PKTINFO) => {
                (way.interface, way.destination) = (int(0)?, array::<4>(data, 8)?.into());
            }
            (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                (way.destination, way.interface) =
                    (Ipv6Addr::from(array(data, 0)?).to_canonical(), int(16)?);
            }
            (IPPROTO_IP, libc::IP_TOS) => way.traffic_class = *data.first()?,
            (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                way.hop_limit = int(0)? as u8
            }
            (IPPROTO_IPV6, libc::IPV6_FLOWINFO) => {
                let info = u32::from_be(int(0)?);
                (way.traffic_class, way.flow_label) = ((info >> 20) as u8, info & 0xf_ffff);
            }
            _ => {}
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn segments_reach_the_member_of_their_qpn_with_their_header() {
        let first = join_group(0).unwrap();
        let port = SocketAddr::try_from(net::getsockname(&first).unwrap()).unwrap().port();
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
        let sender = Sender::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        for (number, member) in members.iter().enumerate() {
            let segment = [0, 0, 0, 0, 0xff, 0, number as u8, 7, 1, 2];
            let bytes = &segment.repeat(3)[..28];
            sender.send(&way, port, bytes, segment.len()).unwrap();

            let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
            assert_eq!(poll(&mut [PollFd::new(member, PollFlags::IN)], Some(&patience)), Ok(1));
            let mut buffer = [0; 64];
            let got = receive(member, &mut buffer).unwrap();
            assert_eq!((&buffer[..got.len], got.segment), (bytes, segment.len()));
            assert_eq!((got.way, got.source_port), (way, sender.port()));
            assert!(members.iter().all(|member| receive(member, &mut buffer).is_none()));
        }
    }
}
