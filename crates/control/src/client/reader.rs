//! What the one thread that reads the connection does.

use std::os::fd::OwnedFd;

use os::in_flight::InFlightFds;
use wire::Slot;
use wire::cm::Datagram;

use super::{Attachment, Client, PeerInfo, State, borrowed, meet};
use crate::connection::{Connection, Delivery, Envelope};
use crate::protocol::{FromBroker, Reply, ToBroker};
use crate::rendezvous::lost_or_io;
use crate::stats::StatsRequest;
use crate::{CmAction, Error, Host, Injection, PortHolder, Result, cm};

/// The most messages in one `receive`, so that a flood cannot starve the caller's other work.
const RECEIVE_BATCH: usize = 64;

/// What the broker tells a process unasked.
#[derive(Debug)]
pub enum Notice {
    /// We share no memory with the process in this slot, so only packets reach it.
    PeerOfOtherUser(Slot),
    /// The interfaces or their GID tables may have changed.
    Host(Host),
    /// An introduction to the process in `slot`. `first` is true on exactly one of the two sides.
    ///
    /// A pair is introduced once by each broker, and only when one of the two asks.
    Peer {
        slot: Slot,
        first: bool,
        peer_info: PeerInfo,
        socket: OwnedFd,
        shared: OwnedFd,
    },
    /// An introduction was lost, because this process is at its limit on descriptors.
    MissedPeer {
        slot: Slot,
    },
    /// A process that we were introduced to has left the broker.
    PeerLeft(Slot),
    /// The socket on which the packets for this process's QPs arrive.
    Wire(OwnedFd),
    /// A CM message. If it is a request, `listener` holds the port that it asks for.
    Cm {
        datagram: Box<Datagram>,
        listener: Option<PortHolder>,
    },
    /// The slots that outlived the earlier broker. The on-exit messages of any others were lost with it.
    Survivors(Vec<Slot>),
    /// Whoever asked for it is told that it has taken effect once this notice has been handled.
    Fault(Injection),
    StatsSnapshot(StatsRequest),
}

impl Client {
    /// Hands waiting notices to `handle` and replies to their callers, in order, without blocking.
    /// Some may be left for the next call, so poll level-triggered. No lock is held in `handle`.
    ///
    /// An error means that the broker is gone, and it is time to [`reconnect`](Self::reconnect).
    pub fn receive(&self, mut handle: impl FnMut(Notice)) -> Result<()> {
        for _ in 0..RECEIVE_BATCH {
            let mut state = self.lock();
            let notice = match self.read(&mut state) {
                Ok(Some(envelope)) => self.interpret(&mut state, envelope),
                Ok(None) => break,
                Err(error) => {
                    self.disconnect(&mut state);
                    return Err(error);
                }
            };
            drop(state);
            match notice {
                Some(Notice::Fault(injection)) => {
                    handle(Notice::Fault(injection));
                    self.post(&mut self.lock(), &ToBroker::FaultTaken(injection.at));
                }
                notice => notice.into_iter().for_each(&mut handle),
            }
        }
        Ok(())
    }

    /// Finds or starts another broker, and tells it what this process holds. A [`Notice::Host`]
    /// follows. After an error it may be called again.
    pub fn reconnect(&self) -> Result<()> {
        let connection = meet(&self.settings)?;
        let mut state = self.lock();
        self.resume(&mut state, connection)
    }

    pub(super) fn resume(&self, state: &mut State, mut connection: Connection) -> Result<()> {
        if let Some(Attachment { slot, in_flight, identity, identity_fds, host, .. }) =
            &state.attachment
        {
            let resume =
                ToBroker::Resume { slot: *slot, identity: identity.clone(), host: host.clone() };
            connection.send(&resume, &borrowed(identity_fds), Delivery::Reliable)?;
            if let Some(in_flight) = in_flight {
                connection.send(
                    &ToBroker::InFlightSockets,
                    &in_flight.fds(),
                    Delivery::Reliable,
                )?;
            }
            let (held, unsent) = (state.holdings.restoration(), state.holdings.take_unsent());
            for message in cm::batches(&held).chain([ToBroker::Resumed]).chain(cm::batches(&unsent))
            {
                connection.send(&message, &[], Delivery::Reliable)?;
            }
        }
        connection.watch(&self.poller, 0)?;
        self.disconnect(state);
        state.connection = Some(connection);
        Ok(())
    }

