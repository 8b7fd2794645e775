//! The link that a connected QP takes. An enum keeps the calls on the hot path static.

use std::time::Instant;

use progress::Work;
use queue::{AckTimeout, Cause, QueuePair, Rule};
use transport::{Requester, Responder};

use super::interface::{Connection, QpPort};
use super::stream::Stream;
use super::{shm, udp};
use crate::services::Services;

pub(crate) enum Route {
    Shm(Box<shm::Connection>),
    Udp(Box<udp::Connection>),
}

/// Finds one link's connection in a route.
pub(crate) trait InRoute {
    fn of(route: &mut Route) -> Option<&mut Self>;
}

impl InRoute for shm::Connection {
    #[inline(always)]
    fn of(route: &mut Route) -> Option<&mut Self> {
        if let Route::Shm(connection) = route { Some(connection) } else { None }
    }
}

impl InRoute for udp::Connection {
    #[inline(always)]
    fn of(route: &mut Route) -> Option<&mut Self> {
        if let Route::Udp(connection) = route { Some(connection) } else { None }
    }
}

macro_rules! on_either {
    ($route:expr, $connection:ident => $call:expr) => {
        match $route {
            Route::Shm($connection) => $call,
            Route::Udp($connection) => $call,
        }
    };
}

impl Connection for Route {
    fn transport(&mut self) -> (&mut Requester, &Responder) {
        on_either!(self, it => it.transport())
    }

    #[inline(always)]
    fn transmit(&mut self, services: &Services, qp: &mut QueuePair, stream: &Stream) -> Work {
        on_either!(self, it => it.transmit(services, qp, stream))
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        on_either!(self, it => it.deadline())
    }

    #[inline(always)]
    fn takes_turns(&self) -> bool {
        on_either!(self, it => it.takes_turns())
    }

    fn on_timer(&mut self, services: &Services, qp: &mut QueuePair, now: Instant) {
        on_either!(self, it => it.on_timer(services, qp, now))
    }

    fn on_modified(&mut self, qp: &QueuePair) {
        on_either!(self, it => it.on_modified(qp))
    }

    fn revoke(&mut self) {
        on_either!(self, it => it.revoke())
    }

    fn close(&mut self, services: &Services, qp: &mut QueuePair) {
        on_either!(self, it => it.close(services, qp))
    }

    fn explain_refusal(&self, cause: &Cause) -> Option<(Option<Rule>, String)> {
        on_either!(self, it => it.explain_refusal(cause))
    }

    fn explain_timeout(
        &self,
        services: &Services,
        port: &QpPort,
        ack_timeout: &AckTimeout,
    ) -> Option<String> {
        on_either!(self, it => it.explain_timeout(services, port, ack_timeout))
    }
}

impl Route {
    /// Whether what has just been posted may wait for more, because an ACK will cause a transmit.
    #[inline]
    pub fn may_defer(&self, qp: &QueuePair, stream: &Stream) -> bool {
        matches!(self, Self::Udp(it) if stream.gathers_packets() && it.may_gather(qp))
    }

    pub fn uses_packets(&self) -> bool {
        matches!(self, Self::Udp(_))
    }
}
