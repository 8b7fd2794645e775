//! Sending datagrams.

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, AddressFamily, SendFlags, sockopt};

use super::message::{Control, array, message, read_message};
use super::sockopt_cache::{SockoptCache, TxOptions};
use super::{
    Addressing, BUFFER, MAX_SEGMENTS, Received, bind_to_all, if_supported, knows, open, set,
};
use crate::fork::Private;

/// A socket that only sends, from a port of its own.
///
/// It is unconnected and never fragments, so the IPv4 IDs of each call's segments count from 0.
pub struct Sender {
    socket: Private<OwnedFd>,
    bound: SocketAddr,
    sockopt_cache: SockoptCache,
    /// Whether the kernel has refused a flow label for want of a lease.
    labels_refused: bool,
}

pub(crate) fn can_segment() -> bool {
    open(false).is_ok_and(|socket| knows(socket, SOL_UDP, libc::UDP_SEGMENT))
}

impl Sender {
    /// It sends from any address of `usual`'s IP version, and from that one a little faster.
    pub fn open(usual: IpAddr) -> io::Result<Self> {
        let ipv6 = usual.is_ipv6();
        let socket = open(ipv6)?;
        if_supported(if ipv6 {
            sockopt::set_ipv6_v6only(&socket, true)?;
            set(&socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_DO)
        } else {
            set(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_DO)
        })?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
        // Nobody reads what strangers send here.
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        if ipv6 || net::bind(&socket, &SocketAddr::new(usual, 0)).is_err() {
            bind_to_all(&socket, ipv6, 0)?;
        }
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok(Self {
            socket: Private::new(socket),
            bound,
            sockopt_cache: SockoptCache::default(),
            labels_refused: false,
        })
    }

    pub fn port(&self) -> u16 {
        self.bound.port()
    }

    /// How many datagrams one [`Self::send`] may make.
    pub fn most_segments(&self) -> usize {
        if knows(&self.socket, SOL_UDP, libc::UDP_SEGMENT) { MAX_SEGMENTS } else { 1 }
    }

    /// Chooses whether this host's own subscribers get what is sent to a multicast group.
    pub fn echo_multicast(&self, on: bool) -> io::Result<()> {
        match sockopt::socket_domain(&self.socket)? {
            AddressFamily::INET6 => Ok(sockopt::set_ipv6_multicast_loop(&self.socket, on)?),
            _ => Ok(sockopt::set_ip_multicast_loop(&self.socket, on)?),
        }
    }

    /// From now on an ICMP error fails the next send, and waits for [`Self::take_icmp_errors`].
    pub fn queue_icmp_errors(&self) -> io::Result<()> {
        if_supported(match sockopt::socket_domain(&self.socket)? {
            AddressFamily::INET6 => set(&self.socket, IPPROTO_IPV6, libc::IPV6_RECVERR, &1),
            _ => set(&self.socket, IPPROTO_IP, libc::IP_RECVERR, &1),
        })
    }

    /// The hosts that datagrams have not reached, and why. The socket holds only a few.
    pub fn take_icmp_errors(&self) -> Vec<(IpAddr, Errno)> {
        let errors = std::iter::from_fn(|| read_message(&self.socket, &mut [], libc::MSG_ERRQUEUE));
        let icmp_error = |(_, to, control, len): (_, Option<SocketAddr>, Control, _)| {
            // `struct sock_extended_err` begins with the errno and its origin.
            let (_, _, data) = control.messages(len).next()?;
            let is_icmp =
                matches!(*data.get(4)?, libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6);
            let errno = c_int::from_ne_bytes(array(data, 0).filter(|_| is_icmp)?);
            Some((to?.ip(), Errno::from_raw_os_error(errno)))
        };
        errors.take(64).filter_map(icmp_error).collect()
    }

    /// Sends `bytes` to `port`, as datagrams of `segment` bytes of which the last may be shorter.
    #[inline]
    pub fn send(
        &mut self,
        way: &Addressing,
        port: u16,
        bytes: &[u8],
        segment: usize,
    ) -> io::Result<()> {
        let datagrams = Received { len: bytes.len(), segment, source_port: self.port(), way: *way };
        if let Some(sent) = crate::simulation::ask(|kernel| kernel.send(&datagrams, bytes)) {
            return sent;
        }
        let segment = if bytes.len() > segment { segment as u16 } else { 0 };
        // No option chooses a source, and multicast has a hop limit of its own.
        let (to, tx_options) = match way.destination {
            IpAddr::V4(to) if way.source == self.bound.ip() && !to.is_multicast() => {
                let Addressing { traffic_class, hop_limit, .. } = *way;
                (Some(SocketAddrV4::new(to, port)), TxOptions { traffic_class, hop_limit, segment })
            }
            _ => (None, TxOptions::default()),
        };
        match (self.sockopt_cache.prepare(&self.socket, tx_options)?, to) {
            (true, Some(to)) => {
                Ok(net::sendto(&self.socket, bytes, SendFlags::empty(), &to).map(drop)?)
            }
            _ if way.source.is_ipv6() && way.flow_label != 0 => {
                self.send_labelled(way, port, bytes, segment)
            }
            _ => self.send_with_ancillary_data(way, port, bytes, segment),
        }
    }

    /// Linux wants a lease for each flow label before 5.3, and since then while any process holds
    /// an exclusive one. A label only spreads flows over paths, and the ICRC leaves it out, so
    /// packets go without it there.
    fn send_labelled(
        &mut self,
        way: &Addressing,
        port: u16,
        bytes: &[u8],
        segment: u16,
    ) -> io::Result<()> {
        if !self.labels_refused {
            match self.send_with_ancillary_data(way, port, bytes, segment) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {}
                sent => return sent,
            }
        }
        self.send_with_ancillary_data(&Addressing { flow_label: 0, ..*way }, port, bytes, segment)?;
        self.labels_refused = true;
        Ok(())
    }

    fn send_with_ancillary_data(
        &self,
        way: &Addressing,
        port: u16,
        bytes: &[u8],
        segment: u16,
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
        if segment != 0 {
            end = control.put(end, SOL_UDP, libc::UDP_SEGMENT, &[&segment.to_ne_bytes()]);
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
