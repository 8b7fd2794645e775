//! What the kernel's IP stack would choose, asked without sending a packet.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// What Linux gives a packet whose route names no other.
pub const USUAL_HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// With port 0, and of the destination's family.
    pub source: SocketAddr,
    pub mtu: u32,
    pub hop_limit: u8,
}

/// The way to `destination`, from `source` or else from the address that the routing table picks.
pub fn find(source: Option<SocketAddr>, destination: SocketAddr) -> io::Result<Route> {
    let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    if let Some(mut source) = source {
        source.set_port(0);
        net::bind(&socket, &source)?;
    }
    // Connecting a datagram socket only looks the route up.
    net::connect(&socket, &destination)?;
    let mut source = SocketAddr::try_from(net::getsockname(&socket)?)?;
    source.set_port(0);
    let (mtu, hop_limit) = if destination.ip().to_canonical().is_ipv4() {
        (sockopt::ip_mtu(&socket), sockopt::ip_ttl(&socket).map(|hops| hops as u8))
    } else {
        (sockopt::ipv6_mtu(&socket), sockopt::ipv6_unicast_hops(&socket))
    };
    // A sandbox may tell neither. The interface's MTU then decides alone.
    let (mtu, hop_limit) = (mtu.unwrap_or(u32::MAX), hop_limit.unwrap_or(USUAL_HOP_LIMIT));
    Ok(Route { source, mtu, hop_limit })
}

/// The ports from which the kernel picks when a program leaves the choice to it.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    match sysctl("ipv4/ip_local_port_range")[..] {
        [low, high] if 0 < low && low <= high => low..=high,
        _ => 32768..=60999,
    }
}

/// Whether an IPv6 wildcard leaves IPv4 out unless told otherwise.
pub fn ipv6_only_by_default() -> bool {
    sysctl("ipv6/bindv6only") == [1]
}

/// The numbers in a network setting. There are none where `/proc` is hidden.
fn sysctl(name: &str) -> Vec<u16> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default();
    text.split_whitespace().map_while(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_the_loopback_network_is_reached_from_localhost() {
        let source = find(None, "127.0.0.9:7".parse().unwrap()).unwrap().source;
        assert_eq!(source, "127.0.0.1:0".parse().unwrap());
    }
}
