//! Sending packets, as many as possible in each system call.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use control::tap::Direction;
use os::clock;
use os::lock::{Guard, Lock};
use os::udp::{self, Addressing};
use progress::Work;
use progress::tuning::FULL_SOCKET_PAUSE;
use queue::{Fault, Piece};
use rustix::io::Errno;
use transport::roce::PacketLink;
use transport::{Outbound, Unsent};
use wire::packet::{self, Carrier, Header};

use super::exit::UnsentPackets;
use super::tx_backlog::{Backlog, Place};
use crate::diag::{Capture, say};
use crate::schedule::{Alarm, Timers};

/// A sending socket, and the buffer in which its packets are put together.
pub(crate) struct TxSocket {
    port: u16,
    buffer: Lock<GsoBuffer>,
    /// Whether an alarm is set to send what the socket was too full for.
    has_alarm: AtomicBool,
}

/// Packets for one call: all of one length, except that the last may be shorter.
struct GsoBuffer {
    socket: udp::Sender,
    bytes: Box<[u8]>,
    len: usize,
    segment: usize,
    count: usize,
    most_segments: usize,
    /// Where the packets go, if the socket was too full for them. Nothing is added until they have left.
    unsent: Option<(Addressing, UnsentPackets)>,
    /// What comes after those. It is empty unless there are some.
    backlog: Backlog,
    last_error: Option<Errno>,
    capture: Option<Arc<Capture>>,
    /// The latest ICMP error for each of a few hosts.
    icmp_errors: Vec<(IpAddr, Errno, Instant)>,
}

impl TxSocket {
    pub(super) fn open(
        source: IpAddr,
        echoes_multicast: bool,
        capture: Option<Arc<Capture>>,
    ) -> io::Result<Self> {
        let socket = udp::Sender::open(source)?;
        socket.echo_multicast(echoes_multicast)?;
        socket.queue_icmp_errors()?;
        // A packet is written behind the others before we know whether it can go with them.
        let bytes = vec![0; udp::MAX_BYTES + packet::MAX_OVERHEAD].into();
        let (port, most_segments) = (socket.port(), socket.most_segments());
        let (len, segment, count, unsent, backlog, last_error, icmp_errors) = Default::default();
        let buffer = GsoBuffer {
            socket,
            bytes,
            len,
            segment,
            count,
            most_segments,
            unsent,
            backlog,
            last_error,
            capture,
            icmp_errors,
        };
        Ok(Self { port, buffer: Lock::new(buffer), has_alarm: false.into() })
    }

    pub(super) fn carrier(&self, way: &Addressing) -> Carrier {
        Carrier::new(way.source, self.port, way.destination)
    }

    /// `carrier` is [`Self::carrier`] of `way`.
    #[inline]
    pub(super) fn batch<'a>(&'a self, way: &'a Addressing, carrier: &'a Carrier) -> Batch<'a> {
        Batch {
            socket: self,
            way,
            carrier,
            buffer: self.buffer.lock(),
            port_is_up: true,
            work: Work::NONE,
        }
    }

    /// The ICMP error that packets to `host` have met in the last `period`.
    pub(super) fn icmp_error(&self, host: IpAddr, period: Duration) -> Option<Errno> {
        let buffer = self.buffer.lock();
        let recent = buffer
            .icmp_errors
            .iter()
            .find(|(to, _, when)| *to == host && clock::now() - *when <= period);
        recent.map(|&(_, errno, _)| errno)
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.has_alarm.load(Relaxed)
    }

    /// For [`Alarm::FullSocket`].
    pub(super) fn send_unsent(&self, timers: &Timers) {
        let mut buffer = self.buffer.lock();
        let is_full = buffer.send_unsent().is_err();
        self.has_alarm.store(is_full, Relaxed);
        if is_full {
            timers.schedule_by(clock::now() + FULL_SOCKET_PAUSE, Alarm::FullSocket);
        }
    }
}

/// Packets on their way to one peer.
#[must_use = "its last packets leave in `finish`"]
pub(super) struct Batch<'a> {
    socket: &'a TxSocket,
    way: &'a Addressing,
    carrier: &'a Carrier,
    buffer: Guard<'a, GsoBuffer>,
    /// If not, the packets are lost.
    pub port_is_up: bool,
    work: Work,
}

impl Batch<'_> {
    /// Whether a system call is coming anyway.
    pub fn has_packets(&self) -> bool {
        self.buffer.count > 0
    }

    /// Sends the last packets. If the socket is full, they leave as soon as it has room.
    #[inline]
    pub fn finish(mut self, timers: &Timers) -> Work {
        let is_full = self.buffer.unsent.is_some() || self.flush().is_err();
        if is_full && !self.socket.has_alarm.swap(true, Relaxed) {
            timers.schedule_by(clock::now() + FULL_SOCKET_PAUSE, Alarm::FullSocket);
        }
        self.work
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Unsent> {
        if self.buffer.count == 0 {
            return Ok(());
        }
        self.work += Work::socket_call(self.buffer.count as u32, self.buffer.len as u32);
        self.buffer.seal(self.carrier);
        self.buffer.capture(self.way);
        self.buffer.send(self.way)
    }

    #[cold]
    fn add_to_backlog(&mut self, header: &Header, payload: &impl Outbound) -> Result<(), Unsent> {
        let (place, size) = (Place::of(self.way, header), payload.size() as usize);
        if !self.buffer.backlog.is_free(place) {
            return Err(Unsent::Full);
        }
        let mut packet = vec![0; size + packet::MAX_OVERHEAD];
        let (start, len) = header.encode(size, &mut packet);
        packet.truncate(len);
        gather(payload, &mut packet[start..][..size])?;
        self.carrier.seal(&mut packet, 0);
        if let Some(capture) = &self.buffer.capture {
            capture.packet(Direction::Sent, self.way, self.socket.port, &packet);
        }
        self.buffer.backlog.push(place, *self.way, packet);
        Ok(())
    }
}

