//! Packets that wait in line for a full socket.
//!
//! If senders only tried again later, a long stream would take all room as soon as there was some,
//! and other QPs' requests and ACKs would starve.

use std::collections::{HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};
use std::net::IpAddr;

use os::udp::Addressing;
use wire::Qpn;
use wire::packet::{Body, Header};

/// A QP may have one packet of each kind in line, so that its ACKs do not wait for its requests.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place(IpAddr, Qpn, Discriminant<Body>);

impl Place {
    pub fn of(way: &Addressing, header: &Header) -> Self {
        Self(way.destination, header.destination, discriminant(&header.body))
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    packets: VecDeque<(Place, Addressing, Vec<u8>)>,
    taken: HashSet<Place>,
}

impl Backlog {
    pub fn is_free(&self, place: Place) -> bool {
        !self.taken.contains(&place)
    }

    pub fn push(&mut self, place: Place, way: Addressing, packet: Vec<u8>) {
        self.taken.insert(place);
        self.packets.push_back((place, way, packet));
    }

    pub fn pop(&mut self) -> Option<(Addressing, Vec<u8>)> {
        let (place, way, packet) = self.packets.pop_front()?;
        self.taken.remove(&place);
        Some((way, packet))
    }
}
