//! A QP on the wire link.

use std::sync::Arc;
use std::time::{Duration, Instant};

use os::udp::Addressing;
use queue::{Ending, Origin, Path, QpType, QueuePair};
use rustix::io::Errno;
use transport::roce::{Connection, DropCause, Surroundings};
use wire::packet::{Body, Carrier, Header};
use wire::{Grh, Qpn};

use super::Live;
use super::live::Route;
use crate::engine::network::{Batch, Outlet, SharedWindow, addressing, count_drop};
use crate::engine::{Alarm, Engine};

/// A sender of short messages hears from us at least once in so many packets.
const MOST_UNACKNOWLEDGED: u32 = 16;

type World<'a, 'b> = Surroundings<'a, Batch<'b>, Engine, Engine>;

/// A connected QP's way to its peer.
pub(super) struct WireRoute {
    pub connection: Connection,
    outlet: Arc<Outlet>,
    window: SharedWindow,
    way: Addressing,
    carrier: Carrier,
    /// Since when an acknowledgement has been held back, and for how many packets.
    held: Option<(Instant, u32)>,
    /// Whether the engine knows that we may be holding one.
    listed: bool,
    pub port_up: bool,
}

impl WireRoute {
    pub fn new(engine: &Engine, qp: &QueuePair, path: &Path, outlet: Arc<Outlet>) -> Self {
        let (way, window) = (addressing(path), engine.network.window(path.vector.destination));
        let (connection, carrier) = (Connection::new(qp), outlet.carrier(&way));
        Self { connection, outlet, window, way, carrier, held: None, listed: false, port_up: true }
    }

    /// What the network has said of our packets to the peer in the last `period`.
    pub fn bounce(&self, period: Duration) -> Option<String> {
        let host = self.way.destination;
        Some(match self.outlet.bounce(host, period)? {
            Errno::CONNREFUSED => format!(
                "UDP port 4791 is unreachable at {host}; nothing runs there, its process has \
                 ended, or a firewall rejects the packets"
            ),
            other => format!("packets to {host} have bounced: {}", std::io::Error::from(other)),
        })
    }

    /// Does `work`, and sends its packets. Returns whether other QPs are then due for the window.
    #[inline]
    #[must_use]
    fn work(&mut self, engine: &Engine, work: impl FnOnce(&mut Connection, &mut World)) -> bool {
        let mut window = self.window.lock();
        let link = &mut self.outlet.batch(&self.way, &self.carrier);
        link.port_up = self.port_up;
        work(
            &mut self.connection,
            &mut Surroundings { link, window: &mut window, memory: engine, clock: engine },
        );
        if !self.connection.responder.owes_acknowledgement() {
            self.held = None;
        }
        window.has_turn_due()
    }

    /// Does `work` and acknowledges. Our lock keeps us from serving other QPs, so that is left to
    /// the background thread.
    #[inline]
    pub fn act(
        &mut self,
        engine: &Engine,
        qp: &mut QueuePair,
        work: impl FnOnce(&mut Connection, &mut QueuePair, &mut World),
    ) {
        let others_are_due = self.work(engine, |connection, world| {
            work(connection, qp, world);
            connection.acknowledge(qp, world);
        });
        if others_are_due {
            engine.timers.schedule(Instant::now(), Alarm::Turns);
        }
    }

    /// Returns the window, if other QPs are due for it.
    #[inline]
    fn on_packets<'a>(
        &mut self,
        engine: &Engine,
        qp: &mut QueuePair,
        packets: impl Iterator<Item = (Header, &'a [u8])>,
        may_wait: bool,
    ) -> Option<SharedWindow> {
        let (source, mut count) = (self.way.destination, self.held.map_or(0, |(_, count)| count));
        let others_are_due = self.work(engine, |connection, world| {
            let before = connection.responder.expected_psn();
            let mut has_responses = false;
            for (header, payload) in packets {
                has_responses |= header.body.is_response();
                if let Err(cause) = connection.on_packet(qp, &header, payload, world) {
                    count_drop(cause, source);
                }
            }
            if has_responses || !qp.state().receives() {
                connection.transmit(qp, world);
            }
            // Only the end of a new message gives the application something to answer.
            let new = connection.responder.expected_psn() - before;
            count += new;
            let answerable =
                new > 0 && qp.arriving_write().is_none() && count < MOST_UNACKNOWLEDGED;
            if !(may_wait && answerable) || world.link.has_packets() {
                connection.acknowledge(qp, world);
            }
        });
        if self.connection.responder.owes_acknowledgement() {
            self.held = Some((self.held.map_or_else(Instant::now, |(since, _)| since), count));
        }
        others_are_due.then(|| self.window.clone())
    }
}

