//! The life of ids and channels, and the delivery of events.
//!
//! `calls` has what the application does with an id, and `arrivals` what peers do.

mod arrivals;
mod calls;
mod multicast;
mod removal;

use std::collections::BTreeSet;
use std::fmt;
use std::time::Instant;

use wire::Slot;
use wire::cm::{CommId, Datagram, EndKey, PortSpace};

pub use self::arrivals::Arrival;
pub use self::calls::Proposal;
use crate::connection::{Connection, Connections, Step};
use crate::ids::Ids;
use crate::queues::Queues;
use crate::{
    ChannelKey, ConnectionState, Error, Event, EventKind, Id, IdKey, IdState, Mark, QpType,
    Receipt, Result,
};

/// What the caller must do, in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Send(Datagram),
    /// From now on, this is what to send for an end if the process dies.
    OnExitMessage(EndKey, Option<Datagram>),
    /// The channel has one more unread event.
    Queued(ChannelKey),
    /// It has one fewer, though none was fetched.
    Withdrawn(ChannelKey),
}

/// What an id was when its destruction began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryState {
    pub state: IdState,
    pub connection: Option<ConnectionState>,
    /// The connection, which may outlive the id.
    end: Option<CommId>,
}

impl fmt::Display for EntryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)?;
        self.connection
            .map_or(Ok(()), |connection| write!(f, " with its connection in {connection}"))
    }
}

/// One process's connection manager. `D` is the caller's handle on a device, which an id holds
/// for as long as it is bound to it.
pub struct Manager<D> {
    last_id: IdKey,
    ids: Ids<D>,
    /// The ids on each channel.
    members: BTreeSet<(ChannelKey, IdKey)>,
    queues: Queues,
    connections: Connections,
    random: fastrand::Rng,
    outputs: Vec<Output>,
}

