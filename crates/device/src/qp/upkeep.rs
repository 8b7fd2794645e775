//! What happens to a QP from outside its connection: its port and its device fail, and its record
//! is kept up to date.

use std::sync::Arc;

use control::records::{Detail, Peer};
use queue::{Attributes, Mask, QpState};
use transport::{Datagram, DatagramLink, Outbound, Unsent};

use super::Live;
use super::live::Route;
use crate::engine::Engine;
use crate::events::EventQueue;
use crate::{AsyncEvent, Device, Port};

impl Live {
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// Whether the QP is in the context that has these events.
    pub fn reports_to(&self, events: &Arc<EventQueue<AsyncEvent>>) -> bool {
        Arc::ptr_eq(self.context.events(), events)
    }

    /// While the port is down, all that the QP sends or is sent is lost. Retries bridge a short gap.
    pub fn follow_port(&mut self, engine: &Engine, port: Port) {
        self.port_mtu = port.mtu;
        let up = port.active && !engine.is_partitioned();
        if std::mem::replace(&mut self.port_up, up) != up {
            self.connect_route(engine);
            self.on_room(engine);
        }
    }

    /// Cuts the route or mends it, as the port is.
    pub(super) fn connect_route(&mut self, engine: &Engine) {
        match &mut self.route {
            Route::Local(route) => route.follow_port(engine, &self.qp, self.port_up),
            Route::Wire(route) => route.port_up = self.port_up,
            Route::None => {}
        }
    }

    /// Flushes as any other error does, but the device's event stands for the QP's.
    pub fn fail_with_device(&mut self, engine: &Engine) {
        let error = Attributes { state: QpState::Err, ..Attributes::default() };
        // This is refused only in RESET, where there is nothing to flush.
        if self.qp.modify(Mask::STATE, &error).is_ok() {
            self.qp.events.clear();
            self.advance(engine);
        }
    }

    /// For when the QP may have failed, which is the only change that posts and polls record.
    #[cold]
    pub(super) fn record_failure(&mut self) {
        if self.recorded != self.qp.state() {
            self.update_record();
        }
    }

    pub(super) fn update_record(&mut self) {
        let now = self.qp.attributes();
        let peer = |by_packets| Peer {
            qpn: now.destination.get(),
            gid: now.vector.destination,
            by_packets,
            is_remote: by_packets
                && self.device().engine().host().owner(now.vector.destination).is_none(),
        };
        self.record.amend(|object| {
            let Detail::Qp(detail) = &mut object.detail else { return };
            (detail.sq_psn, detail.rq_psn) = (now.sq_psn.get(), now.rq_psn.get());
            detail.state = now.state.to_string();
            detail.peer = match self.route {
                Route::None => None,
                Route::Local(_) => Some(peer(false)),
                Route::Wire(_) => Some(peer(true)),
            };
        });
        self.recorded = now.state;
    }
}

/// Where datagrams go while the port is down.
pub(super) struct Void;

impl DatagramLink for Void {
    fn send(&mut self, _: &Datagram, payload: &impl Outbound) -> Result<(), Unsent> {
        Ok(payload.pieces(|_| Ok(()))?)
    }
}
