//! Queues of events that the application fetches and acknowledges.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use control::records::Label;
use control::stats::PendingEvents;
use os::tokens::Tokens;
use queue::Event;

use crate::diag::say;
use crate::lock;

/// How long a destroy waits before it says what it waits for. Each later report waits twice as long.
const FIRST_REPORT: Duration = Duration::from_secs(10);

/// The caller's name for an object, which comes back with each of its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cookie(pub usize);

impl Cookie {
    /// For the events of the device and its port.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AsyncEvent {
    Qp(Event),
    CqOverrun,
    SrqLimitReached,
    PortActive,
    PortError,
    GidChange,
    DeviceFatal,
}

/// What a completion channel carries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CqEvent;

/// An event, in the application's words.
pub(crate) trait Acknowledged: Copy + Ord {
    /// The call that acknowledges it.
    const BY: &str;

    fn name(self) -> &'static str;
}

impl Acknowledged for CqEvent {
    const BY: &str = "ibv_ack_cq_events";

    fn name(self) -> &'static str {
        "completion event"
    }
}

impl Acknowledged for AsyncEvent {
    const BY: &str = "ibv_ack_async_event";

    fn name(self) -> &'static str {
        match self {
            Self::Qp(Event::Fatal) => "QP_FATAL",
            Self::Qp(Event::InvalidRequest) => "QP_REQ_ERR",
            Self::Qp(Event::AccessViolation) => "QP_ACCESS_ERR",
            Self::Qp(Event::CommunicationEstablished) => "COMM_EST",
            Self::Qp(Event::LastReceiveReached) => "QP_LAST_WQE_REACHED",
            Self::Qp(Event::SendQueueDrained) => "SQ_DRAINED",
            Self::CqOverrun => "CQ_ERR",
            Self::SrqLimitReached => "SRQ_LIMIT_REACHED",
            Self::PortActive => "PORT_ACTIVE",
            Self::PortError => "PORT_ERR",
            Self::GidChange => "GID_CHANGE",
            Self::DeviceFatal => "DEVICE_FATAL",
        }
    }
}

pub(crate) struct EventQueue<T> {
    tokens: Tokens,
    state: Mutex<State<T>>,
    acknowledged: Condvar,
}

struct State<T> {
    unread: VecDeque<(Cookie, T)>,
    /// Events fetched less events acknowledged, where that is not zero. No key's event is `None`,
    /// which only marks where a source's keys begin.
    owed: BTreeMap<(Cookie, Option<T>), i64>,
    /// Whether no more will be pushed.
    ended: bool,
    /// The destroys that wait. A notification is a system call even if none does.
    waiters: u32,
}

impl<T: Acknowledged> State<T> {
    /// Returns what is owed afterwards.
    fn add_owed(&mut self, source: Cookie, event: T, count: i64) -> i64 {
        let key = (source, Some(event));
        let owed = self.owed.entry(key).or_default();
        *owed += count;
        match *owed {
            0 => self.owed.remove(&key).unwrap_or_default(),
            owed => owed,
        }
    }

    fn unacknowledged(&self, source: Cookie) -> impl Iterator<Item = (T, i64)> {
        let unacknowledged =
            self.owed.range((source, None)..).take_while(move |(key, _)| key.0 == source);
        unacknowledged.filter_map(|((_, event), owed)| Some(((*event)?, *owed)))
    }
}

impl<T: Acknowledged> EventQueue<T> {
    pub fn new() -> io::Result<Self> {
        Tokens::new().map(Self::on)
    }

    pub fn on(tokens: Tokens) -> Self {
        let state =
            State { unread: VecDeque::new(), owed: BTreeMap::new(), ended: false, waiters: 0 };
        Self { tokens, state: state.into(), acknowledged: Condvar::new() }
    }

    /// See [`Tokens`] for how to wait on it.
    pub fn fd(&self) -> RawFd {
        self.tokens.fd()
    }

    /// It must not overlap a [`Self::withdraw`] of that source, since the token follows the event.
    pub fn push(&self, source: Cookie, event: T) {
        lock(&self.state).unread.push_back((source, event));
        self.tokens.add();
    }

