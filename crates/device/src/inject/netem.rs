//! Network faults. They act on what arrives, so a peer outside the run is never sent a bad packet,
//! and what a process has sent is not lost when it exits.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use control::tap::Direction;
use control::{Aim, Fault, FaultSpec, PacketFault, PortHolder};
use os::clock;
use os::udp::Received;
use transport::roce::DropCause;
use wire::cm::Datagram;
use wire::packet;

use super::faults;
use crate::diag::{Capture, count_drop};
use crate::host::HostView;
use crate::lock;
use crate::schedule::{Alarm, Timers};

/// How far a reordered packet falls behind.
const OVERTAKEN_FOR: Duration = Duration::from_micros(300);
/// Beyond this many, delayed packets are lost, as in a switch.
const MOST_HELD: usize = 16_384;

#[derive(Clone)]
pub(crate) enum Arrival {
    Packet(Received, Vec<u8>),
    Cm(Box<Datagram>, Option<PortHolder>),
}

#[derive(Default)]
pub(crate) struct Netem {
    capture: Option<Arc<Capture>>,
    intercepts: AtomicBool,
    /// That of a delay for all traffic, which the local link follows too.
    delay_nanoseconds: AtomicU64,
    /// By when each is due, and then by when it came.
    held: Mutex<BTreeMap<(Instant, Instant), Vec<Arrival>>>,
}

impl Netem {
    pub fn new(capture: Option<Arc<Capture>>) -> Self {
        Self { capture, ..Self::default() }
    }

    pub fn follow(&self, faults: &[FaultSpec]) {
        let delay = faults.iter().find_map(|spec| match spec.fault {
            Fault::Delay(time) if !spec.needs_packets() => Some(time.as_nanos() as u64),
            _ => None,
        });
        let hits_packets = faults.iter().any(FaultSpec::needs_packets);
        self.intercepts.store(hits_packets || delay.is_some() || self.capture.is_some(), Relaxed);
        self.delay_nanoseconds.store(delay.unwrap_or(0), Relaxed);
    }

    /// Whether arrivals must pass through [`Self::intercept`].
    #[inline(always)]
    pub fn intercepts(&self) -> bool {
        self.intercepts.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_delaying(&self) -> bool {
        self.delay_nanoseconds.load(Relaxed) != 0
    }

    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay_nanoseconds.load(Relaxed))
    }

    /// Captures an arrival and applies the faults. Returns how many copies to handle now.
    #[cold]
    pub fn intercept(&self, arrival: Arrival, host: &HostView, timers: &Timers) -> usize {
        let (source, destination, peer) = match &arrival {
            Arrival::Packet(Received { way, source_port, .. }, bytes) => {
                self.capture
                    .iter()
                    .for_each(|it| it.packet(Direction::Received, way, *source_port, bytes));
                let peer = match packet::decode(bytes) {
                    Ok((header, _)) => host.peer_of(header.destination, way.source.into()),
                    Err(_) => way.source.into(),
                };
                (way.source, way.destination.into(), peer)
            }
            Arrival::Cm(datagram, _) => {
                self.capture.iter().for_each(|it| it.cm(Direction::Received, datagram));
                (datagram.source.ip(), datagram.destination, datagram.source)
            }
        };
        let view = host.aim_view();
        let is_hit = |aim: &Aim| view.is_hit_at(aim, destination, peer);
        let [lost, corrupt, doubled, overtaken] =
            [PacketFault::Loss, PacketFault::Corrupt, PacketFault::Duplicate, PacketFault::Reorder]
                .map(|fault| faults::should_inject(fault, is_hit));
        if corrupt && !lost {
            count_drop(DropCause::Icrc, source);
        }
        let copies = if lost || corrupt { 0 } else { 1 + usize::from(doubled) };
        let wait = faults::delay(is_hit) + if overtaken { OVERTAKEN_FOR } else { Duration::ZERO };
        if wait.is_zero() || copies == 0 {
            return copies;
        }
        let (mut held, now) = (lock(&self.held), clock::now());
        if held.len() < MOST_HELD {
            held.entry((now + wait, now)).or_default().extend(std::iter::repeat_n(arrival, copies));
            timers.schedule(now + wait, Alarm::Arrivals);
        }
        0
    }

    /// Keeps a CM message for `wait`, and for as long as any earlier one.
    pub fn hold_in_order(&self, arrival: Arrival, wait: Duration, timers: &Timers) {
        let (mut held, now) = (lock(&self.held), clock::now());
        let is_cm = |arrivals: &Vec<Arrival>| matches!(arrivals[..], [.., Arrival::Cm(..)]);
        let earlier = held.iter().rfind(|(_, arrivals)| is_cm(arrivals)).map(|((due, _), _)| *due);
        let due = earlier.unwrap_or(now).max(now + wait);
        held.entry((due, now)).or_default().push(arrival);
        timers.schedule(due, Alarm::Arrivals);
    }

    /// The delayed arrivals whose time has come, in order.
    pub fn take_due(&self, now: Instant) -> impl Iterator<Item = Arrival> {
        let next = move || {
            lock(&self.held).first_entry().filter(|it| it.key().0 <= now).map(|it| it.remove())
        };
        std::iter::from_fn(next).flatten()
    }
}
