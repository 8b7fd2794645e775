//! Work that was left over at the end of a turn. Any thread may take it on.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use os::lock::Lock;
use progress::RunQueue;
use wire::Qpn;

use super::Timers;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Task {
    /// The QP has more to send.
    Transmit(Qpn),
    /// Some remote host has room for the QPs that wait for it.
    ServeHosts,
}

#[derive(Default)]
pub(crate) struct Tasks {
    state: Lock<State>,
    /// Lets a poll skip the lock.
    has_any: AtomicBool,
}

#[derive(Default)]
struct State {
    queue: RunQueue<Task>,
    /// Whether the next task must wake the background thread.
    wants_wake_up: bool,
}

impl Tasks {
    #[cold]
    pub fn push(&self, task: Task, timers: &Timers) {
        let mut state = self.state.lock();
        state.queue.push(task);
        self.has_any.store(true, Relaxed);
        let must_wake = std::mem::take(&mut state.wants_wake_up);
        drop(state);
        if must_wake {
            timers.wake_background();
        }
    }

    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn pop(&self) -> Option<Task> {
        let mut state = self.state.lock();
        let task = state.queue.pop();
        self.has_any.store(!state.queue.is_empty(), Relaxed);
        task
    }

    /// For before the background thread sleeps with no timer. Returns false if there is a task now.
    pub fn ask_for_wake_up(&self) -> bool {
        let state = &mut *self.state.lock();
        state.wants_wake_up = state.queue.is_empty();
        state.wants_wake_up
    }
}
