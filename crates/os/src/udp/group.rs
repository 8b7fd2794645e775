//! The sockets that share a port, and which of them gets each datagram.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::io::Errno;
use rustix::net::sockopt;

use super::{BUFFER, attach, bind_to_all, if_supported, knows, open, set};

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

/// Adds a socket to this user's group on `port`, for both IP versions where the kernel has both.
/// Members are numbered in the order in which they join, for as long as none is closed.
pub fn join_group(port: u16) -> io::Result<OwnedFd> {
    let (socket, ipv6) = open_for_both()?;
    sockopt::set_socket_reuseport(&socket, true)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    let mut extras = vec![
        (SOL_UDP, libc::UDP_GRO),
        (IPPROTO_IP, libc::IP_RECVTOS),
        (IPPROTO_IP, libc::IP_RECVTTL),
    ];
    if ipv6 {
        set(&socket, IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, &1)?;
        // Linux's own device sends no UDP checksum.
        extras.push((SOL_UDP, libc::UDP_NO_CHECK6_RX));
        extras.extend([libc::IPV6_RECVHOPLIMIT, libc::IPV6_FLOWINFO].map(|it| (IPPROTO_IPV6, it)));
    } else {
        set(&socket, IPPROTO_IP, libc::IP_PKTINFO, &1)?;
    }
    extras.into_iter().try_for_each(|(level, name)| if_supported(set(&socket, level, name, &1)))?;
    crate::multicast::overhear(&socket, false)?;
    bind_to_all(&socket, ipv6, port)?;
    Ok(socket)
}

/// How many datagrams the socket has had no room for. It wraps. `SO_RXQ_OVFL` would tell only with
/// the next datagram, which may never come.
pub fn overflows(member: impl AsFd) -> Option<u32> {
    const DROPS: usize = 8;
    crate::simulation::ask(|kernel| kernel.overflows()).or_else(|| memory_info(member, DROPS))
}

/// The memory that the datagrams in the socket take, which is at least [`LEAST_OVERHEAD`] more
/// than the length of each.
pub fn queued_memory(member: impl AsFd) -> Option<u32> {
    const RMEM_ALLOC: usize = 0;
    crate::simulation::ask(|kernel| kernel.queued_memory())
        .or_else(|| memory_info(member, RMEM_ALLOC))
}

/// Less than the kernel's `struct sk_buff`.
pub const LEAST_OVERHEAD: usize = 128;

fn memory_info(member: impl AsFd, field: usize) -> Option<u32> {
    let mut memory = [0_u32; 9];
    let (fd, mut len) = (member.as_fd().as_raw_fd(), size_of_val(&memory) as _);
    // SAFETY: `memory` is writable for the `len` bytes that the kernel is told of.
    let status = unsafe {
        libc::getsockopt(fd, SOL_SOCKET, libc::SO_MEMINFO, memory.as_mut_ptr().cast(), &mut len)
    };
    (status == 0).then_some(memory[field])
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
    if_supported(attach(member, libc::SO_ATTACH_FILTER, program))
}

/// Whether [`steer_by_qpn`] has any effect.
pub fn can_steer() -> bool {
    checks_programs(libc::SO_ATTACH_REUSEPORT_CBPF)
}

pub(crate) fn can_filter() -> bool {
    checks_programs(libc::SO_ATTACH_FILTER)
}

/// A kernel that runs programs rejects an empty one, whereas gVisor accepts any and runs none.
fn checks_programs(option: c_int) -> bool {
    let refusal = open(false).ok().and_then(|socket| attach(socket, option, []).err());
    refusal.is_some_and(|error| Errno::from_io_error(&error) == Some(Errno::INVAL))
}

pub(crate) fn can_coalesce() -> bool {
    // Some kernels that have this option cannot report it. One that reports no option of UDP, as
    // gVisor does, accepts them all.
    let accepts = |socket| set(socket, SOL_UDP, libc::UDP_GRO, &1).is_ok();
    open(false).is_ok_and(|socket| knows(&socket, SOL_UDP, libc::UDP_CORK) && accepts(socket))
}
