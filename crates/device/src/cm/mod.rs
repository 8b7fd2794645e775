//! This process's end of the connection manager: the `cm` crate's state machine, tied to the
//! broker, the timers and the devices.
//!
//! An id's lock comes before the manager's. The manager's is never held while waiting for the
//! broker or touching a QP.

mod address;
mod channel;
mod connect;
mod error;
mod id;
mod qp;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use cm::{Arrival, ChannelKey, IdKey, Manager, Mark, Output, Receipt};
use control::{CmAction, PortHolder};
use os::fork::Generation;
use os::tokens::Tokens;
use wire::Slot;
use wire::cm::{CommId, Datagram};

pub use self::address::Location;
pub use self::channel::{Acknowledgement, Channel, Fetched};
pub use self::connect::{Delivery, Parameters};
pub use self::error::Refusal;
pub use self::id::{Addresses, Handle, Id};
pub use self::qp::ManagedQp;
use crate::engine::{Alarm, Attachment, Engine};
use crate::{Error, Result, lock, say};

/// How long a call waits for acknowledgements before it says so. Each later report waits twice
/// as long.
const FIRST_REPORT: Duration = Duration::from_secs(10);

/// Its hooks run on the background thread, which must not wait for the broker's replies.
pub(crate) struct Agent {
    state: Mutex<State>,
    acknowledged: Condvar,
    /// Whether the user has been told that other hosts cannot reach our listeners.
    warned_of_port: AtomicBool,
}

struct State {
    manager: Manager<Location>,
    tokens: HashMap<ChannelKey, Tokens>,
    handles: HashMap<IdKey, Handle>,
    /// For the broker, at the end of the current step.
    actions: Vec<CmAction>,
    /// The deadline that the engine's timers have from us.
    alarm: Option<Instant>,
}

impl Agent {
    pub fn new(slot: Slot, seed: u64) -> Self {
        let state = State {
            manager: Manager::new(slot, seed),
            tokens: HashMap::new(),
            handles: HashMap::new(),
            actions: Vec::new(),
            alarm: None,
        };
        Self {
            state: Mutex::new(state),
            acknowledged: Condvar::new(),
            warned_of_port: AtomicBool::new(false),
        }
    }

    pub fn on_datagram(&self, engine: &Engine, datagram: Datagram, listener: Option<PortHolder>) {
        let local = engine.host().owner(datagram.source).is_some();
        let arrival = Arrival { datagram, listener: listener.map(|holder| IdKey(holder.0)), local };
        // A local requester's scope is its own interface, which need not be the listener's.
        let unscoped = |address: SocketAddr| SocketAddr::new(address.ip(), 0);
        let locate = |to| address::locate(engine, if local { unscoped(to) } else { to }).ok();
        self.step(engine, |state| state.manager.receive(arrival, locate, Instant::now()));
    }

    /// A new broker has found only these processes left, so nobody else speaks for the others.
    pub fn on_survivors(&self, engine: &Engine, survivors: &[Slot]) {
        let host = engine.host();
        let is_dead =
            |address, id: CommId| host.owner(address).is_some() && !survivors.contains(&id.slot());
        self.step(engine, |state| state.manager.lose_peers(is_dead, Instant::now()));
    }

    /// A deadline that was given to `Timers::schedule` with `Alarm::Cm` has passed.
    pub fn on_timer(&self, engine: &Engine, now: Instant) {
        self.step(engine, |state| state.manager.expire(now));
    }

    /// Runs `action` on the state, and carries out what follows before anybody else can see it.
    fn step<T>(&self, engine: &Engine, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state);

        let State { manager, tokens, actions, alarm, .. } = &mut *state;
        for output in manager.outputs() {
            match output {
                Output::Send(datagram) => actions.push(CmAction::Send(datagram)),
                Output::Will(end, will) => actions.push(CmAction::Will(end, will)),
                Output::Queued(channel) => tokens.get(&channel).into_iter().for_each(Tokens::add),
                Output::Withdrawn(channel) => {
                    tokens.get(&channel).into_iter().for_each(Tokens::withdraw)
                }
            }
        }
        if !actions.is_empty() {
            engine.client.submit(&std::mem::take(actions));
        }
        let deadline = manager.deadline();
        if deadline != *alarm {
            deadline.inspect(|deadline| engine.timers.schedule(*deadline, Alarm::Cm));
            std::mem::replace(alarm, deadline).inspect(|old| engine.timers.cancel(*old, Alarm::Cm));
        }
        result
    }
}

/// What each of the application's objects holds to reach the agent.
#[derive(Clone)]
struct Service {
    attachment: Arc<Attachment>,
    generation: Generation,
}

impl Service {
    fn current() -> Result<Self> {
        Ok(Self { attachment: Attachment::acquire()?, generation: Generation::current() })
    }

    /// Fails in a forked child, where the engine is the parent's and its locks may be held for good.
    fn engine(&self) -> Result<&Engine> {
        if self.generation.is_inherited() {
            Err(Error::Inherited)
        } else {
            Ok(&self.attachment.engine)
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let engine = self.engine()?;
        engine.cm.step(engine, action)
    }

    /// Sends the acknowledgements that the QPs are holding back. A peer that hears of a disconnect
    /// first would flush sends that have arrived.
    fn catch_up(&self) {
        self.engine().into_iter().for_each(Engine::catch_up);
    }

    fn acknowledge(&self, receipt: Receipt) {
        if let Ok(engine) = self.engine() {
            lock(&engine.cm.state).manager.acknowledge(receipt);
            engine.cm.acknowledged.notify_all();
        }
    }

    /// Waits until the events of `id` that were fetched before `mark` are acknowledged.
    fn await_acknowledgements(&self, id: IdKey, mark: Mark, caller: impl Fn() -> String) {
        let Ok(Engine { cm: agent, .. }) = self.engine() else { return };
        let (mut waited, mut patience) = (Duration::ZERO, FIRST_REPORT);
        loop {
            let pending = |state: &mut State| !state.manager.unacknowledged(id, mark).is_empty();
            let woken =
                agent.acknowledged.wait_timeout_while(lock(&agent.state), patience, pending);
            let events =
                woken.unwrap_or_else(PoisonError::into_inner).0.manager.unacknowledged(id, mark);
            if events.is_empty() {
                return;
            }
            waited += patience;
            patience *= 2;
            let (caller, events) = (caller(), events.join(", "));
            say(format_args!("{caller} has waited {waited:?} for rdma_ack_cm_event on: {events}"));
        }
    }
}
