//! Building a network in a namespace of our own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use libc::{IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO};
use libc::{IFLA_MASTER, IFLA_MTU, IFLA_NET_NS_PID};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkBuffer};
use rustix::io::retry_on_intr;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;

use super::{NETLINK_HEADER, open, word};

const VETH_INFO_PEER: u16 = 1;
const INET: u8 = libc::AF_INET as u8;
const INET6: u8 = libc::AF_INET6 as u8;

/// The end of a veth that is made in another namespace.
pub struct FarEnd<'a> {
    /// A process of that namespace.
    pub pid: Pid,
    pub name: &'a str,
    pub mac: [u8; 6],
}

/// Changes the network namespace in which it was opened. Interfaces are given by index.
pub struct Configurator(OwnedFd);

impl Configurator {
    pub fn open() -> io::Result<Self> {
        Ok(Self(open()?))
    }

    pub fn add_bridge(&self, index: u32) -> io::Result<()> {
        let kind = attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "bridge"));
        self.ask(libc::RTM_NEWLINK, &[link_header(index, true), kind])
    }

    /// Its near end is up, and a port of `bridge`.
    pub fn add_veth(&self, index: u32, bridge: u32, mtu: u32, far: FarEnd) -> io::Result<()> {
        let mtu = attribute(IFLA_MTU, mtu.to_ne_bytes());
        let far = [
            link_header(0, false),
            attribute(IFLA_IFNAME, format!("{}\0", far.name)),
            attribute(IFLA_ADDRESS, far.mac),
            attribute(IFLA_NET_NS_PID, far.pid.as_raw_pid().to_ne_bytes()),
            mtu.clone(),
        ];
        let data = attribute(IFLA_INFO_DATA, attribute(VETH_INFO_PEER, far.concat()));
        let kind = attribute(IFLA_LINKINFO, [attribute(IFLA_INFO_KIND, "veth"), data].concat());
        let master = attribute(IFLA_MASTER, bridge.to_ne_bytes());
        self.ask(libc::RTM_NEWLINK, &[link_header(index, true), mtu, master, kind])
    }

    /// The far end keeps its carrier.
    pub fn remove_from_bridge(&self, index: u32) -> io::Result<()> {
        let master = attribute(IFLA_MASTER, 0_u32.to_ne_bytes());
        self.ask(libc::RTM_SETLINK, &[link_header(index, true), master])
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        self.ask(libc::RTM_SETLINK, &[link_header(index, true)])
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let header = [[INET, prefix_len, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        let broadcast = address | Ipv4Addr::from_bits(u32::MAX >> prefix_len);
        let local = attribute(libc::IFA_LOCAL, address.octets());
        let broadcast = attribute(libc::IFA_BROADCAST, broadcast.octets());
        self.ask(libc::RTM_NEWADDR, &[header, local, broadcast])
    }

    /// It can be used at once, with no check for duplicates.
    pub fn add_link_local(&self, index: u32, address: Ipv6Addr) -> io::Result<()> {
        let kind = [INET6, 64, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_LINK];
        let header = [kind, index.to_ne_bytes()].concat();
        self.ask(libc::RTM_NEWADDR, &[header, attribute(libc::IFA_LOCAL, address.octets())])
    }

    /// It never expires, and so does not count towards the kernel's one limit for all namespaces.
    pub fn add_neighbour(&self, index: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let (family, address) = match address {
            IpAddr::V4(it) => (INET, attribute(libc::NDA_DST, it.octets())),
            IpAddr::V6(it) => (INET6, attribute(libc::NDA_DST, it.octets())),
        };
        let state = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [&[family, 0, 0, 0][..], &index.to_ne_bytes(), &state, &[0, 0]].concat();
        self.ask(libc::RTM_NEWNEIGH, &[header, address, attribute(libc::NDA_LLADDR, mac)])
    }

    pub fn add_default_route(&self, index: u32) -> io::Result<()> {
        use libc::{RT_SCOPE_LINK, RT_TABLE_MAIN, RTN_UNICAST, RTPROT_BOOT};

        let header = [INET, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, RT_SCOPE_LINK, RTN_UNICAST];
        let (header, flags) = (header.to_vec(), vec![0; 4]);
        self.ask(
            libc::RTM_NEWROUTE,
            &[header, flags, attribute(libc::RTA_OIF, index.to_ne_bytes())],
        )
    }

    fn ask(&self, request: u16, parts: &[Vec<u8>]) -> io::Result<()> {
        let mut message = [vec![0; NETLINK_HEADER], parts.concat()].concat();
        let len = message.len() as u32;
        let mut header = NetlinkBuffer::new(&mut message);
        header.set_length(len);
        header.set_message_type(request);
        header.set_flags(NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE);
        rustix::net::sendto(&self.0, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        let mut answer = [0; NETLINK_HEADER + size_of::<i32>()];
        retry_on_intr(|| rustix::net::recv(&self.0, &mut answer, RecvFlags::empty()))?;
        match word(&answer[NETLINK_HEADER..]).unwrap_or(0) as i32 {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

/// An `ifinfomsg`.
fn link_header(index: u32, is_up: bool) -> Vec<u8> {
    let flags = if is_up { libc::IFF_UP as u32 } else { 0 };
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let len = (2 * size_of::<u16>() + value.as_ref().len()) as u16;
    let mut bytes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
