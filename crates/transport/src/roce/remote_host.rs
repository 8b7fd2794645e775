//! What the QPs to one host share: a window, a round trip, a budget of probes, and turns at them.

use std::time::{Duration, Instant};

use progress::RunQueue;
use progress::tuning::{FULL_SOCKET_PAUSE, PROBE_DELAY_WHEN_CONGESTED};
use wire::{Mtu, Qpn};

use super::round_trip::RoundTrip;
use super::window::Window;

/// The wire bytes of the probes that may be unanswered. It is a third of a default socket buffer, in
/// which a short packet takes three times its wire bytes. Under congestion, half the window is the limit.
const PROBE_BUDGET: u64 = 32 << 10;
/// The budget is renewed at least this often, so a host that comes back is found within a timeout.
const LONGEST_PROBE_PERIOD: Duration = Duration::from_millis(100);

/// What a QP waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Window,
    Probe,
}

#[derive(Default)]
pub struct RemoteHost {
    pub(super) window: Window,
    pub(super) round_trip: RoundTrip,
    /// By [`Need`].
    waiting: [RunQueue<Qpn>; 2],
    /// The wire bytes of this period's unanswered probes, and when the period ends.
    probes: Option<(u64, Instant)>,
    /// Periods in a row in which no probe was answered.
    silent_periods: u32,
    /// Our socket was full, so nothing is sent until then.
    paused_until: Option<Instant>,
    /// The deadline that the caller has been told of.
    alarm: Option<Instant>,
}

impl RemoteHost {
    /// The wire bytes of all QPs that are in flight.
    pub fn in_flight(&self) -> u64 {
        self.window.used()
    }

    #[inline]
    fn has_room(&self, need: Need, share: u64) -> bool {
        self.paused_until.is_none()
            && match need {
                Need::Window => self.window.has_room(share),
                Need::Probe => self.probes.is_none_or(|(wire_bytes, _)| {
                    wire_bytes < PROBE_BUDGET.min(self.window.size() / 2)
                }),
            }
    }

    #[inline]
    fn due(&self) -> Option<Need> {
        let is_due =
            |need: &Need| !self.waiting[*need as usize].is_empty() && self.has_room(*need, 0);
        [Need::Probe, Need::Window].into_iter().find(is_due)
    }

    /// Whether a QP waits although there is room. Whoever has used the host last sees to that.
    #[inline]
    pub fn has_turn_due(&self) -> bool {
        self.due().is_some()
    }

    /// The QP to call [`super::Connection::take_turn`] on, if it still exists.
    pub fn next_turn(&mut self) -> Option<Qpn> {
        self.waiting[self.due()? as usize].pop()
    }

    /// When [`Self::on_timer`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let probes_wait = !self.waiting[Need::Probe as usize].is_empty();
        self.paused_until.or(self.probes.filter(|_| probes_wait).map(|(_, end)| end))
    }

    /// The deadline, unless the caller has been given that one or an earlier one.
    #[inline]
    pub fn take_new_deadline(&mut self) -> Option<Instant> {
        let deadline = self.deadline().filter(|it| self.alarm.is_none_or(|alarm| *it < alarm))?;
        Some(*self.alarm.insert(deadline))
    }

    pub fn on_timer(&mut self, now: Instant) {
        self.alarm.take_if(|alarm| *alarm <= now);
        self.paused_until.take_if(|until| *until <= now);
        self.renew_probes(now);
    }

    fn renew_probes(&mut self, now: Instant) {
        if self.probes.take_if(|(_, end)| *end <= now).is_some() {
            self.silent_periods = self.silent_periods.saturating_add(1);
        }
    }

    pub(super) fn wait(&mut self, qpn: Qpn, need: Need) {
        self.waiting[need as usize].push(qpn);
    }

    /// Whether QPs wait for room in the window.
    #[inline]
    pub fn is_contended(&self) -> bool {
        !self.waiting[Need::Window as usize].is_empty()
    }

    /// The wire bytes that a QP with a `share` of the window may send now. Nobody overtakes those who wait.
    #[inline]
    pub(super) fn allowance(
        &mut self,
        (need, share): (Need, u64),
        has_turn: bool,
        mtu: Mtu,
        now: Instant,
    ) -> u64 {
        if need == Need::Probe {
            self.renew_probes(now);
        }
        let others_wait = !self.waiting[need as usize].is_empty();
        match need {
            _ if !self.has_room(need, share) || others_wait && !has_turn => 0,
            Need::Probe => 1,
            Need::Window if others_wait => self.window.room(mtu).1,
            Need::Window => self.window.room(mtu).0,
        }
    }

    /// A congested host may be silent only because it has lost its core, and probes would then fill its socket.
    #[inline]
    pub(super) fn probe_delay(&self, probes: u32, now: Instant) -> Duration {
        let usual = self.round_trip.probe_delay(probes);
        if self.window.has_had_cnp_lately(now) {
            usual.max(PROBE_DELAY_WHEN_CONGESTED)
        } else {
            usual
        }
    }

    pub(super) fn on_probe_sent(&mut self, wire_bytes: u64, now: Instant) {
        let period = self.probe_delay(self.silent_periods, now).min(LONGEST_PROBE_PERIOD);
        self.probes.get_or_insert((0, now + period)).0 += wire_bytes;
    }

    pub(super) fn on_probe_answered(&mut self, wire_bytes: u64) {
        self.silent_periods = 0;
        self.probes.iter_mut().for_each(|(sent, _)| *sent = sent.saturating_sub(wire_bytes));
    }

    pub(super) fn on_full_socket(&mut self, now: Instant) {
        self.paused_until.get_or_insert(now + FULL_SOCKET_PAUSE);
    }
}
