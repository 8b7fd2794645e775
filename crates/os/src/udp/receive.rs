//! Receiving datagrams, with what their IP header said.

use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::os::fd::AsFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP};

use super::message::{array, read_message};
use super::{Addressing, relay};

/// Datagrams of one sender, which lie one after the other in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub len: usize,
    /// The length of each but the last. It is never zero.
    pub segment: usize,
    pub source_port: u16,
    pub way: Addressing,
}

/// Takes what waits next on a member of the group, if anything does. `buffer` should hold 64 KiB.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Option<Received> {
    if let Some(received) = crate::simulation::ask(|kernel| kernel.receive(buffer)) {
        return received;
    }
    let (len, Some(from), control, control_len) = read_message(socket, buffer, 0)? else {
        return None;
    };
    if relay::is_from_relay(from) {
        return relay::unwrap(&buffer[..len]);
    }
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
