//! What the kernel's IP stack would choose, asked without sending a packet.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// The source address that the routing table picks for `destination`, with port 0.
pub fn source_for(destination: SocketAddr) -> io::Result<SocketAddr> {
    let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // Connecting a datagram socket only looks the route up.
    rustix::net::connect(&socket, &destination)?;
    let mut source = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?;
    source.set_port(0);
    Ok(source)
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
        let source = source_for("127.0.0.9:7".parse().unwrap()).unwrap();
        assert_eq!(source, "127.0.0.1:0".parse().unwrap());
    }
}
