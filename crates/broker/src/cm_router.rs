//! Takes each CM message to the process or host that it is for, and speaks for those that are gone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use control::connection::Delivery;
use control::protocol::{Discard, FromBroker, Reach};
use control::{CmAction, Host, LinkChoice, PortHolder};
use wire::Slot;
use wire::cm::{Addressee, Datagram, Denial};

use crate::clients::{ClientId, Clients};
use crate::multicast::Memberships;
use crate::on_exit_messages::OnExitMessages;
use crate::ports::{Owner, Ports};
use crate::qp1::{Origin, Qp1};

/// How long a request waits for somebody to listen on its port. On hardware it takes far longer
/// to connect than to listen, and programs such as `perftest -R` start both at once. Here the two
/// take about as long, so the scheduler would pick the winner.
const GRACE: Duration = Duration::from_millis(200);
/// The most requests that wait, and how full other hosts may make that queue. Any more are
/// rejected at once.
const MAX_EARLY: usize = 4096;
const MAX_EARLY_FROM_OTHERS: usize = 1024;
/// The most reads of the socket before the processes have their turn.
const TURN: usize = 64;

pub struct CmRouter {
    pub ports: Ports,
    pub qp1: Qp1,
    pub memberships: Memberships,
    on_exit_messages: OnExitMessages,
    /// Requests that have no listener yet, oldest first, each with the end of its grace.
    early: VecDeque<(Instant, Datagram, Origin)>,
}

/// Why a message reaches no process.
enum Undelivered {
    Denied(Denial),
    /// The process has too much to read already.
    Overload,
}

impl From<Denial> for Undelivered {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl CmRouter {
    pub fn new(ports: Ports, qp1: Qp1) -> Self {
        let (memberships, on_exit_messages, early) = Default::default();
        Self { ports, qp1, memberships, on_exit_messages, early }
    }

    pub fn act(&mut self, clients: &mut Clients, host: &Host, slot: Slot, action: CmAction) {
        match action {
            CmAction::Send(datagram) => {
                let reach = clients.processes.get(&slot).map(|process| process.reach);
                self.send(clients, host, reach.unwrap_or_default(), datagram)
            }
            CmAction::OnExitMessage(end, on_exit_message) => {
                self.on_exit_messages.set(end, slot, on_exit_message)
            }
            CmAction::Port(holder, claim) => self.ports.set((slot, holder), claim),
            CmAction::Member(group, how) => self.memberships.set(clients, slot, group, how),
        }
    }

    /// Frees the ports of a process that has gone, and tells its peers.
    pub fn clean_up_process(
        &mut self,
        clients: &mut Clients,
        host: &Host,
        slot: Slot,
        reach: Reach,
    ) {
        self.ports.release_all(slot);
        self.memberships.remove_all(clients, slot);
        self.qp1.group.iter().for_each(|group| group.end_multicast(slot));
        for on_exit_message in self.on_exit_messages.take_all(slot) {
            self.send(clients, host, reach, on_exit_message);
        }
    }

    /// Routes a bounded run of the packets that wait.
    pub fn receive(&mut self, clients: &mut Clients, host: &Host) {
        for _ in 0..TURN {
            let Some(arrivals) = self.qp1.receive(host) else { break };
            for (datagram, origin) in arrivals {
                self.route(clients, datagram, origin);
            }
        }
    }

    /// Delivers the waiting requests that now have a listener.
    pub fn deliver_early(&mut self, clients: &mut Clients) {
        for (due, request, origin) in std::mem::take(&mut self.early) {
            match self.listener(&request) {
                Ok(_) => self.deliver(clients, request, origin),
                Err(_) => self.early.push_back((due, request, origin)),
            }
        }
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.early.front().map(|(due, ..)| *due)
    }

    pub fn expire(&mut self, clients: &mut Clients, now: Instant) {
        while let Some((_, request, origin)) = self.early.pop_front_if(|(due, ..)| *due <= now) {
            self.deliver(clients, request, origin);
        }
    }

