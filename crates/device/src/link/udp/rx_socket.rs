//! The socket on which this process's packets arrive: who reads it, and when ACKs leave.
//!
//! An answer is usually posted right after a short message has been polled. The message's ACK waits
//! for that, so that the two leave in one system call.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use os::clock;
use os::fork::Private;
use os::lock::Lock;
use os::udp::{self, Received};
use progress::Work;
use progress::tuning::*;
use rustix::event::epoll::{self, EventData, EventFlags};
use wire::Qpn;

use super::receive::{Dispatch, Handled, Owing};
use super::{Connection, exit};
use crate::inject::Arrival;
use crate::link::interface::Qps;
use crate::schedule::Alarm;
use crate::services::Services;

/// The socket's token in the background thread's epoll set.
pub(crate) const TOKEN: u64 = u64::MAX;

/// What a socket is taken to hold, where the kernel does not say.
const LARGE_BUFFER: u32 = 16 << 20;
const MOST_UNFINISHED: usize = 256;
const READS_WHEN_BEHIND: usize = 16 * READS_PER_TURN;
const BEHIND_AFTER_OVERFLOW: Duration = Duration::from_secs(1);

/// When ACKs may leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Acks {
    Now,
    /// Only those may wait whose request came with an ACK. That peer has answered us, and would stop
    /// polling if it got our ACK before our answer.
    MayWaitInPingPong,
    /// The background thread is sure to look again soon.
    MayWait,
}

#[derive(Default)]
pub(crate) struct RxSocket {
    /// The member of the port's group that gets the packets for our slot, once we have asked.
    socket: OnceLock<Private<OwnedFd>>,
    /// Whether packets have come lately, so that polls should look for more.
    is_active: AtomicBool,
    /// Whether it has overflowed lately. Polls then read on, whatever they have found.
    is_behind: AtomicBool,
    /// One thread reads at a time, or a QP's packets could overtake each other.
    reader: Lock<Reader>,
}

#[derive(Default)]
struct Reader {
    buffer: Box<[u8]>,
    /// A lower bound on the memory that all datagrams so far have taken in the socket.
    memory_read: u64,
    /// `memory_read` at the last look at overflows, and at the end of what had filled the socket then.
    looked_at: u64,
    congested_until: u64,
    /// Whether the next packet wakes the background thread. If not, that is on a timer or awake.
    is_watched: bool,
    /// The QPs whose latest packets have left a message unfinished, and the socket's count of overflows.
    unfinished: Vec<Qpn>,
    overflows: Option<u32>,
    owing: Owing,
    empty_polls: u32,
    behind_until: Option<Instant>,
    overflows_at_last_look: Option<u32>,
    /// Since the background thread or an armed CQ last asked for the socket to be watched.
    spins: u32,
    /// Since when the background thread has seen nothing arrive.
    quiet_since: Option<Instant>,
}

impl RxSocket {
    pub(super) fn is_open(&self) -> bool {
        self.socket.get().is_some()
    }