    fn disconnect(&self, state: &mut State) {
        if let Some(connection) = state.connection.take() {
            connection.close(&self.poller);
        }
        state.known_groups.outdate();
        for outcome in state.calls.values_mut() {
            outcome.get_or_insert(Err(Error::Lost));
        }
        self.changed.notify_all();
    }

    fn read(&self, state: &mut State) -> Result<Option<Envelope<FromBroker>>> {
        let connection = state.connection.as_mut().ok_or(Error::Lost)?;
        connection.flush().map_err(lost_or_io)?;
        connection.watch(&self.poller, 0)?;
        connection.receive(&mut state.buffer).map_err(lost_or_io)
    }

    fn interpret(&self, state: &mut State, envelope: Envelope<FromBroker>) -> Option<Notice> {
        match envelope.message {
            FromBroker::Reply(call, reply) => {
                let outcome = state.calls.get_mut(&call)?;
                // Noted here and not by the caller, so that a reconnect cannot come between.
                if let Ok(Reply::Claimed { holder, claim, spares }) = &reply {
                    state.holdings.record(&CmAction::Port(*holder, Some(*claim)), true);
                    for spare in spares {
                        let holder = PortHolder::of_spare(spare);
                        state.holdings.record(&CmAction::Port(holder, Some(*spare)), true);
                        state.spares.add(*spare);
                    }
                }
                if let Ok(Reply::Members(group, members)) = &reply {
                    state.known_groups.learn(*group, members[..].into());
                }
                *outcome = Some(reply.map_err(Error::from));
                self.changed.notify_all();
                None
            }
            FromBroker::Dismissed(why) => {
                for outcome in state.calls.values_mut() {
                    outcome.get_or_insert_with(|| Err(why.clone().into()));
                }
                self.changed.notify_all();
                None
            }
            FromBroker::Host(host) => {
                state.attachment.as_mut()?.host.clone_from(&host);
                Some(Notice::Host(host))
            }
            FromBroker::Cm { datagram, listener } => Some(Notice::Cm { datagram, listener }),
            FromBroker::Wire => {
                let mut fds = envelope.fds?.into_iter();
                let socket = fds.next()?;
                let in_flight = fds.collect::<Vec<_>>().try_into().ok();
                state.attachment.as_mut()?.in_flight = in_flight.map(InFlightFds::from_fds);
                Some(Notice::Wire(socket))
            }
            FromBroker::GroupsChanged => {
                state.known_groups.outdate();
                None
            }
            FromBroker::PeerOfOtherUser(slot) => Some(Notice::PeerOfOtherUser(slot)),
            FromBroker::PeerLeft(slot) => Some(Notice::PeerLeft(slot)),
            FromBroker::Survivors(slots) => Some(Notice::Survivors(slots)),
            FromBroker::Fault(injection) => {
                if injection.run_wide {
                    state.attachment.as_mut()?.identity.faults.add(injection);
                }
                Some(Notice::Fault(injection))
            }
            FromBroker::StatsSnapshot => {
                StatsRequest::from_fds(envelope.fds?).map(Notice::StatsSnapshot)
            }
            FromBroker::Findings(_) | FromBroker::Departed(_) | FromBroker::Counted(_) => None,
            FromBroker::Peer { slot, first, peer_info } => {
                let mut fds = envelope.fds.unwrap_or_default().into_iter();
                let (Some(socket), Some(shared)) = (fds.next(), fds.next()) else {
                    self.post(state, &ToBroker::Forget(slot));
                    return Some(Notice::MissedPeer { slot });
                };
                let peer_info = PeerInfo { bytes: peer_info, fds: fds.collect() };
                Some(Notice::Peer { slot, first, peer_info, socket, shared })
            }
        }
    }
}