#[inline]
fn gather(payload: &impl Outbound, mut rest: &mut [u8]) -> Result<(), Fault> {
    payload.pieces(|piece| {
        let part = rest.split_off_mut(..piece.size() as usize).ok_or(Fault)?;
        match piece {
            Piece::Bytes(bytes) => part.copy_from_slice(bytes),
            Piece::Memory(bytes) => memory::read(bytes.start(), part)?,
        }
        Ok(())
    })
}

impl PacketLink for Batch<'_> {
    #[inline]
    fn send(&mut self, header: &Header, payload: &impl Outbound) -> Result<(), Unsent> {
        if !self.port_is_up {
            return Ok(payload.check_keys()?);
        }
        if self.buffer.unsent.is_some() && self.buffer.send_unsent().is_err() {
            return self.add_to_backlog(header, payload);
        }
        let size = payload.size() as usize;
        if self.buffer.len + size > udp::MAX_BYTES {
            self.flush()?;
        }
        let end = self.buffer.len;
        let (mut start, mut len) = header.encode(size, &mut self.buffer.bytes[end..]);
        if self.buffer.count > 0 && !self.buffer.can_take(len) {
            self.flush()?;
            (start, len) = header.encode(size, &mut self.buffer.bytes);
        }
        let buffer = &mut *self.buffer;
        gather(payload, &mut buffer.bytes[buffer.len + start..][..size])?;
        if buffer.count == 0 {
            buffer.segment = len;
        }
        buffer.len += len;
        buffer.count += 1;
        Ok(())
    }
}

impl GsoBuffer {
    #[inline]
    fn can_take(&self, len: usize) -> bool {
        len <= self.segment
            && self.len == self.count * self.segment
            && self.count < self.most_segments
            && self.len + len <= udp::MAX_BYTES
    }

    /// The CRCs are taken of our copies, since the application may be changing its own. Taken in
    /// one go, none has to wait for its packet's stores, and the processor overlaps them.
    #[inline]
    fn seal(&mut self, carrier: &Carrier) {
        for (packet, id) in self.bytes[..self.len].chunks_mut(self.segment).zip(0..) {
            carrier.seal(packet, id);
        }
    }

    #[inline]
    fn capture(&self, way: &Addressing) {
        if let Some(capture) = &self.capture {
            let packets = self.bytes[..self.len].chunks(self.segment);
            packets.for_each(|packet| {
                capture.packet(Direction::Sent, way, self.socket.port(), packet)
            });
        }
    }

    #[cold]
    fn send_unsent(&mut self) -> Result<(), Unsent> {
        let Some((way, _still_owed)) = self.unsent.take() else { return Ok(()) };
        self.send(&way)?;
        while let Some((way, packet)) = self.backlog.pop() {
            self.bytes[..packet.len()].copy_from_slice(&packet);
            (self.len, self.segment, self.count) = (packet.len(), packet.len(), 1);
            self.send(&way)?;
        }
        Ok(())
    }

    /// What a full socket refuses is kept. What the kernel refuses otherwise counts as lost on the way.
    fn send(&mut self, way: &Addressing) -> Result<(), Unsent> {
        let send =
            |it: &mut Self| it.socket.send(way, packet::PORT, &it.bytes[..it.len], it.segment);
        if let Err(error) = send(self)
            && let Err(error) = if self.note_icmp_errors() { send(self) } else { Err(error) }
        {
            if error.kind() == io::ErrorKind::WouldBlock {
                self.unsent = Some((*way, UnsentPackets::new()));
                return Err(Unsent::Full);
            }
            if !self.note_icmp_errors() {
                self.on_error(&error, way);
            }
        }
        (self.len, self.count) = (0, 0);
        Ok(())
    }

    /// An ICMP error for an earlier packet fails the next call. Returns whether there was one.
    #[cold]
    fn note_icmp_errors(&mut self) -> bool {
        const MOST_HOSTS: usize = 16;
        let errors = self.socket.take_icmp_errors();
        for &(host, errno) in &errors {
            self.icmp_errors.retain(|(other, ..)| *other != host);
            self.icmp_errors.truncate(MOST_HOSTS - 1);
            self.icmp_errors.insert(0, (host, errno, clock::now()));
        }
        !errors.is_empty()
    }

    #[cold]
    fn on_error(&mut self, error: &io::Error, way: &Addressing) {
        let (errno, to) = (Errno::from_io_error(error), way.destination);
        match errno {
            // A queue's or a firewall's drop, which is the transport's business.
            Some(Errno::NOBUFS | Errno::PERM | Errno::CONNREFUSED) => return,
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
