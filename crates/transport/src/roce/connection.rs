//! One RC or UC QP on the wire.

use std::time::{Duration, Instant};

use queue::{Memory, QpType, QueuePair};
use wire::packet::Header;

use super::replies::{self, Replies};
use super::requests::{self, Requests};
use super::window::BATCH;
use super::{DropCause, Pace, PacketLink, Window};
use crate::{Ask, Clock, Requester, Responder, Response};

const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(1);
/// The packets that one system call sends.
const MOST_GATHERED: u64 = 64;

/// What a connection works with, besides its QP.
pub struct Surroundings<'a, L, M, C> {
    pub link: &'a mut L,
    pub window: &'a mut Window,
    pub memory: &'a M,
    pub clock: &'a C,
}

/// Why only one packet is in flight until the next progress, outside the window. A QP whose peer
/// is silent or not ready must not hold up the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Caution {
    Silence,
    NotReady,
}

#[derive(Debug, Default)]
pub struct Connection {
    pub requester: Requester,
    pub responder: Responder,
    replies: Replies,
    /// Our part of the window's load, and whether we are among those who wait for it.
    share: u64,
    waiting: bool,
    caution: Option<Caution>,
    /// When to resend the oldest packet, and how often that has been in vain.
    probe: Option<Instant>,
    probes: u32,
    /// A load whose acknowledgement will give a round trip, and when it was sent.
    timed: Option<(u64, Instant)>,
    /// For UC, which has no acknowledgements to go by.
    pace: Pace,
    resumption: Option<Instant>,
}

impl Connection {
    /// For a QP that has just entered RTR. Replace `requester` when it enters RTS.
    pub fn new(qp: &QueuePair) -> Self {
        Self { responder: Responder::new(qp), ..Self::default() }
    }

