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
    pending: Mutex<Pending>,
    timer: Timer,
}

#[derive(Default)]
struct Pending {
    alarms: BTreeSet<(Instant, Alarm)>,
    /// What the timer is set to. It may be earlier than every alarm, since one wake-up in vain is
    /// cheaper than a system call for each alarm that moves.
    timer_deadline: Option<Instant>,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        Ok(Self { pending: Mutex::default(), timer: Timer::new()? })
    }

    pub fn schedule(&self, deadline: Instant, alarm: Alarm) {
        let mut pending = lock(&self.pending);
        pending.alarms.insert((deadline, alarm));
        if pending.timer_deadline.is_none_or(|set| deadline < set) {
            pending.timer_deadline = Some(deadline);
            self.timer.set(Some(deadline));
        }
    }

    /// For an alarm that needs no more than one pending deadline, which is only ever a moment away.
    pub fn schedule_by(&self, deadline: Instant, alarm: Alarm) {
        let is_pending =
            lock(&self.pending).alarms.range(..=(deadline, alarm)).any(|it| it.1 == alarm);
        if !is_pending {
            self.schedule(deadline, alarm);
        }
    }

    /// Makes the background thread look for work now.
    pub fn wake_background(&self) {
        self.schedule(clock::now(), Alarm::Look);
    }

    pub fn cancel(&self, deadline: Instant, alarm: Alarm) {
        lock(&self.pending).alarms.remove(&(deadline, alarm));
    }

    /// Takes an alarm that is due, or else sets the timer for the next.
    pub fn take_due(&self, now: Instant) -> Option<Alarm> {
        let Pending { alarms, timer_deadline } = &mut *lock(&self.pending);
        match alarms.first() {
            Some(&(deadline, _)) if deadline <= now => alarms.pop_first().map(|(_, alarm)| alarm),
            next => {
                *timer_deadline = next.map(|&(deadline, _)| deadline);
                self.timer.set(*timer_deadline);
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustix::time::timerfd_gettime;

    use super::*;

    #[test]
    fn the_timer_is_set_only_for_an_earlier_alarm_or_after_a_look() {
        let (timers, now) = (Timers::new().unwrap(), clock::now());
        let after = |hours| now + Duration::from_hours(hours);
        let hours_left = || timerfd_gettime(&timers).unwrap().it_value.tv_sec / 3600 + 1;
        timers.schedule(after(2), Alarm::Cm);
        timers.cancel(after(2), Alarm::Cm);
        timers.schedule(after(3), Alarm::Cm);
        assert_eq!(hours_left(), 2);
        timers.schedule(after(1), Alarm::Hosts);
        assert_eq!(hours_left(), 1);
        assert_eq!([(); 2].map(|()| timers.take_due(after(1))), [Some(Alarm::Hosts), None]);
        assert_eq!(hours_left(), 3);
    }
}
