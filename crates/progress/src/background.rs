//! When the background thread works, and how long it sleeps.
//!
//! Being woken for each message costs several microseconds, which a polling application should not
//! pay. But nobody announces their last poll. So polls that fill most of the time earn a *lease*:
//! while it lasts, peers do not wake the thread, and it only checks on a timer that the polls go on.
//! Polls that are further apart earn none, and so never keep the thread from serving peers.

use std::time::Duration;

use crate::Work;
use crate::tuning::*;

/// What the application has done since the last look.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    pub has_polled: bool,
    /// It has armed a CQ, and so is about to wait for an event.
    pub has_armed: bool,
    /// How much time its polls have filled, and when it last said so.
    pub covered: Duration,
    pub covered_at: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The work is left to the application's polls.
    pub is_leased: bool,
    /// The application is likely to post an answer soon, which an ACK can travel with.
    pub expects_answers: bool,
    /// It is time to stop looking at the local peers that have sent nothing since the last time.
    pub checks_quiet_peers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Look again at once. Peers need not wake the thread.
    StayAwake,
    /// The same after a yield, since a stream has paused and its sender may need this core.
    Yield,
    /// Look again after [`LEASE`]. Peers need not wake the thread.
    UntilLeaseEnds,
    /// Ask peers for a wake-up, look for work once more, and sleep.
    UntilWoken,
}

#[derive(Debug, Default)]
pub struct Background {
    period_start: Duration,
    covered: Duration,
    leased_since: Option<Duration>,
    /// How long the lease that has ended at this look had lasted.
    ended_lease: Option<Duration>,
    /// The last lease ran out with no backlog, as when the polling thread has lost its core.
    was_harmless: bool,
    ban: Duration,
    banned_until: Duration,
    /// Looks in a row that found the application doing nothing.
    absences: u32,
    worked_at: Option<Duration>,
    /// Since it last slept.
    worked: Work,
    quiet_peers_checked_at: Duration,
}

impl Background {
    /// Call it each time that the thread wakes, and [`Self::rest`] after the work.
    pub fn look(&mut self, now: Duration, observed: Observed) -> Plan {
        let Observed { has_polled, has_armed, covered, covered_at } = observed;
        self.absences = if has_polled || has_armed { 0 } else { self.absences.saturating_add(1) };
        self.covered += covered;
        let period = now.saturating_sub(self.period_start);
        let goes_on = now.saturating_sub(covered_at) < LEASE / 2;
        let renews = self.was_harmless && self.leased_since.is_none();
        if has_armed || period >= if renews { QUICK_LEASE_AFTER } else { LEASE } {
            let is_earned = self.covered >= period * 3 / 4 && goes_on && now >= self.banned_until;
            if is_earned && !has_armed {
                self.leased_since.get_or_insert(now);
            } else {
                let lasted = self.leased_since.take().map(|since| now - since);
                self.ended_lease = lasted.filter(|_| !has_armed);
                self.was_harmless &= !has_armed;
            }
            (self.period_start, self.covered) = (now, Duration::ZERO);
        }
        let checks_quiet_peers =
            now.saturating_sub(self.quiet_peers_checked_at) >= QUIET_PEER_CHECK;
        if checks_quiet_peers {
            self.quiet_peers_checked_at = now;
        }
        let is_leased = self.leased_since.is_some();
        Plan {
            is_leased,
            expects_answers: is_leased || has_polled && goes_on && !has_armed,
            checks_quiet_peers,
        }
    }

    /// `found_backlog` says whether peers had been kept waiting for that work.
    pub fn rest(&mut self, now: Duration, work: Work, found_backlog: bool) -> Rest {
        if self.ended_lease.is_some() {
            self.was_harmless = !found_backlog;
        }
        // A program that polls and then watches its memory would stall once in every lease.
        if let Some(lasted) = self.ended_lease.take().filter(|_| found_backlog) {
            let was_short = lasted < 8 * LEASE;
            self.ban = if was_short {
                (2 * self.ban).clamp(LEASE, LONGEST_LEASE_BAN)
            } else {
                Duration::ZERO
            };
            self.banned_until = now + self.ban;
        }
        if work.is_any() {
            (self.worked_at, self.worked) = (Some(now), self.worked + work);
        }
        // Staying awake beside an application that is running could take its core.
        let idle = self.worked_at.filter(|_| self.absences >= 2).map(|then| now - then);
        let rest = match (self.leased_since, idle) {
            (Some(_), _) => Rest::UntilLeaseEnds,
            (_, Some(idle)) if idle < LINGER => return Rest::StayAwake,
            (_, Some(idle)) if idle < self.worked.duration().min(LONGEST_LINGER) => {
                return Rest::Yield;
            }
            _ => Rest::UntilWoken,
        };
        self.worked = Work::NONE;
        rest
    }

