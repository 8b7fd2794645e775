//! Network faults, which befall what arrives. So a peer outside the run is never sent a bad packet,
//! and what a process has sent is not lost when it exits.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use control::tap::Direction;
use control::{Fault, Mishap, PortHolder};
use os::udp::Received;
use transport::roce::DropCause;
use wire::cm::Datagram;

use super::network::count_drop;
use super::{Alarm, Engine};
use crate::{faults, lock};

/// How far a reordered packet falls behind.
const OVERTAKEN_FOR: Duration = Duration::from_micros(300);
/// Beyond this many, delayed packets are lost, as in a switch.
const MOST_HELD: usize = 16_384;

#[derive(Clone)]
pub(super) enum Arrival {
    Packet(Received, Vec<u8>),
    Cm(Box<Datagram>, Option<PortHolder>),
}

#[derive(Default)]
pub(super) struct Mischief {
    /// Whether arrivals must pass through here.
    intercepts: AtomicBool,
    delay_nanoseconds: AtomicU64,
    /// By when each is due, and then by when it came.
    held: Mutex<BTreeMap<(Instant, Instant), Vec<Arrival>>>,
}

impl Engine {
    pub(super) fn plan_mischief(&self, faults: &[Fault]) {
        let delay = faults.iter().find_map(|fault| match fault {
            Fault::Delay(time) => Some(time.as_nanos() as u64),
            _ => None,
        });
        let is_random = faults.iter().any(|fault| fault.is_random());
        let intercepts = is_random || delay.is_some() || self.capture.is_some();
        self.mischief.intercepts.store(intercepts, Relaxed);
        if self.mischief.delay_nanoseconds.swap(delay.unwrap_or(0), Relaxed) == 0 && delay.is_some()
        {
            // A peer's direct copies would not wait.
            self.qps.for_each(|live| live.revoke(self));
        }
    }

    #[inline(always)]
    pub(super) fn intercepts(&self) -> bool {
        self.mischief.intercepts.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_delaying(&self) -> bool {
        self.mischief.delay_nanoseconds.load(Relaxed) != 0
    }

    pub(super) fn delay(&self) -> Duration {
        Duration::from_nanos(self.mischief.delay_nanoseconds.load(Relaxed))
    }

    /// Returns how many copies of it the caller is to handle now.
    #[cold]
    pub(super) fn intercept(&self, arrival: Arrival) -> usize {
        let source = match &arrival {
            Arrival::Packet(Received { way, source_port, .. }, bytes) => {
                self.capture
                    .iter()
                    .for_each(|it| it.packet(Direction::Received, way, *source_port, bytes));
                way.source
            }
            Arrival::Cm(datagram, _) => {
                self.capture.iter().for_each(|it| it.cm(Direction::Received, datagram));
                datagram.source.ip()
            }
        };
        let [lost, corrupt, doubled, overtaken] =
            [Mishap::Loss, Mishap::Corrupt, Mishap::Duplicate, Mishap::Reorder]
                .map(faults::befalls);
        if corrupt && !lost {
            count_drop(DropCause::Icrc, source);
        }
        let copies = if lost || corrupt { 0 } else { 1 + usize::from(doubled) };
        let wait = self.delay() + if overtaken { OVERTAKEN_FOR } else { Duration::ZERO };
        if wait.is_zero() || copies == 0 {
            return copies;
        }
        let (mut held, now) = (lock(&self.mischief.held), Instant::now());
        if held.len() < MOST_HELD {
            held.entry((now + wait, now)).or_default().extend(std::iter::repeat_n(arrival, copies));
            self.timers.schedule(now + wait, Alarm::Arrivals);
        }
        0
    }

    pub(super) fn on_cm_message(&self, datagram: Box<Datagram>, listener: Option<PortHolder>) {
        let mut copies = 1;
        if self.intercepts() {
            // Data that was sent before it must not begin to wait after it.
            self.catch_up();
            copies = self.intercept(Arrival::Cm(datagram.clone(), listener));
        }
        std::iter::repeat_n(*datagram, copies)
            .for_each(|it| self.cm.on_datagram(self, it, listener));
    }

    pub(super) fn release_arrivals(&self, now: Instant) {
        let next = || {
            lock(&self.mischief.held)
                .first_entry()
                .filter(|it| it.key().0 <= now)
                .map(|it| it.remove())
        };
        for arrival in std::iter::from_fn(next).flatten() {
            match arrival {
                Arrival::Packet(received, bytes) => self.dispatch_held(&received, &bytes),
                Arrival::Cm(datagram, listener) => {
                    self.drain_peers();
                    self.cm.on_datagram(self, *datagram, listener);
                }
            }
        }
    }
}