    /// When [`Self::on_timer`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let all = [self.requester.deadline(), self.probe, self.resumption, self.replies.resumption];
        all.into_iter().flatten().min()
    }

    /// Gives the window back. Call it before dropping the connection.
    pub fn leave(&mut self, window: &mut Window) {
        window.hold(&mut self.share, 0);
    }

    /// Sends all that may be sent now. Call it after posting, after a change of state, and after
    /// a run of packets.
    #[inline]
    pub fn transmit<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        self.send(qp, world, false);
    }

    /// Whether what has been posted may wait for company: one system call could take more, and
    /// the acknowledgement that is on its way will cause a [`Self::transmit`].
    #[inline]
    pub fn may_gather(&self, qp: &QueuePair) -> bool {
        let has_room = |(count, len): (u64, u32)| {
            count < MOST_GATHERED && (count + 1) * u64::from(len) <= BATCH.into()
        };
        self.probe.is_some() && self.requester.unsent(qp).is_some_and(has_room)
    }

    /// For the QP that [`Window::next_turn`] named.
    pub fn take_turn<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        self.waiting = false;
        self.send(qp, world, true);
    }

    pub fn on_timer<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        let now = world.clock.now();
        let timed_out = !self.requester.awaits_receive()
            && self.requester.deadline().is_some_and(|at| at <= now);
        if self.probe.take_if(|at| *at <= now).is_some() || timed_out {
            self.requester.rewind();
            self.caution.get_or_insert(Caution::Silence);
            self.probes = self.probes.saturating_add(1);
            qp.troubles.probes += u64::from(!timed_out);
        }
        self.requester.on_timer(qp, now);
        self.replies.flush(qp, world.link, world.memory, world.clock);
        self.transmit(qp, world);
    }

    /// Handles a packet whose addresses and CRC have been checked. The acknowledgement that it
    /// may call for waits for [`Self::acknowledge`].
    #[inline]
    pub fn on_packet<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        header: &Header,
        payload: &[u8],
        world: &mut Surroundings<L, M, C>,
    ) -> Result<(), DropCause> {
        let (mtu, qp_type) = (qp.attributes().mtu, qp.config().qp_type);
        if !qp.state().receives() {
            return Err(DropCause::NotReady);
        }
        if header.srq.is_some() != qp_type.is_xrc() {
            return Err(DropCause::Opcode);
        }
        if let Some(response) = replies::parse(header).filter(|_| qp_type.is_reliable()) {
            if payload.len() > mtu.bytes() as usize {
                return Err(DropCause::Length);
            }
            self.on_response(qp, response, payload, world);
            return Ok(());
        }
        let parsed = requests::parse(header, mtu).filter(|&(_, reliable)| {
            reliable == qp_type.is_reliable() && qp_type != QpType::XrcSend
        });
        let (request, _) = parsed.ok_or(DropCause::Opcode)?;
        if !self.replies.expect(&request, self.responder.expected_psn(), mtu) {
            return Err(DropCause::Overrun);
        }
        let accepted =
            self.responder.on_request(qp, &request, payload, &mut self.replies, world.memory);
        if accepted
            && matches!(
                request.ask,
                Ask::Send { ending: Some(_), .. } | Ask::Write { ending: Some(_), .. }
            )
        {
            self.replies.count_message();
        }
        self.replies.flush(qp, world.link, world.memory, world.clock);
        Ok(())
    }

    /// Sends one acknowledgement for all requests so far, if any lacks one.
    #[inline]
    pub fn acknowledge<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        self.responder.acknowledge(&mut self.replies);
        self.replies.flush(qp, world.link, world.memory, world.clock);
    }

    #[inline]
    fn on_response<L, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        response: Response,
        payload: &[u8],
        world: &mut Surroundings<L, M, C>,
    ) {
        let [was_acknowledged, was_next, _] = self.requester.marks();
        self.requester.on_response(qp, response, payload, world.memory, world.clock);
        let [acknowledged, next, _] = self.requester.marks();
        let (window, not_ready) = (&mut *world.window, self.requester.awaits_receive());
        let mut lost = next < was_next && !not_ready;

        if acknowledged > was_acknowledged {
            window.on_acknowledged(acknowledged - was_acknowledged);
            (self.probe, self.probes) = (None, 0);
            match self.caution.take() {
                // More has arrived than the probe carried, so the first sending was only late.
                Some(Caution::Silence)
                    if acknowledged > was_next && response.reply.is_positive() =>
                {
                    self.requester.skip_to_new();
                }
                Some(Caution::Silence) => {
                    (lost, self.timed) = (self.requester.in_flight() > 0, None)
                }
                _ => {}
            }
            if let Some((_, sent)) = self.timed.take_if(|(load, _)| acknowledged >= *load) {
                window.on_round_trip(world.clock.now().duration_since(sent));
            }
        }
        if not_ready {
            (self.caution, self.probe, self.timed) = (Some(Caution::NotReady), None, None);
        } else if lost {
            window.on_loss();
            self.timed = None;
        }
        self.hold_share(qp, window);
    }

    #[inline]
    fn hold_share(&mut self, qp: &QueuePair, window: &mut Window) {
        let [acknowledged, next, _] = self.requester.marks();
        let counts = qp.state().sends() && self.caution.is_none();
        window.hold(&mut self.share, if counts { next - acknowledged } else { 0 });
    }

    #[inline]
    fn send<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
        has_turn: bool,
    ) {
        if !qp.state().sends() || qp.send(qp.oldest_send()).is_none() {
            (self.probe, self.resumption) = (None, None);
            return self.leave(world.window);
        }
        let (reliable, now) = (qp.config().qp_type.is_reliable(), world.clock.now());
        let [acknowledged, next, frontier] = self.requester.marks();
        let allowance = match self.caution {
            _ if !reliable => self.pace.allowance(now),
            Some(_) => (next == acknowledged).into(),
            None => world.window.allowance(has_turn, qp.attributes().mtu),
        };
        let mut link = Requests {
            link: world.link,
            destination: qp.attributes().destination,
            mtu: qp.attributes().mtu,
            reliable,
            read_limit: world.window.read_limit(),
            allowance,
            spent: 0,
            refused: false,
        };
        self.requester.transmit(qp, &mut link, world.memory, world.clock);
        let Requests { spent, refused, .. } = link;

        if !reliable {
            self.pace.spend(spent, now);
            self.resumption = refused.then(|| self.pace.resumption(now));
            return;
        }
        if refused && self.caution.is_none() && !std::mem::replace(&mut self.waiting, true) {
            world.window.wait(qp.qpn());
        }
        if spent > 0 && next == frontier {
            self.timed.get_or_insert((next + spent, now));
        }
        self.hold_share(qp, world.window);
        let [acknowledged, next, _] = self.requester.marks();
        if next > acknowledged && qp.state().sends() {
            self.requester.expect_silence(qp, &now);
            let delay = world.window.probe_delay().saturating_mul(1 << self.probes.min(10));
            self.probe.get_or_insert(now + delay.min(LONGEST_PROBE_DELAY));
        } else {
            self.probe = None;
        }
    }
}