    /// Whether the thread has been busy for so long that it will probably stay so. A single poll
    /// would then only hold it up.
    pub fn serves_stream(&self) -> bool {
        self.worked.duration() >= WORK_OF_STREAM
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Poller;
    use crate::poller::tests::MICROSECOND;

    /// The share of 200 ms for which a thread holds the lease, if peers always have work, and it
    /// begins a poll of `length` microseconds at each for which `polls` holds.
    fn share_leased(length: u32, polls: impl Fn(u32) -> bool) -> f64 {
        const MICROSECONDS: u32 = 200_000;

        let work = Work::packets(2000 * length);
        let (mut poller, mut background) = (Poller::NEW, Background::default());
        let (mut observed, mut next_look, mut leased) = (Observed::default(), Duration::ZERO, 0);
        for (tick, now) in (0..MICROSECONDS).map(|tick| (tick, tick * MICROSECOND)) {
            observed.has_polled |= polls(tick);
            if polls(tick) && poller.wants_gap() {
                poller.measure_gap(now);
            }
            // A long poll is counted when it ends.
            if tick.checked_sub(length).is_some_and(&polls)
                && poller.count_poll(work, false)
                && let Some(covered) = poller.sample(now, || None).covered
            {
                (observed.covered, observed.covered_at) = (observed.covered + covered, now);
            }
            if now >= next_look {
                let plan = background.look(now, observed);
                observed = Observed { covered_at: observed.covered_at, ..Observed::default() };
                let served = if plan.is_leased { Work::NONE } else { Work::REQUEST };
                let is_timed =
                    background.rest(now, served, !plan.is_leased) == Rest::UntilLeaseEnds;
                next_look = now + if is_timed { LEASE } else { 10 * MICROSECOND };
            }
            leased += u32::from(background.leased_since.is_some());
        }
        f64::from(leased) / f64::from(MICROSECONDS)
    }

    #[test]
    fn polls_that_fill_the_time_hold_the_lease() {
        assert!(share_leased(0, |_| true) > 0.98);
        assert!(share_leased(195, |tick| tick % 200 == 0) > 0.98);
    }

    #[test]
    fn polls_with_pauses_leave_the_work_to_the_background_thread() {
        assert_eq!(share_leased(0, |tick| tick % 500 == 0), 0.0);
        assert_eq!(share_leased(300, |tick| tick % 800 == 0), 0.0);
        assert_eq!(share_leased(0, |tick| tick % 600 < 100), 0.0);
    }

    #[test]
    fn polls_that_keep_stopping_soon_get_no_more_leases() {
        assert!(share_leased(0, |tick| tick % 4000 < 2500) < 0.1);
    }

    #[test]
    fn arming_a_cq_ends_the_lease_at_once() {
        let mut background = Background::default();
        let polling =
            Observed { has_polled: true, has_armed: false, covered: LEASE, covered_at: LEASE };
        assert!(background.look(LEASE, polling).is_leased);
        assert!(
            !background
                .look(LEASE + MICROSECOND, Observed { has_armed: true, ..polling })
                .is_leased
        );
        assert_eq!(background.rest(LEASE + MICROSECOND, Work::REQUEST, true), Rest::UntilWoken);
    }

    #[test]
    fn it_stays_awake_as_long_as_it_has_worked_within_bounds() {
        for (worked, awake) in [(1, LINGER), (400, 400 * MICROSECOND), (9000, LONGEST_LINGER)] {
            let (mut background, work) = (Background::default(), Work::packets(1000 * worked));
            let mut turn = |now, work| {
                background.look(now, Observed::default());
                (background.rest(now, work, false), background.serves_stream())
            };
            turn(Duration::ZERO, Work::NONE);
            assert_eq!(turn(Duration::ZERO, work), (Rest::StayAwake, worked > 1));
            let last = if worked > 1 { Rest::Yield } else { Rest::StayAwake };
            assert_eq!(turn(awake - MICROSECOND, Work::NONE).0, last);
            assert_eq!(turn(awake, Work::NONE), (Rest::UntilWoken, false));
        }
    }
}