    #[inline(always)]
    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        self.is_behind.load(Relaxed)
    }

    pub fn adopt(&self, services: &Services, socket: OwnedFd) {
        let mut reader = self.reader.lock();
        // The socket outlives us, so it may have an earlier process's options.
        if !self.is_open() && udp::empty_foreign_datagrams(&socket, services.settings.local).is_ok()
        {
            exit::flush_at_exit();
            reader.overflows = udp::overflows(&socket);
            reader.overflows_at_last_look = reader.overflows;
            reader.buffer = vec![0; 1 << 16].into();
            self.socket.get_or_init(|| Private::new(socket));
        }
    }

    /// Chooses whether the socket gets the host's multicast packets, if it is open.
    pub fn overhear_multicast(&self, on: bool) -> io::Result<()> {
        self.socket.get().map_or(Ok(()), |socket| os::multicast::overhear(socket, on))
    }

    #[inline(never)]
    pub(super) fn poll(
        &self,
        to: &Dispatch<impl Qps<Connection>>,
        is_satisfied: impl Fn() -> bool,
    ) -> Work {
        let Some(mut reader) = self.reader.try_lock() else { return Work::NONE };
        let is_spinning = reader.empty_polls >= EMPTY_POLLS_OF_SPIN;
        let acks =
            if reader.is_watched && !is_spinning { Acks::MayWaitInPingPong } else { Acks::MayWait };
        let Some(Handled { mut work, has_send, .. }) = self.read(to, &mut reader, acks) else {
            reader.empty_polls = reader.empty_polls.saturating_add(1);
            if reader.empty_polls == EMPTY_POLLS_BEFORE_ACK {
                send_delayed_acks(to, &mut reader, Duration::ZERO);
            }
            return Work::NONE;
        };
        reader.empty_polls = 0;
        if is_spinning && has_send && reader.is_watched {
            self.count_spin(to.services, &mut reader);
        }
        // A thread that floods its peer must also keep up with the peer's flood, or RC would starve.
        for reads in 1..READS_WHEN_BEHIND {
            if !self.is_behind() && (ends_turn(reads, work) || is_satisfied()) {
                break;
            }
            let Some(more) = self.read(to, &mut reader, acks) else { break };
            work += more.work;
        }
        // The background thread may be asleep with no timer.
        if reader.is_watched && !reader.owing.is_empty() {
            to.services.timers.schedule_by(clock::now() + LEASE, Alarm::Look);
        }
        work
    }

    /// On a poller's core the background thread needs several time slices to grant a lease, and
    /// until then each ACK would take a system call of its own.
    #[cold]
    fn count_spin(&self, services: &Services, reader: &mut Reader) {
        reader.spins += 1;
        if reader.spins == SPINS_TO_TAKE_SOCKET {
            services.timers.schedule(clock::now() + LEASE, Alarm::Look);
            self.watch(services, reader, false);
        }
    }

    /// Reads all that has arrived so far, and not all of a stream that goes on arriving. Others get
    /// the lock, and `between` runs, after each turn.
    pub(super) fn drain_all(
        &self,
        to: &Dispatch<impl Qps<Connection>>,
        acks: Acks,
        mut between: impl FnMut(),
    ) {
        let Some(socket) = self.socket.get() else { return };
        let end = {
            let reader = self.reader.lock();
            reader.memory_read + u64::from(udp::queued_memory(socket).unwrap_or(LARGE_BUFFER))
        };
        while !self.drain(to, acks).1 && self.reader.lock().memory_read < end {
            between();
        }
    }

    /// Reads for one turn. Also returns whether that has emptied the socket.
    pub(super) fn drain(&self, to: &Dispatch<impl Qps<Connection>>, acks: Acks) -> (Work, bool) {
        if !self.is_open() {
            return (Work::NONE, true);
        }
        let mut reader = self.reader.lock();
        let (mut work, mut reads) = (Work::NONE, 0);
        while !ends_turn(reads, work)
            && let Some(handled) = self.read(to, &mut reader, acks)
        {
            (work, reads) = (work + handled.work, reads + 1);
        }
        let is_empty = !ends_turn(reads, work);
        if acks == Acks::Now {
            send_delayed_acks(to, &mut reader, Duration::ZERO);
        }
        if !is_empty {
            // Beside threads that never rest, the background thread may get too little time.
            self.look_at_overflows(&mut reader);
        }
        (work, is_empty)
    }

    /// Unless the socket `is_watched`, packets do not wake the background thread. Returns whether
    /// that must look again soon all the same.
    pub(super) fn rest(&self, to: &Dispatch<impl Qps<Connection>>, is_watched: bool) -> bool {
        if !self.is_open() {
            return false;
        }
        // If a poller has the lock, we are on a timer anyway.
        let reader = if is_watched { Some(self.reader.lock()) } else { self.reader.try_lock() };
        let Some(mut reader) = reader else { return true };
        send_delayed_acks(to, &mut reader, ACK_DELAY);
        // During a lease the polls do the reading, and may be leaving too much.
        if !is_watched || self.is_behind() {
            self.look_at_overflows(&mut reader);
        }
        if clock::now() - *reader.quiet_since.get_or_insert_with(clock::now) > QUIET_SOCKET {
            self.is_active.store(false, Relaxed);
        }
        let watch = is_watched || !self.is_active();
        self.watch(to.services, &mut reader, watch);
        !reader.owing.is_empty() || watch && !reader.is_watched
    }

    /// For an application that is about to wait for an event.
    pub(super) fn hand_over(&self, to: &Dispatch<impl Qps<Connection>>) {
        if self.is_open() {
            let mut reader = self.reader.lock();
            send_delayed_acks(to, &mut reader, Duration::ZERO);
            self.watch(to.services, &mut reader, true);
        }
    }

    pub(super) fn receive_delayed(
        &self,
        to: &Dispatch<impl Qps<Connection>>,
        received: &Received,
        packet: &[u8],
    ) {
        to.packets(received, packet, &mut self.reader.lock().owing);
    }

    /// A socket in the set slows each packet's sender, even if no event is asked for.
    fn watch(&self, services: &Services, reader: &mut Reader, watch: bool) {
        reader.spins = 0;
        if let Some(socket) = self.socket.get().filter(|_| reader.is_watched != watch) {
            let changed = match watch {
                true => {
                    epoll::add(&services.epoll, socket, EventData::new_u64(TOKEN), EventFlags::IN)
                }
                false => epoll::delete(&services.epoll, socket),
            };
            reader.is_watched ^= changed.is_ok();
        }
    }

    fn look_at_overflows(&self, reader: &mut Reader) {
        let (overflows, now) = (self.socket.get().and_then(udp::overflows), clock::now());
        if std::mem::replace(&mut reader.overflows_at_last_look, overflows) != overflows {
            reader.behind_until = Some(now + BEHIND_AFTER_OVERFLOW);
            let queued = self.socket.get().and_then(udp::queued_memory).unwrap_or(0);
            reader.congested_until = reader.memory_read + u64::from(queued);
        }
        reader.looked_at = reader.memory_read;
        self.is_behind.store(reader.behind_until.is_some_and(|until| now < until), Relaxed);
    }

    #[inline]
    fn read(
        &self,
        to: &Dispatch<impl Qps<Connection>>,
        reader: &mut Reader,
        acks: Acks,
    ) -> Option<Handled> {
        let socket = self.socket.get()?;
        let Some(received) = udp::receive(socket, &mut reader.buffer) else {
            reader.congested_until = 0;
            if !reader.unfinished.is_empty() {
                check_for_overflow(to, socket, reader);
            }
            return None;
        };
        reader.quiet_since = None;
        reader.memory_read += (received.len + udp::LEAST_OVERHEAD) as u64;
        if self.is_behind()
            && reader.memory_read - reader.looked_at >= BYTES_BETWEEN_OVERFLOW_CHECKS
        {
            self.look_at_overflows(reader);
        }
        let may_delay = received.len <= LONGEST_ANSWERABLE && to.services.has_fast_paths();
        let to = &Dispatch {
            is_congested: reader.memory_read <= reader.congested_until,
            acks: if may_delay { acks } else { Acks::Now },
            ..*to
        };
        if !self.is_active() {
            self.is_active.store(true, Relaxed);
        }
        let (bytes, owing) = (&reader.buffer[..received.len], &mut reader.owing);
        let mut handled = Handled { work: Work::SYSTEM_CALL, ..Handled::default() };
        let Services { netem, timers, host, .. } = to.services;
        if netem.intercepts() && !bytes.is_empty() {
            for packet in bytes.chunks(received.segment) {
                for _ in 0..netem.intercept(Arrival::Packet(received, packet.into()), host, timers)
                {
                    let latest = to.packets(&received, packet, owing);
                    let (work, has_send) =
                        (handled.work + latest.work, handled.has_send || latest.has_send);
                    handled = Handled { work, has_send, ..latest };
                }
            }
        } else {
            handled = to.packets(&received, bytes, owing);
        }
        if let Some(qpn) = handled.unfinished.filter(|qpn| reader.unfinished.last() != Some(qpn)) {
            // Under a load that never lets the socket run empty, later packets show any gap.
            if reader.unfinished.len() == MOST_UNFINISHED {
                reader.unfinished.clear();
            }
            reader.unfinished.push(qpn);
        }
        if !reader.owing.is_empty() {
            exit::set_owes_acks(true);
        }
        Some(handled)
    }
}

#[inline]
fn ends_turn(reads: usize, work: Work) -> bool {
    reads >= READS_PER_TURN || work >= Work::WIRE_TURN
}

/// For a socket that has been read empty.
#[inline(never)]
fn check_for_overflow(to: &Dispatch<impl Qps<Connection>>, socket: &OwnedFd, reader: &mut Reader) {
    let before = std::mem::replace(&mut reader.overflows, udp::overflows(socket));
    reader
        .unfinished
        .drain(..)
        .filter(|_| reader.overflows != before)
        .for_each(|qpn| to.report_overflow(qpn));
}

fn send_delayed_acks(to: &Dispatch<impl Qps<Connection>>, reader: &mut Reader, age: Duration) {
    if !reader.owing.is_empty() {
        to.send_delayed_acks(&mut reader.owing, age);
        exit::set_owes_acks(!reader.owing.is_empty());
    }
}
