//! What the broker does for each message.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use control::Host;
use control::connection::{Delivery, Envelope};
use control::protocol::{Call, FromBroker, Identity, Refusal, Reply, ToBroker};
use os::in_flight::InFlightFds;
use rustix::io::Errno;
use wire::Slot;

use crate::clients::ClientId;
use crate::group::Group;
use crate::other_users::OtherUser;
use crate::server::Broker;

impl Broker {
    /// Acts on one message. An error means that the client broke the protocol.
    pub fn handle(&mut self, id: ClientId, mut envelope: Envelope<ToBroker>) -> io::Result<()> {
        if !self.clients.restrict(id, &mut envelope.message) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let Some(client) = self.clients.get(id) else { return Ok(()) };
        // It is never postponed, since all that follows depends on it.
        if let ToBroker::OnBehalfOf { uid, run } = envelope.message {
            client.other_user = Some(OtherUser { uid, run });
            return Ok(());
        }
        let slot = client.slot;
        if let Some(recovery) = &mut self.recovery
            && !slot.is_some_and(|slot| recovery.absent.contains(&slot))
            && !matches!(envelope.message, ToBroker::Resume { .. })
        {
            recovery.postponed.push((id, envelope));
            return Ok(());
        }

        let fds = envelope.fds.ok_or_else(|| io::Error::from(Errno::MFILE));
        match (envelope.message, slot) {
            (ToBroker::Call(call, Call::MemberAfter(key)), None) => {
                self.show_member_after(id, call, key)
            }
            (ToBroker::Call(call, Call::Inject(scope, spec, seed)), None) => {
                self.inject(id, call, scope, spec, seed)
            }
            (ToBroker::Call(call_id, call), _) => {
                let mut reply_fd = None;
                let reply = match (call, slot) {
                    (Call::Host, _) => Ok(Reply::Host(self.current_host())),
                    (Call::Attach(identity), None) => {
                        self.attach(id, identity, fds).map(|(slot, lease)| {
                            reply_fd = Some(lease);
                            let ordinal = self.ordinal_of(id);
                            let (host, run) = (self.host.clone(), self.run_of(id));
                            let faults = run.map(|run| run.faults.clone()).unwrap_or_default();
                            Reply::Attached { slot, host, faults, ordinal }
                        })
                    }
                    (Call::Report(findings), Some(_)) => {
                        self.pass_on(id, findings);
                        Ok(Reply::Done)
                    }
                    (Call::Counters(scope), _) => Ok(Reply::Counters(self.counters(scope))),
                    (Call::FlushEvents, None) => {
                        self.dismiss_the_dead();
                        Ok(Reply::Done)
                    }
                    (Call::Introduce { slot: other, shared_len }, Some(slot)) => {
                        let found = self.clients.introduce(slot, other, shared_len);
                        found.map(Reply::Introduced).map_err(Refusal::from)
                    }
                    (Call::PortStatus, _) => self.cm_router.qp1.status().map(Reply::PortStatus),
                    (Call::OpenWire, Some(slot)) => self.open_wire(id, slot),
                    (Call::Claim { holder, claim, spares }, Some(slot)) => {
                        let ports = &mut self.cm_router.ports;
                        let granted = ports.claim((slot, holder), claim).map(|claim| {
                            let spares = ports.claim_spares(slot, claim, spares);
                            Reply::Claimed { holder, claim, spares }
                        });
                        if claim.listening {
                            self.cm_router.deliver_early(&mut self.clients);
                        }
                        granted
                    }
                    (Call::Members(group), Some(_)) => {
                        Ok(Reply::Members(group, self.cm_router.memberships.tell(id, group)))
                    }
                    _ => return Err(io::ErrorKind::InvalidData.into()),
                };
                let fd = reply_fd.as_ref().map(AsFd::as_fd);
                self.clients.reply(id, call_id, reply, fd.as_slice());
            }
            (ToBroker::Resume { slot, identity, host }, None) => {
                self.resume(id, slot, identity, fds?, &host)?
            }
            (ToBroker::Monitor { run, owner, audit, counted }, None) => {
                self.add_monitor(id, (run, owner, audit), &counted, fds.unwrap_or_default().pop())?
            }
            (ToBroker::Mention(finding), Some(_)) => self.pass_on(id, vec![finding]),
            (ToBroker::StatsSnapshot(key), None) => self.pass_stats_request(key.into(), &fds?),
            (ToBroker::FaultTaken(at), Some(_)) => self.note_taken(id, at),
            (ToBroker::InFlightSockets, Some(_)) => self.adopt_group(fds?)?,
            (ToBroker::Resumed, Some(slot)) => {
                self.recovery.as_mut().map(|recovery| recovery.absent.remove(&slot));
            }
            (ToBroker::Cm(actions), Some(slot)) => {
                for action in actions {
                    self.cm_router.act(&mut self.clients, &self.host, slot, action);
                }
            }
            (ToBroker::Forget(other), Some(slot)) => self.clients.forget_introduction(slot, other),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    /// Includes a change that was made before the call but whose event is still to be handled.
    fn current_host(&mut self) -> Host {
        self.follow_changes();
        self.host.clone()
    }

    fn attach(
        &mut self,
        id: ClientId,
        identity: Identity,
        fds: io::Result<Vec<OwnedFd>>,
    ) -> Result<(Slot, OwnedFd), Refusal> {
        self.follow_changes();
        let in_use = |slot| self.clients.processes.contains_key(&slot);
        let (slot, lease) = self.slots.lease(Instant::now(), in_use)?;
        self.enrol(id, slot, identity, fds?)?;
        if let Some(group) = &self.cm_router.qp1.group {
            group.clear(slot);
        }
        Ok((slot, lease))
    }

    /// Makes a client the process in `slot`, and a member of its run.
    fn enrol(
        &mut self,
        id: ClientId,
        slot: Slot,
        mut identity: Identity,
        fds: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let (run, faults) = (identity.run, std::mem::take(&mut identity.faults));
        self.clients.attach(id, slot, identity, fds)?;
        self.inherited.remove(&slot);
        self.announce_stamp(id);
        if let Some(run) = run {
            self.runs.entry(run).or_default().faults.merge(&faults);
        }
        Ok(())
    }

    fn open_wire(&mut self, id: ClientId, slot: Slot) -> Result<Reply, Refusal> {
        let fds = self.cm_router.qp1.open()?.share(slot)?;
        // The in-flight descriptors are the sockets of all processes.
        let fds = if self.clients.other_user(id).is_some() { &fds[..1] } else { &fds };
        self.clients.send(id, &FromBroker::Wire, fds, Delivery::Reliable);
        Ok(Reply::WireOpened)
    }

    /// The lock allows only one group at a time, so every process offers the same.
    fn adopt_group(&mut self, fds: Vec<OwnedFd>) -> io::Result<()> {
        let in_flight =
            InFlightFds::from_fds(fds.try_into().map_err(|_| io::ErrorKind::InvalidData)?);
        let group = &mut self.cm_router.qp1.group;
        if group.is_none() {
            // Without the group, the process is still better off served than turned away.
            *group = Group::adopt(in_flight).ok();
        }
        Ok(())
    }

    fn resume(
        &mut self,
        id: ClientId,
        slot: Slot,
        identity: Identity,
        fds: Vec<OwnedFd>,
        host: &Host,
    ) -> io::Result<()> {
        // The process holds the lease, so this can only be a connection that it has given up.
        if let Some(earlier) = self.clients.processes.get(&slot) {
            self.dismiss(earlier.client);
        }
        self.enrol(id, slot, identity, fds)?;
        // Its GID indices are in use, and nobody has seen ours yet.
        if self.clients.processes.len() == 1 && self.clients.other_user(id).is_none() {
            self.refresh_host(host);
        }
        self.clients.send(id, &FromBroker::Host(self.host.clone()), &[], Delivery::Latest);
        Ok(())
    }
}
