//! One thread of the application, as its polls show it.

use std::time::Duration;

use crate::Work;
use crate::tuning::*;

/// A thread that may have work of its own keeps its core for this many times as long as a yield has
/// just cost it, so that yields take at most a fifth of its time.
const PAYBACK: u32 = 4;

const LONG_WORK: Work = Work::lasting(COVERED_BY_SAMPLE);

#[derive(Clone, Copy, Debug)]
pub struct Poller {
    /// All so far, as of the last sample, and as of the next. They wrap.
    polls: u32,
    last_sample: u32,
    next_sample: u32,
    work: Work,
    /// What its posts have done meanwhile.
    posted: Work,
    found_any: bool,
    is_idle: bool,
    shares_core: bool,
    /// Whether the next poll should begin with [`Self::measure_gap`].
    wants_gap: bool,
    sampled_at: Duration,
    empty_since: Duration,
    nudged_at: Duration,
    /// Time spent polling that the background thread has not been told of.
    covered: Duration,
    keeps_core_until: Duration,
    /// As of the last sample that took long, and when that was.
    usage: Option<(Usage, Duration)>,
    /// When a yield began that may have cost the thread its own work.
    risky_yield_at: Option<Duration>,
}

/// What the kernel has counted of a thread so far.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub running: Duration,
    pub sleeps: u64,
}

/// What to do after a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// Add this to [`crate::Observed::covered`].
    pub covered: Option<Duration>,
    /// The thread has found nothing for a while, or for another while. Whoever it waits for may need waking.
    pub is_waiting: bool,
}

impl Poller {
    pub const NEW: Self = Self {
        polls: 0,
        last_sample: 0,
        next_sample: POLLS_PER_SAMPLE,
        work: Work::NONE,
        posted: Work::NONE,
        found_any: false,
        is_idle: false,
        shares_core: false,
        wants_gap: false,
        sampled_at: Duration::ZERO,
        empty_since: Duration::ZERO,
        nudged_at: Duration::ZERO,
        covered: Duration::ZERO,
        keeps_core_until: Duration::ZERO,
        usage: None,
        risky_yield_at: None,
    };

    /// Counts a poll that has done `work`, and returns whether it is time for [`Self::sample`].
    #[inline(always)]
    pub fn count_poll(&mut self, work: Work, has_completions: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.work += work;
        self.found_any |= has_completions;
        self.polls == self.next_sample || self.work >= LONG_WORK
    }

    #[inline(always)]
    pub fn count_post(&mut self, work: Work) {
        self.posted += work;
    }

    /// Whether this poll must do a turn, even if its CQ has all that it asks for. If each did,
    /// a long stream's turns would set the pace at which other QPs' completions can be taken.
    #[inline(always)]
    pub fn owes_turn(&self) -> bool {
        self.polls.is_multiple_of(POLLS_PER_SAMPLE)
    }

    /// `usage` is the thread's. It is asked for only if the polls were slow.
    pub fn sample(&mut self, now: Duration, usage: impl FnOnce() -> Option<Usage>) -> Sample {
        let since_last = now.saturating_sub(self.sampled_at);
        let polls = self.polls.wrapping_sub(self.last_sample);
        let most = COVERED_BY_SAMPLE * polls.min(POLLS_PER_SAMPLE) / POLLS_PER_SAMPLE
            + (self.work + std::mem::take(&mut self.posted)).duration();
        let is_covered = since_last <= most || since_last < LEASE && self.lacks_core(now, usage());
        self.covered += if is_covered { since_last } else { most };
        if self.found_any || self.work.is_any() {
            (self.empty_since, self.keeps_core_until) = (now, Duration::ZERO);
        }
        let was_long = self.work >= LONG_WORK;
        (self.work, self.found_any, self.sampled_at) = (Work::NONE, false, now);
        let empty_for = now.saturating_sub(self.empty_since);
        self.is_idle =
            empty_for >= if self.shares_core { YIELD_AFTER_ON_SHARED_CORE } else { YIELD_AFTER };
        // A thread that may yield must see each moment to do so.
        let is_quick =
            since_last <= GAP_OF_QUICK_POLLS * polls && !self.is_idle && !self.shares_core;
        let until_next = if is_quick { QUICK_POLLS_PER_SAMPLE } else { POLLS_PER_SAMPLE };
        (self.last_sample, self.next_sample) = (self.polls, self.polls.wrapping_add(until_next));
        // The estimate of long work is generous, and must not cover a pause that follows it.
        self.wants_gap = self.is_idle || was_long;
        // Other threads write the same word, so it is left alone until there is enough to tell.
        let covered =
            (self.covered >= COVERED_BY_SAMPLE).then(|| std::mem::take(&mut self.covered));
        let is_waiting = now.saturating_sub(self.empty_since.max(self.nudged_at)) >= NUDGE_AFTER;
        if is_waiting {
            self.nudged_at = now;
        }
        Sample { covered, is_waiting }
    }

