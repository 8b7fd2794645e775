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
mod multicast;
mod qp;
mod records;
mod removal;

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use cm::Handle;
use cm::{Arrival, IdKey, Manager, Output, Receipt, Shared};
use control::tap::Direction;
use control::{CmAction, PortHolder};
use os::fork::Generation;
use wire::Slot;
use wire::cm::{CommId, Datagram};

pub use self::address::Location;
use self::channel::Descriptor;
pub use self::channel::{Acknowledgement, Channel, Fetched};
pub use self::connect::{Delivery, Parameters};
pub use self::error::Refusal;
pub use self::id::{Addresses, Id, Lookup};
pub use self::qp::ManagedQp;
use self::records::Records;
use crate::engine::{Alarm, Attachment, Engine};
use crate::{Error, Result, lock, say};

/// Its hooks run on the background thread, which must not wait for the broker's replies.
pub(crate) struct Agent {
    shared: Shared<Location, Descriptor>,
    /// Taken after the manager's lock.
    records: Mutex<Records>,
    /// Whether the user has been told that other hosts cannot reach our listeners.
    warned_of_port: AtomicBool,
}

type State = cm::State<Location, Descriptor>;

impl Agent {
    pub fn new(slot: Slot, seed: u64) -> Self {
        let shared = Shared::new(Manager::new(slot, seed));
        Self { shared, records: Mutex::default(), warned_of_port: false.into() }
    }

    pub fn on_datagram(&self, engine: &Engine, datagram: Datagram, listener: Option<PortHolder>) {
        if engine.is_cut_off(datagram.destination) {
            return;
        }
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
        self.shared.expire(engine, now);
    }

    fn step<T>(&self, engine: &Engine, action: impl FnOnce(&mut State) -> T) -> T {
        self.shared.step(engine, action)
    }
}

impl cm::World<Location> for Engine {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn review(&self, manager: &mut Manager<Location>) {
        lock(&self.cm.records).follow(self, manager);
    }

    fn submit(&self, outputs: impl Iterator<Item = Output>) {
        let for_broker = |output| match output {
            Output::Send(datagram) if self.is_cut_off(datagram.source) => None,
            Output::Send(datagram) => {
                self.capture.iter().for_each(|capture| capture.cm(Direction::Sent, &datagram));
                Some(CmAction::Send(datagram))
            }
            Output::Will(end, will) => Some(CmAction::Will(end, will)),
            Output::Queued(_) | Output::Withdrawn(_) => None,
        };
        let actions: Vec<_> = outputs.filter_map(for_broker).collect();
        if !actions.is_empty() {
            self.client.submit(&actions);
        }
    }

    fn move_alarm(&self, from: Option<Instant>, to: Instant) {
        self.timers.schedule(to, Alarm::Cm);
        from.inspect(|from| self.timers.cancel(*from, Alarm::Cm));
    }

    fn report(&self, message: fmt::Arguments<'_>) {
        say(message);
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
            engine.cm.shared.acknowledge(receipt);
        }
    }
}