impl Live {
    /// Handles packets that came by `way`, and adds the QP to `owing` if it holds an
    /// acknowledgement back. Returns its window, if other QPs are due for that.
    #[inline]
    pub fn on_packets<'a>(
        &mut self,
        engine: &Engine,
        way: &Addressing,
        packets: impl Iterator<Item = (Header, &'a [u8])>,
        may_wait: bool,
        owing: &mut Vec<Qpn>,
    ) -> Option<SharedWindow> {
        let mut window = None;
        match &mut self.route {
            _ if !self.port_up => packets.for_each(drop),
            Route::Wire(route)
                if (way.source, way.destination) == (route.way.destination, route.way.source) =>
            {
                window = route.on_packets(engine, &mut self.qp, packets, may_wait);
                if route.held.is_some() && !std::mem::replace(&mut route.listed, true) {
                    owing.push(self.qp.qpn());
                }
            }
            Route::None if self.qp.config().qp_type == QpType::Ud => {
                for (header, payload) in packets {
                    if let Err(cause) = self.on_datagram(engine, way, &header, payload) {
                        count_drop(cause, way.source);
                    }
                }
            }
            Route::None => packets.for_each(|_| count_drop(DropCause::NotReady, way.source)),
            _ => packets.for_each(|_| count_drop(DropCause::Address, way.source)),
        }
        self.settle(engine);
        window
    }

    fn on_datagram(
        &mut self,
        engine: &Engine,
        way: &Addressing,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), DropCause> {
        let Body::Datagram { qkey, source, end } = header.body else {
            return Err(DropCause::Opcode);
        };
        let (host, destination) = (engine.host(), way.destination.into());
        let is_ours =
            host.interface(self.interface).is_some_and(|it| it.gid_index(destination).is_some());
        match () {
            () if !self.qp.state().receives() => return Err(DropCause::NotReady),
            () if !is_ours && !destination.is_multicast() => return Err(DropCause::Address),
            () if payload.len() > self.port_mtu.bytes() as usize => return Err(DropCause::Length),
            () => {}
        }
        let grh = Grh {
            source: way.source.into(),
            destination,
            traffic_class: way.traffic_class,
            flow_label: way.flow_label,
            hop_limit: way.hop_limit,
            payload_len: Grh::datagram_len(payload.len() as u32, end.is_some()),
        };
        let origin = Origin::over_ip(source, way.source.is_ipv4());
        let ending = Ending { rider: end, solicited: header.solicited };
        let placed = self.qp.receive_datagram(&grh.encode(), payload, qkey, origin, ending, engine);
        let is_wrong_key = qkey != self.qp.attributes().qkey;
        placed.then_some(()).ok_or(if is_wrong_key {
            DropCause::Qkey
        } else {
            DropCause::NoReceive
        })
    }

    /// Sends an acknowledgement that has been held back for `age`. Returns whether none is left.
    pub fn pay_ack(&mut self, engine: &Engine, age: Duration) -> bool {
        let Route::Wire(route) = &mut self.route else { return true };
        match route.held {
            Some((since, _)) if since.elapsed() < age => return false,
            Some(_) => route.act(engine, &mut self.qp, |_, _, _| {}),
            None => {}
        }
        route.listed = false;
        self.settle(engine);
        true
    }

    /// The caller goes on serving `window` afterwards.
    pub fn take_turn(&mut self, engine: &Engine, window: &SharedWindow) {
        if let Route::Wire(route) = &mut self.route
            && Arc::ptr_eq(&route.window, window)
        {
            let _ =
                route.work(engine, |connection, world| connection.take_turn(&mut self.qp, world));
            self.settle(engine);
        }
    }
}