    /// Pushes an event that no other follows.
    pub fn push_last(&self, source: Cookie, event: T) {
        let mut state = lock(&self.state);
        state.unread.push_back((source, event));
        state.ended = true;
        self.tokens.add();
    }

    pub fn has_unread(&self) -> bool {
        !lock(&self.state).unread.is_empty()
    }

    /// Whether the application lets a read of [`Self::fd`] wait.
    pub fn blocks(&self) -> bool {
        self.tokens.blocks()
    }

    pub fn has_ended(&self) -> bool {
        let state = lock(&self.state);
        state.ended && state.unread.is_empty()
    }

    /// For a caller that has taken a token.
    pub fn fetch(&self) -> Option<(Cookie, T)> {
        let mut state = lock(&self.state);
        let (source, event) = state.unread.pop_front()?;
        if state.add_owed(source, event, 1) == 0 && state.waiters > 0 {
            self.acknowledged.notify_all();
        }
        Some((source, event))
    }

    /// Returns how many such events are left to acknowledge, which is negative if that was too many.
    pub fn acknowledge(&self, source: Cookie, event: T, count: u32) -> i64 {
        let mut state = lock(&self.state);
        let owed = state.add_owed(source, event, -i64::from(count));
        if owed == 0 && state.waiters > 0 {
            self.acknowledged.notify_all();
        }
        owed
    }

    /// The unread and unacknowledged events of one source or of all, as those of `object`.
    pub fn pending(&self, object: Label, source: Option<Cookie>) -> Vec<PendingEvents> {
        let (state, mut counts) = (lock(&self.state), BTreeMap::<T, (u64, i64)>::new());
        for (_, event) in state.unread.iter().filter(|it| source.is_none_or(|meant| meant == it.0))
        {
            counts.entry(*event).or_default().0 += 1;
        }
        // The device's own events need no acknowledgement.
        let (first, last) = source.map_or((Cookie(1), Cookie(usize::MAX)), |it| (it, it));
        let owed = state.owed.range((first, None)..).take_while(|(key, _)| key.0 <= last);
        for (event, owed) in owed.filter_map(|((_, event), owed)| Some(((*event)?, owed))) {
            counts.entry(event).or_default().1 += owed;
        }
        let pending = |(event, (unread, unacknowledged)): (T, _)| PendingEvents {
            object,
            event: event.name().into(),
            unread,
            unacknowledged,
        };
        counts.into_iter().map(pending).collect()
    }

    /// Drops the unread events of a source.
    pub fn withdraw(&self, source: Cookie) {
        let mut state = lock(&self.state);
        let before = state.unread.len();
        state.unread.retain(|(other, _)| *other != source);
        (state.unread.len()..before).for_each(|_| self.tokens.withdraw());
    }

    /// Withdraws, then waits until as many events were acknowledged as fetched. As on Linux, too
    /// many acknowledgements also keep it waiting. `object` names it for the reports.
    pub fn wait_for_acks(&self, source: Cookie, object: impl Fn() -> String) {
        self.withdraw(source);
        lock(&self.state).waiters += 1;
        let (mut waited, mut interval) = (Duration::ZERO, FIRST_REPORT);
        loop {
            let is_owed = |state: &mut State<T>| state.unacknowledged(source).next().is_some();
            let woken = self.acknowledged.wait_timeout_while(lock(&self.state), interval, is_owed);
            let unacknowledged: Vec<_> = woken
                .unwrap_or_else(PoisonError::into_inner)
                .0
                .unacknowledged(source)
                .map(explain)
                .collect();
            if unacknowledged.is_empty() {
                lock(&self.state).waiters -= 1;
                return;
            }
            waited += interval;
            interval *= 2;
            let (object, unacknowledged) = (object(), unacknowledged.join("; "));
            say(format_args!("destroying {object} has waited {waited:?}: {unacknowledged}"));
        }
    }
}

pub(crate) fn explain<T: Acknowledged>((event, owed): (T, i64)) -> String {
    let (call, name, count) = (T::BY, event.name(), owed.abs());
    let plural = if count == 1 { "" } else { "s" };
    match owed {
        0.. => format!("{call} is missing for {count} {name}{plural}"),
        _ => format!("{call} has acknowledged {count} {name}{plural} more than were fetched"),
    }
}
