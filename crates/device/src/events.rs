//! Queues of events that the application fetches and acknowledges.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use os::tokens::Tokens;

use crate::{lock, say};

/// How long a destroy waits before it says what it waits for.
const PATIENCE: Duration = Duration::from_secs(10);

/// The caller's name for an object, which comes back with each of its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    Qp(queue::Event),
    CqOverrun,
    SrqLimitReached,
}

pub(crate) struct EventQueue<T> {
    tokens: Tokens,
    state: Mutex<State<T>>,
    acknowledged: Condvar,
}

struct State<T> {
    unread: VecDeque<(Cookie, T)>,
    /// Events fetched less events acknowledged, where that is not zero.
    owed: HashMap<Cookie, i64>,
}

impl<T> State<T> {
    /// Returns whether nothing is owed afterwards.
    fn charge(&mut self, source: Cookie, events: i64) -> bool {
        let owed = self.owed.entry(source).or_default();
        *owed += events;
        *owed == 0 && self.owed.remove(&source).is_some()
    }
}

impl<T> EventQueue<T> {
    pub fn new() -> io::Result<Self> {
        let state = Mutex::new(State { unread: VecDeque::new(), owed: HashMap::new() });
        Ok(Self { tokens: Tokens::new()?, state, acknowledged: Condvar::new() })
    }

    /// See [`Tokens`] for how to wait on it.
    pub fn fd(&self) -> RawFd {
        self.tokens.fd()
    }

    /// Events of one source are not pushed while it is being withdrawn.
    pub fn push(&self, source: Cookie, event: T) {
        lock(&self.state).unread.push_back((source, event));
        self.tokens.add();
    }

    /// For a caller that has taken a token.
    pub fn fetch(&self) -> Option<(Cookie, T)> {
        let mut state = lock(&self.state);
        let (source, event) = state.unread.pop_front()?;
        state.charge(source, 1);
        Some((source, event))
    }

    pub fn acknowledge(&self, source: Cookie, events: u32) {
        if lock(&self.state).charge(source, -i64::from(events)) {
            self.acknowledged.notify_all();
        }
    }

    /// Drops the unread events of a source.
    pub fn withdraw(&self, source: Cookie) {
        let mut state = lock(&self.state);
        let before = state.unread.len();
        state.unread.retain(|(other, _)| *other != source);
        (state.unread.len()..before).for_each(|_| self.tokens.withdraw());
    }

    /// Withdraws, then waits until as many events were acknowledged as fetched. As on Linux, too
    /// many acknowledgements also keep it waiting.
    pub fn settle(&self, source: Cookie, object: impl Display) {
        self.withdraw(source);
        let mut state = lock(&self.state);
        loop {
            let waited = self
                .acknowledged
                .wait_timeout_while(state, PATIENCE, |state| state.owed.contains_key(&source));
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            match state.owed.get(&source) {
                None => return,
                Some(&owed @ 1..) => {
                    say(format_args!(
                        "destroying {object} waits for {owed} event acknowledgement(s)"
                    ));
                }
                Some(owed) => say(format_args!(
                    "destroying {object} hangs: {} more event(s) were acknowledged than fetched",
                    -owed
                )),
            }
        }
    }
}