impl<D> Manager<D> {
    /// `seed` decides the first PSNs and connection ids.
    pub fn new(slot: Slot, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            last_id: IdKey(0),
            ids: Ids::new(),
            members: BTreeSet::new(),
            queues: Queues::default(),
            connections: Connections::new(slot, random.u32(..)),
            random,
            outputs: Vec::new(),
        }
    }

    pub fn outputs(&mut self) -> impl Iterator<Item = Output> {
        self.outputs.drain(..)
    }

    /// An id that has been made, changed or destroyed since this last returned it.
    pub fn next_change(&mut self) -> Option<(IdKey, Option<&Id<D>>)> {
        self.ids.next_change()
    }

    /// Each event that is unread (false) or unacknowledged (true), with the id it is charged to.
    pub fn pending_events(&self) -> impl Iterator<Item = (IdKey, EventKind, bool)> {
        self.queues.pending()
    }

    /// Each id that has a connection, with the state of that.
    pub fn connection_states(&self) -> impl Iterator<Item = (IdKey, ConnectionState)> {
        let state = |id: &Id<D>| self.connections.get(id.connection?).map(Connection::state);
        self.ids.iter().filter_map(move |(key, id)| Some((*key, state(id)?)))
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.connections.next_deadline().map(|(due, _)| due)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((_, id)) = self.connections.next_deadline().filter(|(due, _)| *due <= now) {
            self.drive(id, |connection| connection.expire(now));
        }
    }

    /// Whether there is no id, and no connection or event that has outlived one.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
            && self.members.is_empty()
            && self.connections.is_empty()
            && self.queues.is_empty()
    }

    pub fn create_channel(&mut self) -> ChannelKey {
        self.queues.open()
    }

    /// Destroys a channel and every id on it, and returns those ids.
    pub fn destroy_channel(&mut self, channel: ChannelKey, now: Instant) -> Vec<IdKey> {
        let members = self.members.range((channel, IdKey(0))..=(channel, IdKey(u64::MAX)));
        let members: Vec<_> = members.map(|(_, key)| *key).collect();
        for key in &members {
            self.destroy_id(*key, now);
        }
        self.queues.close(channel);
        members
    }

    pub fn create_id(
        &mut self,
        channel: ChannelKey,
        space: PortSpace,
        qp_type: QpType,
    ) -> Result<IdKey> {
        if !self.queues.is_open(channel) {
            return Err(Error::NoSuchChannel);
        }
        Ok(self.add(Id::new(channel, space, qp_type)))
    }

    pub fn id(&self, key: IdKey) -> Result<&Id<D>> {
        let id = self.ids.get(&key).ok_or(Error::NoSuchId)?;
        if id.state == IdState::DeviceRemoval { Err(Error::DeviceRemoved) } else { Ok(id) }
    }

    /// Tells the peer, drops the id's unread events and rejects the requests among them. What is
    /// left to wait for is [`Self::unacknowledged`]. `None` if the id has gone already.
    pub fn destroy_id(&mut self, key: IdKey, now: Instant) -> Option<EntryState> {
        let id = self.ids.remove(&key)?;
        self.members.remove(&(id.channel, key));
        let connection = id.connection.and_then(|id| self.connections.get(id));
        let on_entry = EntryState {
            state: id.state,
            connection: connection.map(Connection::state),
            end: id.connection,
        };
        if let Some(connection) = id.connection {
            self.drive(connection, |connection| connection.abandon(now));
        }
        let unread = self.queues.withdraw(id.channel, key, |_| true, &mut self.outputs);
        for event in unread.into_iter().chain(id.overflow) {
            if event.listener.is_some() {
                self.destroy_id(event.id, now);
            }
        }
        Some(on_entry)
    }

    /// What has become of the connection of a destroyed id, if it had one.
    pub fn remains_of(&self, destroyed: EntryState) -> Option<ConnectionState> {
        let remains = self.connections.get(destroyed.end?);
        Some(remains.map_or(ConnectionState::Idle, Connection::state))
    }

    /// Moves an id to the end of another channel, with its unread events and the ids of the
    /// requests among them.
    pub fn migrate(&mut self, key: IdKey, to: ChannelKey) -> Result<()> {
        let from = self.id(key)?.channel;
        if !self.queues.is_open(to) {
            return Err(Error::NoSuchChannel);
        }
        self.rehome(key, to);
        for request in self.ids[&key].overflow.iter().map(|event| event.id).collect::<Vec<_>>() {
            self.rehome(request, to);
        }
        for event in self.queues.withdraw(from, key, |_| true, &mut self.outputs) {
            self.rehome(event.id, to);
            self.queues.push(to, event, &mut self.outputs);
        }
        Ok(())
    }

    pub fn fetch(&mut self, channel: ChannelKey) -> Option<(Event, Receipt)> {
        let (event, receipt) = self.queues.fetch(channel)?;
        if let Some(listener) = event.listener.and_then(|key| self.ids.get_mut(&key)) {
            match listener.overflow.pop_front() {
                Some(request) => self.enqueue(request),
                None => listener.backlog_room += 1,
            }
        }
        Some((event, receipt))
    }

    pub fn acknowledge(&mut self, receipt: Receipt) {
        self.queues.acknowledge(receipt);
    }

    /// This moment, for [`Self::unacknowledged`].
    pub fn mark(&mut self) -> Mark {
        self.queues.mark()
    }

    /// The events that were fetched before `mark`, are charged to the id and have not been
    /// acknowledged. The id may have been destroyed.
    pub fn unacknowledged(&self, key: IdKey, mark: Mark) -> Vec<EventKind> {
        self.queues.unacknowledged(key, mark)
    }

    fn add(&mut self, id: Id<D>) -> IdKey {
        self.last_id.0 += 1;
        self.members.insert((id.channel, self.last_id));
        self.ids.insert(self.last_id, id);
        self.last_id
    }

    fn id_mut(&mut self, key: IdKey) -> Result<&mut Id<D>> {
        self.id(key)?;
        self.ids.get_mut(&key).ok_or(Error::NoSuchId)
    }

    fn rehome(&mut self, key: IdKey, to: ChannelKey) {
        if let Some(id) = self.ids.get_mut(&key) {
            self.members.remove(&(std::mem::replace(&mut id.channel, to), key));
            self.members.insert((to, key));
        }
    }

    fn report(&mut self, id: IdKey, kind: EventKind) {
        self.enqueue(Event { id, listener: None, kind, private_data: Vec::new() });
    }

    fn enqueue(&mut self, event: Event) {
        let channel = self.ids[&event.charged_to()].channel;
        self.queues.push(channel, event, &mut self.outputs);
    }

    fn drive(&mut self, id: CommId, input: impl FnOnce(&mut Connection) -> Step) {
        let driven = self.try_drive(id, |connection| Ok(input(connection)));
        debug_assert_eq!(driven, Ok(()));
    }

    /// Gives a connection an input, and passes what follows to the peer and the application.
    fn try_drive(
        &mut self,
        id: CommId,
        input: impl FnOnce(&mut Connection) -> Result<Step>,
    ) -> Result<()> {
        let apply = |it: &mut Connection| (input(it), it.owner);
        let (step, owner) =
            self.connections.update(id, &mut self.outputs, apply).ok_or(Error::NoSuchId)?;
        let Step { send, event, private_data } = step?;
        self.outputs.extend(send.map(Output::Send));
        let Some(id) = owner else { return Ok(()) };
        // This lists the id for `next_change`, also when there is no event.
        let owner = self.id_mut(id)?;
        if let Some(kind) = event.filter(|kind| owner.admit(*kind)) {
            self.enqueue(Event { id, listener: None, kind, private_data });
        }
        Ok(())
    }
}