    /// Sends for a process. What cannot be a packet stays here, so that two local ends can still
    /// part after their address has gone.
    fn send(&mut self, clients: &mut Clients, host: &Host, reach: Reach, datagram: Datagram) {
        let is_ours = |address| host.owner(address).is_some();
        let has_wire = self.qp1.group.is_some() && is_ours(datagram.source);
        if has_wire && !is_ours(datagram.destination) && !reach.local {
            // The route may be back by the next retry.
            let _ = self.qp1.send(&datagram, Origin::OtherHost);
        } else if has_wire
            && reach.link == LinkChoice::Udp
            && is_ours(datagram.destination)
            && self.qp1.send(&datagram, Origin::ThisHost).is_ok()
        {
            // At once, or a burst would overflow our own socket.
            self.receive(clients, host);
        } else {
            self.route(clients, datagram, Origin::ThisHost);
        }
    }

    fn route(&mut self, clients: &mut Clients, datagram: Datagram, origin: Origin) {
        if let addressee @ Addressee::Passive(end) = datagram.addressee()
            && self.on_exit_messages.holder(&end).is_none()
        {
            // A waiting request is repeated, or its sender has given up.
            self.early.retain(|(_, request, _)| request.addressee() != addressee);
            let room = if origin == Origin::ThisHost { MAX_EARLY } else { MAX_EARLY_FROM_OTHERS };
            if datagram.request().is_some()
                && self.listener(&datagram) == Err(Denial::NoService)
                && self.early.len() < room
            {
                return self.early.push_back((Instant::now() + GRACE, datagram, origin));
            }
        }
        self.deliver(clients, datagram, origin);
    }

    fn deliver(&mut self, clients: &mut Clients, datagram: Datagram, origin: Origin) {
        match self.recipient(clients, &datagram, origin) {
            Ok((client, listener, delivery)) => {
                let notice = FromBroker::Cm { datagram: Box::new(datagram), listener };
                clients.send(client, &notice, &[], delivery);
            }
            Err(Undelivered::Overload) => self.qp1.count(Discard::Overload),
            Err(Undelivered::Denied(denial)) => match (datagram.deny(denial), origin) {
                // A denial is never itself denied, so this ends.
                (Some(answer), Origin::ThisHost) => self.deliver(clients, answer, origin),
                (Some(answer), Origin::OtherHost) => drop(self.qp1.send(&answer, origin)),
                (None, _) => {}
            },
        }
    }

    fn recipient(
        &mut self,
        clients: &Clients,
        datagram: &Datagram,
        origin: Origin,
    ) -> Result<(ClientId, Option<PortHolder>, Delivery), Undelivered> {
        // To other hosts, a process under `--local` does not exist.
        let client = |slot| {
            let process = clients.processes.get(&slot);
            let process = process.filter(|it| origin == Origin::ThisHost || !it.reach.local);
            process.map(|process| process.client).ok_or(Denial::NoService)
        };
        let end = match datagram.addressee() {
            Addressee::Id(id) => return Ok((client(id.slot())?, None, Delivery::Lossy)),
            Addressee::Passive(end) => end,
        };
        let listener = self.listener(datagram);
        // A request that was taken once stays with that process, whatever became of the listener.
        if let Some(slot) = self.on_exit_messages.holder(&end) {
            let listener = listener.ok().filter(|(listening, _)| *listening == slot);
            return Ok((client(slot)?, listener.map(|(_, holder)| holder), Delivery::Lossy));
        }
        let (slot, holder) = listener?;
        let client = client(slot)?;
        // The process may die before it reads the request.
        let on_exit_message = datagram.deny(Denial::Declined).ok_or(Denial::NoService)?;
        if !self.on_exit_messages.presume(end, slot, on_exit_message, origin) {
            return Err(Undelivered::Overload);
        }
        // Only the process's answer makes room for another host's next request.
        let delivery =
            if origin == Origin::OtherHost { Delivery::Reliable } else { Delivery::Lossy };
        Ok((client, Some(holder), delivery))
    }

    fn listener(&self, datagram: &Datagram) -> Result<Owner, Denial> {
        let (service, header) = datagram.request().ok_or(Denial::NoService)?;
        let (space, port) = service.port().ok_or(Denial::NoService)?;
        self.ports.listener(space, port, header.map(|header| header.destination))
    }
}
