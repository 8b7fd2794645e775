//! Copying packets to `softverbs run --pcap`.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use control::tap::Direction;
use os::fork::Private;
use os::route::USUAL_HOP_LIMIT;
use os::udp::Addressing;
use rustix::net::SendFlags;
use wire::Grh;
use wire::cm::Datagram;
use wire::packet::{Carrier, PORT};

const UDP_LEN: usize = 8;
const IPV4_LEN: usize = 20;
/// Stands for the broker's, which a process does not know.
const CM_SOURCE_PORT: u16 = 0xc000;

pub(crate) struct Capture(Private<UnixDatagram>);

impl Capture {
    pub fn open(socket: &Path) -> io::Result<Self> {
        let capture = UnixDatagram::unbound()?;
        capture.connect(socket)?;
        Ok(Self(Private::new(capture)))
    }

    /// Waits for the run to take it, so that a capture has no gaps.
    #[cold]
    pub fn packet(&self, direction: Direction, way: &Addressing, source_port: u16, bytes: &[u8]) {
        let payload_len = (UDP_LEN + bytes.len()) as u16;
        let header = Grh {
            source: way.source.into(),
            destination: way.destination.into(),
            traffic_class: way.traffic_class,
            flow_label: way.flow_label,
            hop_limit: if way.hop_limit == 0 { USUAL_HOP_LIMIT } else { way.hop_limit },
            payload_len,
        };
        let ip = &header.encode()[if way.source.is_ipv4() { Grh::LEN - IPV4_LEN } else { 0 }..];
        let udp = [source_port, PORT, payload_len, 0].map(u16::to_be_bytes);
        let record = [&[direction as u8], ip, udp.as_flattened(), bytes].concat();
        // It fails only once the run has ended.
        let _ =
            rustix::io::retry_on_intr(|| rustix::net::send(&self.0, &record, SendFlags::NOSIGNAL));
    }

    pub fn cm(&self, direction: Direction, datagram: &Datagram) {
        let (source, destination) = (datagram.source.ip(), datagram.destination.ip());
        let (interface, traffic_class, hop_limit, flow_label) = Default::default();
        let way =
            Addressing { source, destination, interface, traffic_class, hop_limit, flow_label };
        let carrier = Carrier::new(source, CM_SOURCE_PORT, destination);
        self.packet(
            direction,
            &way,
            CM_SOURCE_PORT,
            &datagram.to_packet(Default::default(), &carrier),
        );
    }
}
