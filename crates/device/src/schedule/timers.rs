//! Deadlines, which the background thread sees to. With none pending, no timer runs.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Instant;

use os::clock::{self, Timer};
use wire::Qpn;

use crate::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Alarm {
    Qp(Qpn),
    Cm,
    /// Some remote host's pause has ended.
    Hosts,
    /// Some socket has refused packets, and may have room by now.
    FullSocket,
    /// Try again to find a broker.
    Reconnect,
    /// A fault's time has come.
    Faults,
    /// Delayed packets are due.
    Arrivals,
    /// Something that chaos has kept back is due.
    Holds,
    /// See whether there is work, and whether the application still polls.
    Look,
    /// See whether the application has any thread left.
    LastThread,
}

pub(crate) struct Timers {
    pending: Mutex<BTreeSet<(Instant, Alarm)>>,
    timer: Timer,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        Ok(Self { pending: Mutex::default(), timer: Timer::new()? })
    }

    pub fn schedule(&self, deadline: Instant, alarm: Alarm) {
        let mut pending = lock(&self.pending);
        pending.insert((deadline, alarm));
        if pending.first() == Some(&(deadline, alarm)) {
            self.timer.set(Some(deadline));
        }
    }

    /// For an alarm that needs no more than one pending deadline, which is only ever a moment away.
    pub fn schedule_by(&self, deadline: Instant, alarm: Alarm) {
        let is_pending = lock(&self.pending).range(..=(deadline, alarm)).any(|it| it.1 == alarm);
        if !is_pending {
            self.schedule(deadline, alarm);
        }
    }

    /// Makes the background thread look for work now.
    pub fn wake_background(&self) {
        self.schedule(clock::now(), Alarm::Look);
    }

    pub fn cancel(&self, deadline: Instant, alarm: Alarm) {
        lock(&self.pending).remove(&(deadline, alarm));
    }

    /// Takes an alarm that is due, or else sets the timer for the next.
    pub fn take_due(&self, now: Instant) -> Option<Alarm> {
        let mut pending = lock(&self.pending);
        match pending.first() {
            Some(&(deadline, _)) if deadline <= now => pending.pop_first().map(|(_, alarm)| alarm),
            next => {
                self.timer.set(next.map(|&(deadline, _)| deadline));
                None
            }
        }
    }
}

impl AsFd for Timers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
