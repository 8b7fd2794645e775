//! QP 1 on the wire: CM messages as packets, and the checks on those that arrive.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use control::protocol::{Discard, PortStatus, Refusal};
use control::{Host, records};
use os::udp::{self, Addressing, Received, Sender};
use rustix::io::Errno;
use wire::cm::{Datagram, Mad, Message};
use wire::packet::{self, Body, Carrier, Malformed};
use wire::{Gid, Psn, Qpn};

use crate::group::Group;

const QPN: Qpn = Datagram::QPN;
const QKEY: u32 = Datagram::QKEY;

/// Where a message comes from, which is also where its answer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    ThisHost,
    OtherHost,
}

pub struct Qp1 {
    /// `None` until something needs the wire.
    pub group: Option<Group>,
    /// For IPv4 and IPv6.
    senders: [Option<Sender>; 2],
    /// The PSN of the packets that we send to ourselves, which no other host gets to see. IPv6 lets
    /// a stranger use one of our addresses as its source.
    watermark: Psn,
    buffer: Box<[u8]>,
    discards: BTreeMap<Discard, u64>,
}

impl Qp1 {
    pub fn new(watermark: Psn) -> Self {
        let (buffer, discards) = (vec![0; 1 << 16].into(), BTreeMap::new());
        Self { group: None, senders: [None, None], watermark, buffer, discards }
    }

    pub fn open(&mut self) -> Result<&mut Group, Refusal> {
        let group = self.group.take().map_or_else(Group::open, Ok)?;
        Ok(self.group.insert(group))
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.group.as_ref().map(Group::first)
    }

    pub fn status(&self) -> Result<PortStatus, Refusal> {
        match self.group {
            Some(_) => Ok(PortStatus::Open { discards: self.discards.clone() }),
            None => Group::probe().map(|()| PortStatus::Free),
        }
    }

    pub fn count(&mut self, discard: Discard) {
        *self.discards.entry(discard).or_default() += 1;
    }

    fn sender(&mut self, source: IpAddr) -> io::Result<&mut Sender> {
        Ok(match &mut self.senders[usize::from(source.is_ipv6())] {
            Some(sender) => sender,
            place => place.insert(Sender::open(source)?),
        })
    }

    /// A NIC would have acknowledged what a process had received before it ended. An ACK that
    /// cannot be sent counts as lost on the way.
    pub fn send_owed_acks(&mut self, record_file: impl AsFd) {
        let acks = self.group.as_ref().and_then(|_| records::owed_acks(record_file).ok());
        for (way, header) in acks.into_iter().flatten() {
            let Ok(sender) = self.sender(way.source) else { continue };
            let bytes =
                header.to_packet(&[], &Carrier::new(way.source, sender.port(), way.destination));
            let _ = sender.send(&way, packet::PORT, &bytes, bytes.len());
        }
    }

    /// An error means that no packet can go this way. One that is lost on the way is none.
    pub fn send(&mut self, datagram: &Datagram, to: Origin) -> io::Result<()> {
        let (source, destination) = (datagram.source.ip(), datagram.destination.ip());
        let watermark = self.watermark;
        let sender = self.sender(source)?;
        // Nobody checks the PSN of a datagram.
        let psn = if to == Origin::ThisHost { watermark } else { Psn::new(0) };
        let carrier = Carrier::new(source, sender.port(), destination);
        let bytes = datagram.to_packet(psn, &carrier);
        let way = Addressing {
            source,
            destination,
            interface: datagram.scope,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
        };
        sender.send(&way, packet::PORT, &bytes, bytes.len()).or_else(|error| {
            match Errno::from_io_error(&error) {
                // A full queue, or a firewall's drop.
                Some(Errno::AGAIN | Errno::NOBUFS | Errno::PERM) => Ok(()),
                _ => Err(error),
            }
        })
    }

    /// The sound messages among what one read brings. `None` if nothing waits.
    pub fn receive(&mut self, host: &Host) -> Option<Vec<(Datagram, Origin)>> {
        let group = self.group.as_mut()?;
        let received = udp::receive(group.first(), &mut self.buffer)?;
        if group.relay(&received, &self.buffer[..received.len]) {
            return Some(Vec::new());
        }
        let mut packets: Vec<_> = self.buffer[..received.len].chunks(received.segment).collect();
        if packets.is_empty() {
            packets.push(&[]);
        }
        let check = |packet| check(packet, &received, host, self.watermark);
        let checked: Vec<_> = packets.into_iter().map(check).collect();
        Some(checked.into_iter().filter_map(|it| it.map_err(|why| self.count(why)).ok()).collect())
    }
}

