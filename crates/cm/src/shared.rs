//! A [`Manager`] for many threads: one lock, and the only wait that any call makes.
//!
//! An id's channel is read and changed only under that lock, together with the channel's tokens.
//! So no event can go to a channel that its id has left. `tests/interleavings.rs` explores this.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::PoisonError;
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

#[cfg(loom)]
use loom::sync::{Condvar, Mutex, MutexGuard};
use wire::Gid;

use crate::{
    ChannelKey, EntryState, Event, EventKind, IdKey, Manager, Mark, Membership, Output, Receipt,
    Result,
};

/// How long a call waits for acknowledgements before it says so. Each later report waits twice
/// as long.
const FIRST_REPORT: Duration = Duration::from_secs(10);

/// What a channel's readers wait on. It holds a token for each unread event, and a reader takes
/// one before it fetches.
pub trait Tokens {
    fn add(&self);
    /// Takes a token back, unless a reader has it already.
    fn withdraw(&self);
}

/// Everything else outside. All but `report` are called under the lock, and must not wait.
pub trait World<D> {
    fn now(&self) -> Instant;
    /// Ends each step, for keeping up with [`Manager::next_change`].
    fn review(&self, _: &mut Manager<D>) {}
    /// Takes all of `outputs`, and carries out the sends and the on-exit messages among them.
    fn submit(&self, outputs: impl Iterator<Item = Output>);
    /// Has [`Shared::expire`] called at `to`, and no longer at `from`.
    fn move_alarm(&self, from: Option<Instant>, to: Instant);
    fn report(&self, message: fmt::Arguments<'_>);
}

/// The caller's name for an id, which comes back with each of its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub usize);

pub struct Shared<D, T> {
    state: Mutex<State<D, T>>,
    acknowledged: Condvar,
}

pub struct State<D, T> {
    pub manager: Manager<D>,
    pub handles: BTreeMap<IdKey, Handle>,
    tokens: BTreeMap<ChannelKey, T>,
    alarm: Option<Instant>,
    /// How many threads are in [`Shared::wait`].
    waiters: usize,
}

/// The rest of a call, which waits for the events that were fetched before it.
#[must_use]
pub struct Wait {
    id: IdKey,
    mark: Mark,
    call: Call,
}

enum Call {
    /// Without a state, if the id had gone with its channel.
    Destroy(Option<EntryState>),
    Migrate,
    Leave(Membership),
}

impl<D, T: Tokens> Shared<D, T> {
    pub fn new(manager: Manager<D>) -> Self {
        let (handles, tokens) = Default::default();
        let state = State { manager, handles, tokens, alarm: None, waiters: 0 };
        Self { state: Mutex::new(state), acknowledged: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State<D, T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `action` on the state, and carries out what follows before anybody else can see it.
    pub fn step<R>(&self, world: &impl World<D>, action: impl FnOnce(&mut State<D, T>) -> R) -> R {
        let mut state = self.lock();
        let result = action(&mut state);

        let State { manager, tokens, alarm, .. } = &mut *state;
        world.review(manager);
        world.submit(manager.outputs().inspect(|output| match output {
            Output::Queued(channel) => tokens.get(channel).into_iter().for_each(T::add),
            Output::Withdrawn(channel) => tokens.get(channel).into_iter().for_each(T::withdraw),
            Output::Send(_) | Output::OnExitMessage(..) => {}
        }));
        // An alarm that comes too early is cheaper than moving it for each answer.
        if let Some(deadline) = manager.deadline()
            && alarm.is_none_or(|alarm| deadline < alarm)
        {
            world.move_alarm(alarm.replace(deadline), deadline);
        }
        result
    }

    pub fn expire(&self, world: &impl World<D>, now: Instant) {
        self.step(world, |state| {
            state.alarm.take_if(|alarm| *alarm <= now);
            state.manager.expire(now);
        });
    }

    pub fn create_channel(&self, tokens: T) -> ChannelKey {
        let mut state = self.lock();
        let channel = state.manager.create_channel();
        state.tokens.insert(channel, tokens);
        channel
    }

    /// Destroys a channel and every id on it, and returns those ids.
    pub fn destroy_channel(&self, world: &impl World<D>, channel: ChannelKey) -> Vec<IdKey> {
        self.step(world, |state| {
            state.tokens.remove(&channel);
            state.manager.destroy_channel(channel, world.now())
        })
    }

    /// The oldest unread event, with the handle of the id that it is charged to. There may be none
    /// even after a token, if the event was withdrawn.
    pub fn fetch(
        &self,
        world: &impl World<D>,
        from: ChannelKey,
    ) -> Option<(Handle, Event, Receipt)> {
        self.step(world, |state| {
            let (event, receipt) = state.manager.fetch(from)?;
            Some((state.handles[&event.charged_to()], event, receipt))
        })
    }

    pub fn acknowledge(&self, receipt: Receipt) {
        let mut state = self.lock();
        state.manager.acknowledge(receipt);
        if state.waiters > 0 {
            self.acknowledged.notify_all();
        }
    }

    /// `moved` runs before anybody can fetch the id's events from the new channel.
    pub fn migrate(
        &self,
        world: &impl World<D>,
        id: IdKey,
        to: ChannelKey,
        moved: impl FnOnce(),
    ) -> Result<Wait> {
        self.step(world, |state| {
            state.manager.migrate(id, to)?;
            moved();
            Ok(Wait { id, mark: state.manager.mark(), call: Call::Migrate })
        })
    }

    pub fn leave(
        &self,
        world: &impl World<D>,
        id: IdKey,
        group: Gid,
    ) -> Result<(Membership, Wait)> {
        self.step(world, |State { manager, .. }| {
            let membership = manager.leave(id, group)?;
            Ok((membership, Wait { id, mark: manager.mark(), call: Call::Leave(membership) }))
        })
    }

    pub fn destroy_id(&self, world: &impl World<D>, id: IdKey) -> Wait {
        self.step(world, |state| {
            state.handles.remove(&id);
            let call = Call::Destroy(state.manager.destroy_id(id, world.now()));
            Wait { id, mark: state.manager.mark(), call }
        })
    }

    /// The caller holds no lock that an application needs in order to acknowledge an event.
    pub fn wait(&self, world: &impl World<D>, wait: Wait) {
        let (start, mut report_after) = (world.now(), FIRST_REPORT);
        let mut state = self.lock();
        while !wait.outstanding(&state.manager).is_empty() {
            let left = (start + report_after).saturating_duration_since(world.now());
            if left.is_zero() {
                let report = wait.describe(&state.manager, report_after);
                drop(state);
                world.report(format_args!("{report}"));
                report_after = 2 * report_after + FIRST_REPORT;
                state = self.lock();
            } else {
                state.waiters += 1;
                let woken = self.acknowledged.wait_timeout(state, left);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
                state.waiters -= 1;
            }
        }
    }
}

impl Wait {
    fn outstanding<D>(&self, manager: &Manager<D>) -> Vec<EventKind> {
        let mut events = manager.unacknowledged(self.id, self.mark);
        if let Call::Leave(membership) = self.call {
            events.retain(|event| *event == EventKind::Joined(membership));
        }
        events
    }

    fn describe<D>(&self, manager: &Manager<D>, waited: Duration) -> String {
        let id = self.id.0;
        let call = match self.call {
            Call::Destroy(Some(entry)) => format!("rdma_destroy_id of id {id} that was in {entry}"),
            Call::Destroy(None) => format!("rdma_destroy_id of id {id}, whose channel is gone,"),
            Call::Migrate => format!("rdma_migrate_id of id {id}"),
            Call::Leave(_) => format!("rdma_leave_multicast of id {id}"),
        };
        let now = match self.call {
            Call::Destroy(Some(entry)) => manager.remains_of(entry),
            _ => manager.connection(self.id).map(|(state, _)| state),
        };
        let now = now.map(|now| format!("; the connection is now in {now}")).unwrap_or_default();
        let events: Vec<_> = self.outstanding(manager).into_iter().map(EventKind::name).collect();
        format!("{call} has waited {waited:?} for rdma_ack_cm_event on: {}{now}", events.join(", "))
    }
}
