//! Listing the interfaces that have an address, where a sandbox refuses netlink altogether.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem, ptr};

use super::Link;

pub fn links() -> io::Result<Vec<Link>> {
    let socket = crate::udp::open(false)?;
    let mut addresses = BTreeMap::<_, Vec<_>>::new();
    for (name, address) in ipv4_addresses(&socket)?.into_iter().chain(ipv6_addresses()) {
        addresses.entry(name).or_default().push(address);
    }
    // An interface that cannot be described has gone meanwhile.
    let described = addresses.into_iter().flat_map(|(name, its)| describe(&socket, name, its));
    let mut links: Vec<_> = described.collect();
    links.sort_by_key(|link| link.index);
    Ok(links)
}

/// # Safety
/// `argument` is what `request` takes.
unsafe fn ioctl<T>(socket: &OwnedFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, ptr::from_mut(argument)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn blank_request() -> libc::ifreq {
    // SAFETY: it holds only integers and pointers.
    unsafe { mem::zeroed() }
}

fn ipv4_addresses(socket: &OwnedFd) -> io::Result<Vec<(String, IpAddr)>> {
    let list = |ifc_len, ifcu_req| {
        let mut list =
            libc::ifconf { ifc_len, ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_req } };
        // SAFETY: both calls below give a buffer of that length. A null one asks for the length.
        unsafe { ioctl(socket, libc::SIOCGIFCONF, &mut list) }
            .map(|()| list.ifc_len as usize / size_of::<libc::ifreq>())
    };
    let mut entries = vec![blank_request(); list(0, ptr::null_mut())?];
    let filled = list(size_of_val(&entries[..]) as _, entries.as_mut_ptr())?;
    let parse = |entry: &libc::ifreq| {
        // An address can have a label, such as `eth0:1`, in place of its interface's name.
        let name = entry.ifr_name.iter().map(|&letter| letter as u8);
        let name: Vec<_> = name.take_while(|letter| !matches!(letter, 0 | b':')).collect();
        // SAFETY: this request fills in the address, which follows two bytes for a port.
        let [_, _, a, b, c, d, ..] = unsafe { entry.ifr_ifru.ifru_addr }.sa_data.map(|it| it as u8);
        (String::from_utf8_lossy(&name).into_owned(), Ipv4Addr::new(a, b, c, d).into())
    };
    Ok(entries.iter().take(filled).map(parse).collect())
}

/// There are none where `/proc` is hidden.
fn ipv6_addresses() -> Vec<(String, IpAddr)> {
    let parse = |line: &str| {
        let [address, _, _, _, flags, name] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let address = Ipv6Addr::from(u128::from_str_radix(address, 16).ok()?);
        let is_duplicate = u32::from_str_radix(flags, 16).ok()? & libc::IFA_F_DADFAILED != 0;
        (!is_duplicate).then(|| (name.to_owned(), address.into()))
    };
    let table = std::fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    table.lines().filter_map(parse).collect()
}

fn describe(socket: &OwnedFd, name: String, addresses: Vec<IpAddr>) -> io::Result<Link> {
    let ask = |what| {
        let mut request = blank_request();
        let letters = request.ifr_name.iter_mut().zip(name.bytes());
        letters.for_each(|(to, from)| *to = from as c_char);
        // SAFETY: each of the requests below takes an `ifreq`.
        unsafe { ioctl(socket, what, &mut request) }.map(|()| request.ifr_ifru)
    };
    // SAFETY: each request fills in the member that is read after it.
    let (index, mtu, flags, hardware) = unsafe {
        (
            ask(libc::SIOCGIFINDEX)?.ifru_ifindex,
            ask(libc::SIOCGIFMTU)?.ifru_mtu,
            i32::from(ask(libc::SIOCGIFFLAGS)?.ifru_flags),
            ask(libc::SIOCGIFHWADDR)?.ifru_hwaddr,
        )
    };
    let has_mac = matches!(hardware.sa_family, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK);
    Ok(Link {
        index: index as u32,
        name,
        mac: has_mac.then(|| std::array::from_fn(|at| hardware.sa_data[at] as u8)),
        mtu: mtu as u32,
        up: flags & libc::IFF_UP != 0 && flags & libc::IFF_RUNNING != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        addresses,
        default_route: false,
    })
}