fn check(
    packet: &[u8],
    Received { way, source_port, .. }: &Received,
    host: &Host,
    watermark: Psn,
) -> Result<(Datagram, Origin), Discard> {
    let decoded = packet::decode(packet);
    if decoded == Err(Malformed::Truncated) {
        return Err(Discard::Truncated);
    }
    let carrier = Carrier::new(way.source, *source_port, way.destination);
    carrier.verify(packet, 0).ok_or(Discard::Icrc)?;
    let (header, payload) = decoded.map_err(|_| Discard::Malformed)?;
    let mad = match header.body {
        _ if !header.is_in_default_partition() => return Err(Discard::Pkey),
        _ if header.destination != QPN => return Err(Discard::UnknownQp),
        Body::Datagram { qkey: QKEY, source: QPN, .. } => {
            Mad::parse(payload).map_err(|_| Discard::NotCm)?
        }
        Body::Datagram { source: QPN, .. } => return Err(Discard::Qkey),
        _ => return Err(Discard::NotCm),
    };
    let (source, destination) = (way.source.into(), way.destination.into());
    let datagram = Datagram { source, destination, scope: way.interface, mad };
    let is_ours = |address| host.owner(address).is_some();
    if !is_ours(destination) || way.source.is_unspecified() {
        Err(Discard::Address)
    } else if is_ours(source) {
        (header.psn == watermark).then_some((datagram, Origin::ThisHost)).ok_or(Discard::Address)
    } else {
        names_its_own_addresses(&datagram)
            .then_some((datagram, Origin::OtherHost))
            .ok_or(Discard::Address)
    }
}

/// Whether a request names the addresses that it travelled between. Otherwise it could reach a
/// listener on loopback, or point the listener's QP at a third party.
fn names_its_own_addresses(datagram: &Datagram) -> bool {
    let header = datagram.request().and_then(|(_, header)| header);
    header.is_none_or(|header| Gid::from(header.destination) == datagram.destination)
        && !matches!(&datagram.mad.message, Message::Req(req) if req.path.source != datagram.source)
}

#[cfg(test)]
mod tests {
    use os::netlink::Link;
    use wire::cm::{IpHeader, Path, Req};

    use wire::packet::{Header, ImmOrInv};

    use super::*;

    const US: [u8; 4] = [10, 0, 0, 1];
    const THEM: [u8; 4] = [10, 0, 0, 2];
    const WATERMARK: Psn = Psn::new(77);

    /// A sound request from another host, until a test spoils it.
    struct Probe {
        source: IpAddr,
        destination: IpAddr,
        header: Header,
        req: Req,
        payload_len: usize,
        damage: fn(&mut Vec<u8>),
    }

    fn ip_header(destination: [u8; 4]) -> IpHeader {
        IpHeader { source: (THEM, 1).into(), destination: destination.into() }
    }

    fn datagram(qkey: u32, source: u32) -> Body {
        Body::Datagram { qkey, source: Qpn::new(source), end: ImmOrInv::None }
    }

    fn verdict(spoil: fn(&mut Probe)) -> Result<Origin, Discard> {
        let path = Path { source: IpAddr::from(THEM).into(), ..Path::default() };
        let mut probe = Probe {
            source: THEM.into(),
            destination: US.into(),
            header: Header::new(QPN, Psn::new(0), datagram(QKEY, 1)),
            req: Req { path, ip_header: ip_header(US).encode(), ..Req::default() },
            payload_len: 256,
            damage: |_| {},
        };
        spoil(&mut probe);
        let Probe { source, destination, header, req, payload_len, damage } = probe;
        let mad = Mad { transaction: 1, message: req.into() }.encode();
        let mut bytes =
            header.to_packet(&mad[..payload_len], &Carrier::new(source, 9, destination));
        damage(&mut bytes);

        let link = Link { index: 2, addresses: vec![US.into()], ..Link::default() };
        let (interface, traffic_class, hop_limit, flow_label) = (2, 0, 64, 0);
        let way =
            Addressing { source, destination, interface, traffic_class, hop_limit, flow_label };
        let received = Received { len: bytes.len(), segment: bytes.len(), source_port: 9, way };
        let host = Host::default().following(vec![link]);
        check(&bytes, &received, &host, WATERMARK).map(|(_, origin)| origin)
    }

    #[test]
    fn each_flaw_in_a_packet_has_its_cause() {
        assert_eq!(verdict(|_| {}), Ok(Origin::OtherHost));
        assert_eq!(verdict(|it| it.damage = |bytes| bytes.truncate(19)), Err(Discard::Truncated));
        assert_eq!(verdict(|it| it.damage = |bytes| bytes[99] ^= 1), Err(Discard::Icrc));
        assert_eq!(verdict(|it| it.header.body = Body::Unsupported(0xff)), Err(Discard::Malformed));
        assert_eq!(verdict(|it| it.header.pkey = 7), Err(Discard::Pkey));
        assert_eq!(verdict(|it| it.header.destination = Qpn::new(2)), Err(Discard::UnknownQp));
        assert_eq!(verdict(|it| it.header.body = datagram(7, 1)), Err(Discard::Qkey));
        assert_eq!(verdict(|it| it.header.body = datagram(QKEY, 2)), Err(Discard::NotCm));
        assert_eq!(verdict(|it| it.payload_len = 252), Err(Discard::NotCm));
    }

    #[test]
    fn a_stranger_cannot_lie_about_addresses() {
        let lies: [fn(&mut Probe); 4] = [
            |it| it.destination = [10, 0, 0, 255].into(),
            |it| it.source = US.into(),
            |it| it.req.ip_header = ip_header([127, 0, 0, 1]).encode(),
            |it| it.req.path.source = IpAddr::from(US).into(),
        ];
        assert_eq!(lies.map(verdict), [Err(Discard::Address); 4]);
        let own = |it: &mut Probe| (it.source, it.header.psn) = (US.into(), WATERMARK);
        assert_eq!(verdict(own), Ok(Origin::ThisHost));
    }
}
