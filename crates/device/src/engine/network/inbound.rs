//! Taking packets off the socket, and deciding when their acknowledgements leave.
//!
//! An answer is usually posted right after a short message has been polled. Its acknowledgement
//! waits for that, so that the two leave in one system call.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use os::fork::Private;
use os::udp::{self, Received};
use rustix::event::epoll::{self, EventData, EventFlags};
use transport::roce::DropCause;
use wire::Qpn;
use wire::packet::{self, Body, Carrier, Header};

use super::{count_drop, tally};
use crate::engine::background::LEASE;
use crate::engine::mischief::Arrival;
use crate::engine::{Alarm, Engine};

/// The socket's token in the background thread's epoll set.
pub const TOKEN: u64 = u64::MAX;

/// More than this at once is a stream, whose sender waits for acknowledgements.
const SHORT: usize = 8 << 10;
/// Polls that find the socket empty before we conclude that no answer is coming.
const PATIENT_POLLS: u32 = 16;
/// So many empty polls in a row are a spin. A program that waits for events makes fewer.
const SPIN: u32 = 4;
/// Spins that end with a SEND before the polls take the socket over.
const SPINS_TO_TAKE_OVER: u32 = 4;
/// The background thread leaves a younger acknowledgement to the application's next post.
const GRACE: Duration = Duration::from_micros(300);
/// How long polls go on looking at a socket that brings nothing.
const QUIET: Duration = Duration::from_millis(100);

/// When acknowledgements may leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    Now,
    /// The background thread is sure to look again soon.
    MayWait,
}

/// What one read of the socket has brought.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Catch {
    Nothing,
    /// Its receiver must poll. The target of a WRITE may be watching its memory instead.
    Send,
    Other,
}

#[derive(Default)]
pub(super) struct Inbox {
    buffer: Box<[u8]>,
    /// Whether the next packet wakes the background thread. If not, that is on a timer or awake.
    watched: bool,
    expects_datagrams: bool,
    /// QPs that may be holding an acknowledgement back.
    owing: Vec<Qpn>,
    empty_polls: u32,
    /// Since the background thread or an armed CQ last asked for the socket to be watched.
    spins: u32,
    /// Since when the background thread has seen nothing arrive.
    quiet_since: Option<Instant>,
}

impl Engine {
    pub(in crate::engine) fn adopt_socket(&self, socket: OwnedFd) {
        let mut inbox = self.network.inbox.lock();
        // The socket outlives us, so it may have an earlier process's options.
        if self.network.socket.get().is_none()
            && udp::empty_foreign_datagrams(&socket, self.settings.local).is_ok()
            && udp::report_marks(&socket, inbox.expects_datagrams).is_ok()
        {
            tally::settle_at_exit();
            inbox.buffer = vec![0; 1 << 16].into();
            self.network.socket.get_or_init(|| Private::new(socket));
        }
    }

    /// Only a UD receive shows the whole IP header.
    pub fn expect_datagrams(&self) {
        let mut inbox = self.network.inbox.lock();
        if !std::mem::replace(&mut inbox.expects_datagrams, true)
            && let Some(socket) = self.network.socket.get()
        {
            // The same options were set when it was adopted.
            let _ = udp::report_marks(socket, true);
        }
    }

    /// Takes what one system call brings, for a poll. Returns whether there was anything.
    #[inline]
    pub(in crate::engine) fn poll_wire(&self) -> bool {
        self.network.is_active() && self.poll_socket()
    }

    fn poll_socket(&self) -> bool {
        let Some(mut inbox) = self.network.inbox.try_lock() else { return false };
        let acks = if inbox.watched { Acks::Now } else { Acks::MayWait };
        let catch = self.receive(&mut inbox, acks);
        if inbox.watched && catch == Catch::Send && inbox.empty_polls >= SPIN {
            self.count_spin(&mut inbox);
        }
        let received = catch != Catch::Nothing;
        inbox.empty_polls = if received { 0 } else { inbox.empty_polls.saturating_add(1) };
        if inbox.empty_polls == PATIENT_POLLS {
            self.pay_acks(&mut inbox, Duration::ZERO);
        }
        received
    }

    /// On a poller's core the background thread needs several time slices to grant a lease, and
    /// until then each acknowledgement would take a system call of its own.
    #[cold]
    fn count_spin(&self, inbox: &mut Inbox) {
        inbox.spins += 1;
        if inbox.spins == SPINS_TO_TAKE_OVER {
            self.timers.schedule(Instant::now() + LEASE, Alarm::Look);
            self.watch_socket(inbox, false);
        }
    }

    /// Takes a bounded run of what waits in the socket. Returns whether there was anything.
    pub(in crate::engine) fn drain_wire(&self, most: usize, acks: Acks) -> bool {
        if self.network.socket.get().is_none() {
            return false;
        }
        let mut inbox = self.network.inbox.lock();
        let reads = (0..most).take_while(|_| self.receive(&mut inbox, acks) != Catch::Nothing);
        let received = reads.count() > 0;
        if acks == Acks::Now {
            self.pay_acks(&mut inbox, Duration::ZERO);
        }
        received
    }

    /// For the background thread, before it sleeps. While polls hold a lease, packets do not wake
    /// it. Returns whether it must look again soon, because an acknowledgement is still owed.
    pub(in crate::engine) fn rest_wire(&self, leased: bool) -> bool {
        if self.network.socket.get().is_none() {
            return false;
        }
        let inbox = match leased {
            // A poller has it, and we are on a timer anyway.
            true => self.network.inbox.try_lock(),
            false => Some(self.network.inbox.lock()),
        };
        let Some(mut inbox) = inbox else { return true };
        self.pay_acks(&mut inbox, GRACE);
        if inbox.quiet_since.get_or_insert_with(Instant::now).elapsed() > QUIET {
            self.network.active.store(false, Relaxed);
        }
        let watch = !(leased && self.network.active.load(Relaxed));
        self.watch_socket(&mut inbox, watch);
        !inbox.owing.is_empty() || watch && !inbox.watched
    }

