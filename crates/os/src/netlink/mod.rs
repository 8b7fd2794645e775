//! The network interfaces and addresses of this namespace, and word of their changes.
//!
//! Only the attributes that we use are decoded, so a newer kernel cannot break the parse.

mod configure;
mod fallback;
mod monitor;
pub mod user;

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub use self::configure::{Configurator, FarEnd};
pub use self::monitor::Monitor;
pub(crate) use self::monitor::announces_changes;

const NETLINK_HEADER: usize = 16;
/// The sizes of `ifinfomsg`, `ifaddrmsg` and `rtmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;
/// The kernel puts at most this much in one datagram of a dump.
const DUMP_DATAGRAM: usize = 32 * 1024;
/// How often to begin a dump again while changes keep interrupting it.
const DUMP_TRIES: usize = 1000;

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `None` where the link layer is not Ethernet's.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    /// Enabled, and with a carrier.
    pub up: bool,
    pub loopback: bool,
    /// IPv4 before IPv6, each in the kernel's order.
    pub addresses: Vec<IpAddr>,
    /// Whether the preferred default route leaves through it.
    pub default_route: bool,
}

/// Lists the interfaces by index.
pub fn links() -> io::Result<Vec<Link>> {
    let socket = match open() {
        Err(errno) if is_refusal(errno) => return fallback::links(),
        socket => socket?,
    };
    let mut links = dump(&socket, libc::RTM_GETLINK, LINK_HEADER, parse_link)?;
    links.sort_by_key(|link| link.index);

    let mut addresses = dump(&socket, libc::RTM_GETADDR, ADDRESS_HEADER, parse_address)?;
    addresses.sort_by_key(|(_, address)| address.is_ipv6());
    for (index, address) in addresses {
        if let Ok(at) = links.binary_search_by_key(&index, |link| link.index) {
            links[at].addresses.push(address);
        }
    }

    let routes = dump(&socket, libc::RTM_GETROUTE, ROUTE_HEADER, parse_default_route)?;
    let preferred = routes.into_iter().min().map(|route| route.interface);
    for link in &mut links {
        link.default_route = preferred == Some(link.index);
    }
    Ok(links)
}

