//! This process's end of the connection manager: the `cm` crate's state machine, tied to the
//! broker, the timers and the devices.

mod locate;
mod records;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Instant;

use cm::{Arrival, IdKey, Manager, Output, Shared};
use control::tap::Direction;
use control::{CmAction, PortHolder};
use os::tokens::Tokens;
use wire::Slot;
use wire::cm::{CommId, Datagram, Message, RejectReason};

pub use self::locate::Location;
pub(crate) use self::locate::locate;
use self::records::Records;
use crate::diag::say;
use crate::schedule::Alarm;
use crate::services::Services;
use crate::{Result, lock};

/// A channel's descriptor.
pub(crate) struct Descriptor(pub Tokens);

impl cm::Tokens for Descriptor {
    fn add(&self) {
        self.0.add();
    }

    fn withdraw(&self) {
        self.0.withdraw();
    }
}

/// Its hooks run on the background thread, which must not wait for the broker's replies.
pub(crate) struct Agent {
    pub shared: Shared<Location, Descriptor>,
    /// Taken after the manager's lock.
    records: Mutex<Records>,
}

pub(crate) type State = cm::State<Location, Descriptor>;

impl Agent {
    pub fn new(slot: Slot, seed: u64) -> Self {
        let shared = Shared::new(Manager::new(slot, seed));
        Self { shared, records: Mutex::default() }
    }

    pub fn on_datagram(
        &self,
        services: &Services,
        datagram: Datagram,
        listener: Option<PortHolder>,
    ) {
        if services.host.is_cut_off(datagram.destination, datagram.source) {
            return;
        }
        let local = services.host.get().owner(datagram.source).is_some();
        if local
            && matches!(&datagram.mad.message, Message::Rej(it) if it.reason == RejectReason::INVALID_SERVICE)
        {
            mention_other_users(services);
        }
        let arrival = Arrival { datagram, listener: listener.map(|holder| IdKey(holder.0)), local };
        // A local requester's scope is its own interface, which need not be the listener's.
        let unscoped = |address: SocketAddr| SocketAddr::new(address.ip(), 0);
        let locate = |to| locate(services, if local { unscoped(to) } else { to }).ok();
        self.step(services, |state| state.manager.receive(arrival, locate, Instant::now()));
    }

    /// A new broker has found only these processes left. The old one sent no disconnects for the
    /// others, so this ends the connections to them.
    pub fn on_survivors(&self, services: &Services, survivors: &[Slot]) {
        let host = services.host.get();
        let is_dead =
            |address, id: CommId| host.owner(address).is_some() && !survivors.contains(&id.slot());
        self.step(services, |state| state.manager.lose_peers(is_dead, Instant::now()));
    }

    /// A deadline that was given to `Timers::schedule` with `Alarm::Cm` has passed.
    pub fn on_timer(&self, services: &Services, now: Instant) {
        self.shared.expire(&World { agent: self, services }, now);
    }

    /// Tears down the ids on the interfaces that are gone, and frees their ports.
    pub fn on_removal(&self, services: &Services, is_gone: impl Fn(u32) -> bool) {
        let is_gone = |at: &Location| is_gone(at.device.interface);
        let ids = self.step(services, |state| state.manager.remove_device(is_gone, Instant::now()));
        release_ports(services, &ids);
    }

    /// Marks an id as the application's, so that it can be reported as a leak. The manager's lock
    /// is held.
    pub fn hand_over(&self, services: &Services, key: IdKey) -> Result<()> {
        lock(&self.records).hand_over(&services.reporter, key)
    }

    pub fn step<T>(&self, services: &Services, action: impl FnOnce(&mut State) -> T) -> T {
        self.shared.step(&World { agent: self, services }, action)
    }
}

pub(crate) struct World<'a> {
    pub agent: &'a Agent,
    pub services: &'a Services,
}

impl cm::World<Location> for World<'_> {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn review(&self, manager: &mut Manager<Location>) {
        lock(&self.agent.records).follow(self.services, manager);
    }

    fn submit(&self, outputs: impl Iterator<Item = Output>) {
        let for_broker = |output| match output {
            Output::Send(datagram)
                if self.services.host.is_cut_off(datagram.source, datagram.destination) =>
            {
                None
            }
            Output::Send(datagram) => {
                self.services
                    .capture
                    .iter()
                    .for_each(|capture| capture.cm(Direction::Sent, &datagram));
                Some(CmAction::Send(datagram))
            }
            Output::OnExitMessage(end, on_exit_message) => {
                Some(CmAction::OnExitMessage(end, on_exit_message))
            }
            Output::Queued(_) | Output::Withdrawn(_) => None,
        };
        let actions: Vec<_> = outputs.filter_map(for_broker).collect();
        if !actions.is_empty() {
            self.services.client.submit(&actions);
        }
    }

    fn move_alarm(&self, from: Option<Instant>, to: Instant) {
        self.services.timers.schedule(to, Alarm::Cm);
        from.inspect(|from| self.services.timers.cancel(*from, Alarm::Cm));
    }

    fn report(&self, message: fmt::Arguments<'_>) {
        say(message);
    }
}

/// For ids that have ended while the application still holds them.
pub(crate) fn release_ports(services: &Services, ids: &[IdKey]) {
    let releases: Vec<_> = ids.iter().map(|id| CmAction::Port(PortHolder(id.0), None)).collect();
    services.client.submit(&releases);
}

/// For a connect that has found no listener on this host.
#[cold]
fn mention_other_users(services: &Services) {
    if let Some(user) = services.settings.users_of_other_brokers().first() {
        say(format_args!(
            "the connect has found no listener; user {user} has programs on softverbs here too, but \
             the runs of different users cannot talk, so start both in one run as root"
        ));
    }
}
