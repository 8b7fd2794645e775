//! QP 1: takes each CM message to the process that it is for, and speaks for those that are gone.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use control::connection::Delivery;
use control::protocol::FromBroker;
use control::{CmAction, PortHolder};
use wire::Slot;
use wire::cm::{Addressee, Datagram, Denial, EndKey};

use crate::clients::Clients;
use crate::ports::{Owner, Ports};

/// How long a request waits for somebody to listen on its port. On hardware it takes far longer
/// to connect than to listen, and programs such as `perftest -R` start both at once. Here the two
/// take about as long, so the scheduler would pick the winner.
const GRACE: Duration = Duration::from_millis(200);
/// The most requests that wait. Any more are rejected at once.
const MAX_EARLY: usize = 4096;

pub struct Switchboard {
    pub ports: Ports,
    /// For each live end, its process and what to send if that dies.
    wills: HashMap<EndKey, (Slot, Datagram)>,
    /// Requests that have no listener yet, oldest first, each with the end of its grace.
    early: VecDeque<(Instant, Datagram)>,
}

impl Switchboard {
    pub fn new(ports: Ports) -> Self {
        Self { ports, wills: HashMap::new(), early: VecDeque::new() }
    }

    pub fn act(&mut self, clients: &mut Clients, slot: Slot, action: CmAction) {
        match action {
            CmAction::Send(datagram) => self.route(clients, datagram),
            CmAction::Will(key, Some(will)) => drop(self.wills.insert(key, (slot, will))),
            CmAction::Will(key, None) => {
                if self.wills.get(&key).is_some_and(|(holder, _)| *holder == slot) {
                    self.wills.remove(&key);
                }
            }
            CmAction::Port(holder, claim) => self.ports.set((slot, holder), claim),
        }
    }

    /// Frees the ports of a process that has gone, and tells its peers.
    pub fn settle_estate(&mut self, clients: &mut Clients, slot: Slot) {
        self.ports.release_all(slot);
        let wills: Vec<_> = self.wills.extract_if(|_, (holder, _)| *holder == slot).collect();
        for (_, (_, will)) in wills {
            self.route(clients, will);
        }
    }

    /// Delivers the waiting requests that now have a listener.
    pub fn deliver_early(&mut self, clients: &mut Clients) {
        for (due, request) in std::mem::take(&mut self.early) {
            match self.listener(&request) {
                Ok(_) => self.deliver(clients, request),
                Err(_) => self.early.push_back((due, request)),
            }
        }
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.early.front().map(|(due, _)| *due)
    }

    pub fn expire(&mut self, clients: &mut Clients, now: Instant) {
        while let Some((_, request)) = self.early.pop_front_if(|(due, _)| *due <= now) {
            self.deliver(clients, request);
        }
    }

    fn route(&mut self, clients: &mut Clients, datagram: Datagram) {
        if let addressee @ Addressee::Passive(key) = datagram.addressee()
            && !self.wills.contains_key(&key)
        {
            // A waiting request is repeated, or its sender has given up.
            self.early.retain(|(_, request)| request.addressee() != addressee);
            if datagram.request().is_some()
                && self.listener(&datagram) == Err(Denial::NoService)
                && self.early.len() < MAX_EARLY
            {
                return self.early.push_back((Instant::now() + GRACE, datagram));
            }
        }
        self.deliver(clients, datagram);
    }

    fn deliver(&mut self, clients: &mut Clients, datagram: Datagram) {
        let found = self.recipient(&datagram).and_then(|(slot, listener)| {
            Ok((clients.processes.get(&slot).ok_or(Denial::NoService)?.client, listener))
        });
        match found {
            Ok((client, listener)) => {
                let notice = FromBroker::Cm { datagram: Box::new(datagram), listener };
                clients.send(client, &notice, &[], Delivery::Lossy);
            }
            // A denial is never itself denied, so this ends.
            Err(denial) => {
                datagram.deny(denial).into_iter().for_each(|answer| self.deliver(clients, answer))
            }
        }
    }

    fn recipient(&mut self, datagram: &Datagram) -> Result<(Slot, Option<PortHolder>), Denial> {
        let key = match datagram.addressee() {
            Addressee::Id(id) => return Ok((id.slot(), None)),
            Addressee::Passive(key) => key,
        };
        let listener = self.listener(datagram);
        // A request that was taken once stays with that process, whatever became of the listener.
        if let Some(&(slot, _)) = self.wills.get(&key) {
            let listener = listener.ok().filter(|(listening, _)| *listening == slot);
            return Ok((slot, listener.map(|(_, holder)| holder)));
        }
        let (slot, holder) = listener?;
        // The process may die before it reads the request.
        self.wills.extend(datagram.deny(Denial::Declined).map(|will| (key, (slot, will))));
        Ok((slot, Some(holder)))
    }

    fn listener(&self, datagram: &Datagram) -> Result<Owner, Denial> {
        let (service, header) = datagram.request().ok_or(Denial::NoService)?;
        let (space, port) = service.port().ok_or(Denial::NoService)?;
        self.ports.listener(space, port, header.map(|header| header.destination))
    }
}
