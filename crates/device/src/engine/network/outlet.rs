//! Sending packets, as many as possible in each system call.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use control::tap::Direction;
use os::lock::{Guard, Lock};
use os::memory;
use os::udp::{self, Addressing};
use queue::{Fault, Piece};
use rustix::io::Errno;
use transport::Outbound;
use transport::roce::PacketLink;
use wire::packet::{self, Carrier, Header};

use crate::engine::capture::Capture;
use crate::say;

/// A sending socket, and the buffer in which its packets are put together.
pub(crate) struct Outlet {
    port: u16,
    stage: Lock<Stage>,
}

/// Packets for one call: all of one length, except that the last may be shorter.
struct Stage {
    socket: udp::Sender,
    buffer: Box<[u8]>,
    len: usize,
    segment: usize,
    count: usize,
    most_segments: usize,
    last_error: Option<Errno>,
    capture: Option<Arc<Capture>>,
    /// The latest ICMP error for each of a few hosts.
    bounces: Vec<(IpAddr, Errno, Instant)>,
}

impl Outlet {
    pub fn open(
        source: IpAddr,
        echoes_multicast: bool,
        capture: Option<Arc<Capture>>,
    ) -> io::Result<Self> {
        let socket = udp::Sender::open(source)?;
        socket.echo_multicast(echoes_multicast)?;
        socket.keep_bounces()?;
        // A packet is written behind the others before we know whether it can go with them.
        let buffer = vec![0; udp::MAX_BYTES + packet::MAX_OVERHEAD].into();
        let most_segments = socket.most_segments();
        let (len, segment, count, last_error, bounces) = Default::default();
        let port = socket.port();
        let stage = Stage {
            socket,
            buffer,
            len,
            segment,
            count,
            most_segments,
            last_error,
            capture,
            bounces,
        };
        Ok(Self { port, stage: Lock::new(stage) })
    }

    pub fn carrier(&self, way: &Addressing) -> Carrier {
        Carrier::new(way.source, self.port, way.destination)
    }

    /// `carrier` is [`Self::carrier`] of `way`.
    #[inline]
    pub fn batch<'a>(&'a self, way: &'a Addressing, carrier: &'a Carrier) -> Batch<'a> {
        Batch { way, carrier, stage: self.stage.lock(), port_up: true }
    }

    /// The ICMP error that packets to `host` have met in the last `period`.
    pub fn bounce(&self, host: IpAddr, period: Duration) -> Option<Errno> {
        let stage = self.stage.lock();
        let recent =
            stage.bounces.iter().find(|(to, _, when)| *to == host && when.elapsed() <= period);
        recent.map(|&(_, errno, _)| errno)
    }
}

/// Packets on their way to one peer. The last of them leave when this is dropped.
pub(crate) struct Batch<'a> {
    way: &'a Addressing,
    carrier: &'a Carrier,
    stage: Guard<'a, Stage>,
    /// If not, the packets are lost.
    pub port_up: bool,
}

impl Batch<'_> {
    /// Whether a system call is coming anyway.
    pub fn has_packets(&self) -> bool {
        self.stage.count > 0
    }
}

impl PacketLink for Batch<'_> {
    #[inline]
    fn send(&mut self, header: &Header, payload: &impl Outbound) -> Result<(), Fault> {
        if !self.port_up {
            return payload.pieces(|_| Ok(()));
        }
        let stage = &mut *self.stage;
        let size = payload.size() as usize;
        if stage.len + size > udp::MAX_BYTES {
            stage.flush(self.way);
        }
        let (mut start, mut len) = header.encode(size, &mut stage.buffer[stage.len..]);
        if stage.count > 0 && !stage.can_take(len) {
            stage.flush(self.way);
            (start, len) = header.encode(size, &mut stage.buffer);
        }
        // The CRC is taken of our copy, since the application may be changing its own.
        let packet = &mut stage.buffer[stage.len..][..len];
        let mut rest = &mut packet[start..][..size];
        payload.pieces(|piece| {
            let part = rest.split_off_mut(..piece.size() as usize).ok_or(Fault)?;
            match piece {
                Piece::Bytes(bytes) => part.copy_from_slice(bytes),
                Piece::Memory { address, .. } => {
                    memory::read(address.0, part).map_err(|_| Fault)?
                }
            }
            Ok(())
        })?;
        self.carrier.seal(packet, stage.count as u16);
        if stage.count == 0 {
            stage.segment = len;
        }
        stage.len += len;
        stage.count += 1;
        Ok(())
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.stage.flush(self.way);
    }
}

impl Stage {
    #[inline]
    fn can_take(&self, len: usize) -> bool {
        len <= self.segment
            && self.len == self.count * self.segment
            && self.count < self.most_segments
            && self.len + len <= udp::MAX_BYTES
    }

    /// What the kernel refuses counts as lost on the way.
    fn flush(&mut self, way: &Addressing) {
        if let (Some(capture), 1..) = (&self.capture, self.count) {
            let packets = self.buffer[..self.len].chunks(self.segment);
            let port = self.socket.port();
            packets.for_each(|packet| capture.packet(Direction::Sent, way, port, packet));
        }
        let send =
            |it: &mut Self| it.socket.send(way, packet::PORT, &it.buffer[..it.len], it.segment);
        if self.count > 0
            && let Err(error) = send(self)
            && let Err(error) = if self.note_bounces() { send(self) } else { Err(error) }
            && !self.note_bounces()
        {
            self.on_error(&error, way);
        }
        (self.len, self.count) = (0, 0);
    }

    /// An ICMP error for an earlier packet fails the next call. Returns whether there was one.
    #[cold]
    fn note_bounces(&mut self) -> bool {
        const MOST_HOSTS: usize = 16;
        let bounces = self.socket.take_bounces();
        for &(host, errno) in &bounces {
            self.bounces.retain(|(other, ..)| *other != host);
            self.bounces.truncate(MOST_HOSTS - 1);
            self.bounces.insert(0, (host, errno, Instant::now()));
        }
        !bounces.is_empty()
    }

    #[cold]
    fn on_error(&mut self, error: &io::Error, way: &Addressing) {
        let (errno, to) = (Errno::from_io_error(error), way.destination);
        match errno {
            // A full queue or a firewall's drop, which is the transport's business.
            Some(Errno::AGAIN | Errno::NOBUFS | Errno::PERM | Errno::CONNREFUSED) => return,
            // The kernel cannot segment for this interface, or the packets are too long for it.
            Some(Errno::IO | Errno::INVAL | Errno::NOPROTOOPT) if self.count > 1 => {
                self.most_segments = 1;
                return;
            }
            _ if errno == self.last_error => {}
            Some(Errno::MSGSIZE) => say(format_args!(
                "a packet of {} bytes is too long for the way to {to}: lower the path MTU",
                self.segment
            )),
            _ => say(format_args!("cannot send from {} to {to}: {error}", way.source)),
        }
        self.last_error = errno;
    }
}