fn open() -> Result<OwnedFd, Errno> {
    let family = AddressFamily::NETLINK;
    rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Whether a sandbox denies us netlink, such as systemd's `RestrictAddressFamilies`.
fn is_refusal(errno: Errno) -> bool {
    matches!(errno, Errno::AFNOSUPPORT | Errno::PROTONOSUPPORT | Errno::PERM | Errno::ACCESS)
}

pub(crate) fn is_available() -> bool {
    !open().is_err_and(is_refusal)
}

/// Makes an object of a message's header and attributes.
type Parse<T> = fn(&[u8], &[u8]) -> Option<T>;

/// Asks for every object of a kind, and keeps those that `parse` makes something of.
fn dump<T>(
    socket: &OwnedFd,
    request: u16,
    header_len: usize,
    parse: Parse<T>,
) -> io::Result<Vec<T>> {
    let mut query = vec![0; NETLINK_HEADER + header_len];
    let mut header = NetlinkBuffer::new(&mut query);
    header.set_length((NETLINK_HEADER + header_len) as u32);
    header.set_message_type(request);
    header.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    for _ in 0..DUMP_TRIES {
        rustix::net::sendto(socket, &query, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        if let Some(objects) = read_dump(socket, header_len, parse)? {
            return Ok(objects);
        }
    }
    Err(io::Error::other("the interfaces change faster than they can be listed"))
}

/// `None` if a change interrupted the dump, which may then lack objects that did not change.
fn read_dump<T>(
    socket: &OwnedFd,
    header_len: usize,
    parse: Parse<T>,
) -> io::Result<Option<Vec<T>>> {
    let (mut objects, mut is_whole) = (Vec::new(), true);
    let mut datagram = vec![0; DUMP_DATAGRAM];
    loop {
        let (len, _) =
            retry_on_intr(|| rustix::net::recv(socket, &mut datagram, RecvFlags::empty()))?;
        let mut rest = &datagram[..len];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(&rest).map_err(io::Error::other)?;
            let payload = message.payload();
            is_whole &= message.flags() & NLM_F_DUMP_INTR == 0;
            match message.message_type() {
                NLMSG_DONE | NLMSG_ERROR => {
                    return match word(payload).unwrap_or(0) as i32 {
                        0 => Ok(is_whole.then_some(objects)),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                _ => objects.extend(
                    payload.split_at_checked(header_len).and_then(|(head, tail)| parse(head, tail)),
                ),
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|nla| nla.kind() == kind);
    found.map(|nla| nla.value().to_vec())
}

fn word(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn parse_link(header: &[u8], attributes: &[u8]) -> Option<Link> {
    let flags = word(&header[8..])? as i32;
    let name = attribute(attributes, libc::IFLA_IFNAME)?;
    Some(Link {
        index: word(&header[4..])?,
        name: String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned(),
        mac: attribute(attributes, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
        mtu: word(&attribute(attributes, libc::IFLA_MTU)?)?,
        up: flags & libc::IFF_UP != 0 && flags & libc::IFF_LOWER_UP != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        ..Link::default()
    })
}

fn parse_address(header: &[u8], attributes: &[u8]) -> Option<(u32, IpAddr)> {
    if u32::from(header[2]) & libc::IFA_F_DADFAILED != 0 {
        return None;
    }
    // On a point-to-point link IFA_ADDRESS is the far end's.
    let bytes = attribute(attributes, libc::IFA_LOCAL)
        .or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
    let address = match i32::from(header[0]) {
        libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(bytes).ok()?),
        libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
        _ => return None,
    };
    Some((word(&header[4..])?, address))
}

/// Ordered by preference.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DefaultRoute {
    ipv6: bool,
    metric: u32,
    interface: u32,
}

fn parse_default_route(header: &[u8], attributes: &[u8]) -> Option<DefaultRoute> {
    let (family, prefix_len, table, kind) = (header[0], header[1], header[4], header[7]);
    if (prefix_len, table, kind) != (0, libc::RT_TABLE_MAIN, libc::RTN_UNICAST) {
        return None;
    }
    let number = |kind| word(&attribute(attributes, kind)?);
    Some(DefaultRoute {
        ipv6: i32::from(family) != libc::AF_INET,
        metric: number(libc::RTA_PRIORITY).unwrap_or(0),
        interface: number(libc::RTA_OIF)?,
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_loopback_interface_is_listed() {
        let links = links().unwrap();
        let lo = links.iter().find(|link| link.loopback).unwrap();
        assert_eq!((lo.index, lo.name.as_str(), lo.up), (1, "lo", true));
        assert_eq!(lo.addresses[0], Ipv4Addr::LOCALHOST);
        assert_eq!(fallback::links().unwrap().first(), Some(lo));
    }

    #[test]
    fn an_interrupted_dump_is_read_to_its_end_and_discarded() {
        let (kernel, socket) = crate::unix::pair().unwrap();
        let send = |kind, flags| {
            let mut bytes = [0; NETLINK_HEADER + 4];
            let mut message = NetlinkBuffer::new(&mut bytes);
            message.set_length(NETLINK_HEADER as u32 + 4);
            message.set_message_type(kind);
            message.set_flags(flags);
            assert!(crate::unix::send(&kernel, &bytes, &[]).unwrap());
        };
        for flags in [NLM_F_DUMP_INTR, 0] {
            send(libc::RTM_NEWLINK, flags);
            send(libc::RTM_NEWLINK, 0);
            send(NLMSG_DONE, 0);
        }
        let read = || read_dump(&socket, 4, |_, _| Some(())).unwrap();
        assert_eq!([read(), read()], [None, Some(vec![(); 2])]);
    }
}
