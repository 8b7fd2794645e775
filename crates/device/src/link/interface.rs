//! What the two links have in common. Neither knows of the other, or of the table of QPs.

use std::time::Instant;

use progress::Work;
use queue::{AckTimeout, Cause, QueuePair, Rule};
use transport::{Requester, Responder};
use wire::{Mtu, Qpn};

use super::stream::Stream;
use crate::completions::Results;
use crate::services::Services;

/// A connected QP's way to its peer, from RTR on.
pub(crate) trait Connection {
    fn transport(&mut self) -> (&mut Requester, &Responder);

    /// Sends for one turn. If that leaves anything, the link sees to it that the QP gets another.
    fn transmit(&mut self, services: &Services, qp: &mut QueuePair, stream: &Stream) -> Work;

    /// When [`Self::on_timer`] is next due.
    fn deadline(&self) -> Option<Instant>;

    /// Whether the QP shares a full window with others, and so has no deadline much of the time.
    #[inline(always)]
    fn takes_turns(&self) -> bool {
        false
    }

    /// Transmit afterwards.
    fn on_timer(&mut self, services: &Services, qp: &mut QueuePair, now: Instant);

    /// The QP has new attributes.
    fn on_modified(&mut self, _qp: &QueuePair) {}

    /// Returns once the peer can no longer reach memory without this QP's help.
    fn revoke(&mut self);

    /// The QP has failed or is being reset, so it gives back what it shares with other QPs.
    fn close(&mut self, services: &Services, qp: &mut QueuePair);

    /// What the peer has said of a request that it refused, and the rule that it has named.
    fn explain_refusal(&self, _cause: &Cause) -> Option<(Option<Rule>, String)> {
        None
    }

    /// Why a request got no answer, if the link knows.
    fn explain_timeout(
        &self,
        services: &Services,
        port: &QpPort,
        ack_timeout: &AckTimeout,
    ) -> Option<String>;
}

/// A QP's port, as of the last change that the QP was told of.
#[derive(Clone, Copy)]
pub(crate) struct QpPort {
    pub interface: u32,
    pub mtu: Mtu,
    pub link_mtu: u32,
    pub is_active: bool,
    /// Whether an injected partition cuts the QP off.
    pub is_partitioned: bool,
}

impl QpPort {
    /// While it is down, all that the QP sends or is sent is lost. Retries bridge a short gap.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.is_active && !self.is_partitioned
    }

    /// Whether the packets of a message of `len` bytes fit the link, once `path_mtu` has cut it up.
    #[inline]
    pub fn carries(&self, path_mtu: Mtu, len: u32) -> bool {
        /// IPv4, UDP, the BTH and the ICRC.
        const LEAST_HEADERS: u32 = 44;
        path_mtu <= self.mtu || len.min(path_mtu.bytes()) + LEAST_HEADERS <= self.link_mtu
    }
}

/// A locked QP, as the link with connections of type `C` sees it.
pub(crate) struct LockedQp<'a, C> {
    pub qp: &'a mut QueuePair,
    /// `None` unless it is connected through this link.
    pub connection: Option<&'a mut C>,
    pub port: &'a QpPort,
    pub results: &'a Results,
}

/// What must happen to a QP before its lock is released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    /// It has queued nothing, and its deadline is the same.
    Nothing,
    DeliverCompletions,
    /// It gets a turn to send, and then delivers.
    Transmit,
    /// A completion has met a broken CQ.
    Fail,
}

/// How a link reaches the QPs that its arrivals are for.
pub(crate) trait Qps<C> {
    /// Returns how much work followed `work`, or `None` if there is no such QP.
    fn with(&self, qpn: Qpn, work: impl FnOnce(LockedQp<'_, C>) -> Then) -> Option<Work>;

    fn for_each(&self, work: impl FnMut(LockedQp<'_, C>) -> Then);
}