    /// Whether the thread has lately spent its time waiting for a core, as when several that poll and
    /// yield share one. The background thread would only be one more to wait for it.
    fn lacks_core(&mut self, now: Duration, usage: Option<Usage>) -> bool {
        let before = std::mem::replace(&mut self.usage, usage.zip(Some(now)));
        before.zip(usage).is_some_and(|((before, then), usage)| {
            let running = usage.running.saturating_sub(before.running);
            usage.sleeps == before.sleeps && running <= now.saturating_sub(then) * 3 / 4
        })
    }

    /// For when the caller has been busy since the sample, so that this does not count as the
    /// application's own work.
    pub fn return_to_application(&mut self, now: Duration) {
        self.sampled_at = now;
    }

    #[inline(always)]
    pub fn wants_gap(&self) -> bool {
        self.wants_gap
    }

    /// Learns how long the application took between two polls, and returns whether the thread
    /// should yield, and then call [`Self::after_yield`]. It comes at the start of a poll, so that
    /// what the poll finds is current.
    pub fn measure_gap(&mut self, now: Duration) -> bool {
        let gap = now.saturating_sub(self.sampled_at);
        self.covered += gap.min(GAP_OF_WORK + std::mem::take(&mut self.posted).duration());
        (self.wants_gap, self.sampled_at) = (false, now);
        self.risky_yield_at = (gap > GAP_OF_SPIN).then_some(now);
        self.is_idle && (gap <= GAP_OF_SPIN || gap < GAP_OF_WORK && now >= self.keeps_core_until)
    }

    pub fn after_yield(&mut self, now: Duration) {
        let took = now.saturating_sub(self.sampled_at);
        self.shares_core = (YIELD_AFTER_ON_SHARED_CORE..COSTLY_YIELD).contains(&took);
        let lost = self.risky_yield_at.map(|then| now.saturating_sub(then));
        if let Some(lost) = lost.filter(|lost| *lost >= COSTLY_YIELD) {
            self.keeps_core_until = now + lost * PAYBACK;
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const MICROSECOND: Duration = Duration::from_micros(1);
    const SECOND: Duration = Duration::from_secs(1);

    /// The share of a second that a thread gives away, if its empty polls are `gap` apart and each
    /// yield loses it the core for 3 ms.
    fn share_given_away(gap: Duration) -> f64 {
        let (mut poller, mut now, mut lost) = (Poller::NEW, Duration::ZERO, Duration::ZERO);
        while now < SECOND {
            if poller.wants_gap() && poller.measure_gap(now) {
                (now, lost) = (now + 3000 * MICROSECOND, lost + 3000 * MICROSECOND);
                poller.after_yield(now);
            }
            if poller.count_poll(Work::NONE, false) {
                poller.sample(now, || None);
            }
            now += gap;
        }
        lost.div_duration_f64(now)
    }

    #[test]
    fn only_a_thread_that_does_nothing_else_gives_its_core_away() {
        assert!(share_given_away(Duration::from_nanos(50)) > 0.99);
        assert!((0.1..0.21).contains(&share_given_away(MICROSECOND)));
        assert_eq!(share_given_away(20 * MICROSECOND), 0.0);
    }

    #[test]
    fn slow_polls_count_in_full_only_if_the_thread_lacks_a_core() {
        let share_covered = |running: u32, sleeps: u64| {
            let (mut poller, mut covered) = (Poller::NEW, Duration::ZERO);
            for poll in 1..=40_000 {
                let usage = Usage {
                    running: poll * running * MICROSECOND,
                    sleeps: sleeps * u64::from(poll),
                };
                if poller.count_poll(Work::NONE, true) {
                    let sample = poller.sample(poll * 25 * MICROSECOND, || Some(usage));
                    covered += sample.covered.unwrap_or_default();
                }
            }
            covered.as_secs_f64()
        };
        assert!(share_covered(12, 0) > 0.99);
        assert!(share_covered(25, 0) < 0.3 && share_covered(3, 1) < 0.3);
    }

    #[test]
    fn quick_polls_read_the_clock_seldom_and_cover_no_pause() {
        let (mut poller, mut now) = (Poller::NEW, Duration::ZERO);
        let (mut samples, mut covered) = (0, Duration::ZERO);
        for poll in 1..=100_000 {
            now += if poll % 1000 == 0 { 900 * MICROSECOND } else { MICROSECOND / 20 };
            if poller.count_poll(Work::NONE, true) {
                samples += 1;
                covered += poller.sample(now, || None).covered.unwrap_or_default();
            }
        }
        assert!(samples < 1000, "{samples}");
        assert!(covered < now / 5, "{covered:?} of {now:?}");
    }

    #[test]
    fn a_thread_that_finds_completions_never_yields() {
        let mut poller = Poller::NEW;
        for poll in 0..10_000 {
            if poller.count_poll(Work::NONE, poll % 10 == 0) {
                assert!(
                    !poller.sample(poll * MICROSECOND, || None).is_waiting && !poller.wants_gap()
                );
            }
        }
    }
}