    /// For an application that is about to wait for an event.
    pub(in crate::engine) fn hand_wire_over(&self) {
        if self.network.socket.get().is_some() {
            let mut inbox = self.network.inbox.lock();
            self.pay_acks(&mut inbox, Duration::ZERO);
            self.watch_socket(&mut inbox, true);
        }
    }

    /// A socket in the set slows each packet's sender, even if no event is asked for.
    fn watch_socket(&self, inbox: &mut Inbox, watch: bool) {
        inbox.spins = 0;
        if inbox.watched != watch
            && let Some(socket) = self.network.socket.get()
        {
            let changed = match watch {
                true => epoll::add(&self.poller, socket, EventData::new_u64(TOKEN), EventFlags::IN),
                false => epoll::delete(&self.poller, socket),
            };
            inbox.watched ^= changed.is_ok();
        }
    }

    /// Sends the acknowledgements that have waited for `age`.
    fn pay_acks(&self, inbox: &mut Inbox, age: Duration) {
        if !inbox.owing.is_empty() {
            inbox
                .owing
                .retain(|&qpn| self.qps.with(qpn, |live| live.pay_ack(self, age)) == Some(false));
            tally::set_owes_acks(!inbox.owing.is_empty());
        }
    }

    #[inline]
    fn receive(&self, inbox: &mut Inbox, acks: Acks) -> Catch {
        let Some(socket) = self.network.socket.get() else { return Catch::Nothing };
        let Some(received) = udp::receive(socket, &mut inbox.buffer) else { return Catch::Nothing };
        inbox.quiet_since = None;
        if !self.network.active.load(Relaxed) {
            self.network.active.store(true, Relaxed);
        }
        let may_wait = acks == Acks::MayWait && received.len <= SHORT;
        let (bytes, owing) = (&inbox.buffer[..received.len], &mut inbox.owing);
        if self.intercepts() && !bytes.is_empty() {
            for packet in bytes.chunks(received.segment) {
                for _ in 0..self.intercept(Arrival::Packet(received, packet.into())) {
                    self.dispatch(&received, packet, may_wait, owing);
                }
            }
            Catch::Other
        } else {
            self.dispatch(&received, bytes, may_wait, owing)
        }
    }

    pub(in crate::engine) fn dispatch_held(&self, received: &Received, packet: &[u8]) {
        self.dispatch(received, packet, false, &mut self.network.inbox.lock().owing);
    }

    fn dispatch(
        &self,
        received: &Received,
        bytes: &[u8],
        may_wait: bool,
        owing: &mut Vec<Qpn>,
    ) -> Catch {
        let way = &received.way;
        // The address is for what was queued before the kernel began to empty such datagrams.
        if self.settings.local
            && (bytes.is_empty() || self.host().owner(way.source.into()).is_none())
        {
            count_drop(DropCause::OtherHost, way.source);
            return Catch::Other;
        }
        if bytes.is_empty() {
            count_drop(DropCause::Truncated, way.source);
            return Catch::Other;
        }
        let (carrier, mut next_id) =
            (Carrier::new(way.source, received.source_port, way.destination), 0);
        let mut packets = bytes
            .chunks(received.segment)
            .filter_map(|packet| {
                check(packet, &carrier, &mut next_id)
                    .map_err(|cause| count_drop(cause, way.source))
                    .ok()
            })
            .peekable();
        if way.destination.is_multicast() {
            packets.for_each(|packet| self.on_multicast_packet(way, packet));
            return Catch::Send;
        }
        let mut catch = Catch::Other;
        while let Some(mut first) = packets.next() {
            if matches!(first.0.body, Body::Send { .. } | Body::Datagram { .. }) {
                catch = Catch::Send;
            }
            // An acknowledgement that waited for an answer is older than that answer.
            let is_ack = |(header, _): &(Header, _)| matches!(header.body, Body::Ack(_));
            let qpn = first.0.destination;
            let mut second = packets.next_if(|(header, _)| header.destination == qpn);
            if let Some(second) =
                second.as_mut().filter(|it| is_ack(it) && !first.0.body.is_response())
            {
                std::mem::swap(&mut first, second);
            }
            let rest =
                std::iter::from_fn(|| packets.next_if(|(header, _)| header.destination == qpn));
            let mut run = std::iter::once(first).chain(second).chain(rest);
            match self.qps.with(qpn, |live| live.on_packets(self, way, &mut run, may_wait, owing)) {
                None => run.for_each(|_| count_drop(DropCause::UnknownQp, way.source)),
                Some(window) => window.iter().for_each(|window| self.give_turns(window)),
            }
        }
        if !owing.is_empty() {
            tally::set_owes_acks(true);
        }
        catch
    }
}

#[inline]
fn check<'a>(
    packet: &'a [u8],
    carrier: &Carrier,
    next_id: &mut u16,
) -> Result<(Header, &'a [u8]), DropCause> {
    let decoded = packet::decode(packet);
    if decoded != Err(packet::Malformed::Truncated) {
        *next_id = carrier.verify(packet, *next_id).ok_or(DropCause::Icrc)?.wrapping_add(1);
    }
    let (header, payload) = decoded?;
    header.is_in_default_partition().then_some((header, payload)).ok_or(DropCause::Pkey)
}
