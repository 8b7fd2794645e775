//! One RC or UC QP on the wire.

use std::time::{Duration, Instant};

use progress::tuning::FULL_SOCKET_PAUSE;
use queue::{Memory, QpType, QueuePair};
use wire::Psn;
use wire::packet::{Body, Header};

use super::remote_host::Need;
use super::replies::{self, Replies};
use super::requests::{self, Requests};
use super::window::{BATCH, LastLoss};
use super::{DropCause, Pace, PacketLink, RemoteHost};
use crate::link::NO_PAYLOAD;
use crate::{Clock, RequestOp, Requester, Responder, Response};

/// DCQCN's interval: a QP sends at most one CNP in this time.
const BETWEEN_CNPS: Duration = Duration::from_micros(50);
/// Traffic that nothing acknowledges changes its pace at most this often.
const BETWEEN_PACE_CHANGES: Duration = Duration::from_millis(2);
/// A NIC's network holds packets back when it is congested, and ours loses them. So a timeout spends
/// no retry if other QPs have met congestion meanwhile. This many in a row are spared.
const MOST_SPARED_TIMEOUTS: u32 = 24;

/// The packets that one system call sends.
const MOST_GATHERED: u64 = 64;

/// What a connection works with, besides its QP.
pub struct Surroundings<'a, L, M, C> {
    pub link: &'a mut L,
    pub host: &'a mut RemoteHost,
    pub memory: &'a M,
    pub clock: &'a C,
}

/// Why only one packet is in flight until the next progress, outside the window. A QP whose peer
/// is silent or not ready must not hold up the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProbeState {
    AckTimeout,
    RnrNak,
}

/// What lets a QP send.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Right {
    Usual,
    /// It has waited, and is now first.
    Turn,
    /// Its timeout has spent a retry, so that must really be sent.
    Retry,
}

#[derive(Debug, Default)]
pub struct Connection {
    pub requester: Requester,
    pub responder: Responder,
    replies: Replies,
    /// Our part of the window's wire bytes, and of the host's budget of probes.
    share: u64,
    probe_share: u64,
    last_loss: LastLoss,
    /// The window's count of cuts when the timeout began, and the timeouts spared since the last progress.
    cuts_before_timeout: u32,
    spared_timeouts: u32,
    probe_state: Option<ProbeState>,
    /// When to resend the oldest packet, and how often that has been in vain.
    probe: Option<Instant>,
    probes: u32,
    /// A count of wire bytes whose acknowledgement will give a round trip, and when it was sent.
    timed: Option<(u64, Instant)>,
    /// For UC, which has no acknowledgements to go by.
    pace: Pace,
    resumption: Option<Instant>,
    /// When a CNP last changed the pace, or its absence did.
    paced_at: Option<Instant>,
    cnp_sent_at: Option<Instant>,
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
    pub fn leave(&mut self, host: &mut RemoteHost) {
        host.window.hold(&mut self.share, 0);
    }

    /// Sends all that may be sent now. Call it after posting, after a change of state, and after
    /// a run of packets.
    #[inline]
    pub fn transmit<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        self.send(qp, world, Right::Usual);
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

    /// For the QP that [`RemoteHost::next_turn`] named.
    pub fn take_turn<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        self.send(qp, world, Right::Turn);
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
            self.probe_state.get_or_insert(ProbeState::AckTimeout);
            self.probes = self.probes.saturating_add(1);
            qp.errors.probes += u64::from(!timed_out);
        }
        if timed_out && self.is_spared(world.host) {
            self.requester.suspend_timeout();
        }
        self.requester.on_timer(qp, now);
        self.replies.flush(qp, world.link, world.memory, world.clock);
        self.send(qp, world, if timed_out { Right::Retry } else { Right::Usual });
    }

    fn is_spared(&mut self, host: &RemoteHost) -> bool {
        let is_congested = host.window.cuts() != self.cuts_before_timeout;
        self.spared_timeouts = self.spared_timeouts.saturating_add(is_congested.into());
        is_congested && self.spared_timeouts <= MOST_SPARED_TIMEOUTS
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
        if header.body == Body::Cnp {
            self.on_cnp(world.host, world.clock.now());
            return Ok(());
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
                request.op,
                RequestOp::Send { last_packet: Some(_), .. }
                    | RequestOp::Write { last_packet: Some(_), .. }
            )
        {
            self.replies.count_message();
        }
        self.replies.flush(qp, world.link, world.memory, world.clock);
        Ok(())
    }

    #[cold]
    fn on_cnp(&mut self, host: &mut RemoteHost, now: Instant) {
        host.window.on_cnp(now, host.round_trip.mean());
        if self.may_change_pace(now) {
            self.pace.slow_down();
            self.replies.pace.slow_down();
        }
    }

    fn may_change_pace(&mut self, now: Instant) -> bool {
        let may = self.paced_at.is_none_or(|then| now - then >= BETWEEN_PACE_CHANGES);
        self.paced_at = if may { Some(now) } else { self.paced_at };
        may
    }

    /// For packets that have met congestion, in a switch or in our socket.
    #[cold]
    pub fn on_congestion_mark<L: PacketLink, M, C: Clock>(
        &mut self,
        qp: &QueuePair,
        world: &mut Surroundings<L, M, C>,
    ) {
        let now = world.clock.now();
        if self.cnp_sent_at.is_none_or(|then| now - then >= BETWEEN_CNPS) {
            self.cnp_sent_at = Some(now);
            let cnp = Header::new(qp.attributes().destination, Psn::new(0), Body::Cnp);
            // If the congestion lasts, the next mark causes another.
            let _ = world.link.send(&cnp, NO_PAYLOAD);
        }
    }

    /// For when our socket has overflowed. No later packet may come to show the gap, and a NIC
    /// would wait for its whole timeout. Call [`Self::acknowledge`] afterwards.
    #[cold]
    pub fn on_overflow(&mut self, qp: &QueuePair) {
        if qp.config().qp_type.is_reliable()
            && qp.state().receives()
            && qp.arriving_write().is_some()
        {
            self.responder.report_gap(&mut self.replies);
        }
    }

    /// The message sequence number that the next ACK carries.
    #[inline]
    pub fn msn(&self) -> u32 {
        self.replies.msn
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
        let [acknowledged, next, max_sent] = self.requester.marks();
        let (host, is_rnr) = (&mut *world.host, self.requester.awaits_receive());
        if self.probe_share > 0 {
            host.on_probe_answered(std::mem::take(&mut self.probe_share));
        }
        let mut lost = next < was_next && !is_rnr;

        if acknowledged > was_acknowledged {
            host.window.on_acknowledged(acknowledged - was_acknowledged, world.clock);
            let probes = std::mem::take(&mut self.probes);
            (self.probe, self.spared_timeouts) = (None, 0);
            match self.probe_state.take() {
                // More has arrived than the probe carried, so the first sending was only late.
                Some(ProbeState::AckTimeout)
                    if acknowledged > was_next && response.reply.is_positive() =>
                {
                    self.requester.skip_to_new();
                }
                Some(ProbeState::AckTimeout) => {
                    // A lone packet may only have been late, unless it took several probes.
                    lost = host.round_trip.on_late_answer(world.clock.now())
                        && (self.requester.in_flight() > 0 || probes > 1);
                    self.timed = None;
                }
                _ => {}
            }
            if let Some((_, sent)) =
                self.timed.take_if(|(wire_bytes, _)| acknowledged >= *wire_bytes)
            {
                host.round_trip.add_sample(world.clock.now().duration_since(sent));
            }
        }
        if is_rnr {
            (self.probe_state, self.probe, self.timed) = (Some(ProbeState::RnrNak), None, None);
        } else if lost {
            host.window.on_loss(&mut self.last_loss, acknowledged, max_sent);
            self.timed = None;
        }
        self.hold_share(qp, host);
    }

    #[inline]
    fn hold_share(&mut self, qp: &QueuePair, host: &mut RemoteHost) {
        let [acknowledged, next, _] = self.requester.marks();
        let counts = qp.state().sends() && self.probe_state.is_none();
        host.window.hold(&mut self.share, if counts { next - acknowledged } else { 0 });
    }

    #[inline]
    fn send<L: PacketLink, M: Memory, C: Clock>(
        &mut self,
        qp: &mut QueuePair,
        world: &mut Surroundings<L, M, C>,
        right: Right,
    ) {
        if !qp.state().sends() || qp.send(qp.oldest_send()).is_none() {
            (self.probe, self.resumption) = (None, None);
            return self.leave(world.host);
        }
        let (reliable, now) = (qp.config().qp_type.is_reliable(), world.clock.now());
        let [acknowledged, next, max_sent] = self.requester.marks();
        let need = if self.probe_state.is_some() { Need::Probe } else { Need::Window };
        // A peer that has never answered may not exist, so it gets little of a window that others want.
        let is_untried =
            reliable && acknowledged == 0 && need == Need::Window && world.host.is_contended();
        let allowance = match need {
            _ if !reliable => self.pace.allowance(now),
            Need::Probe if next > acknowledged => 0,
            Need::Probe if right == Right::Retry => 1,
            _ => world.host.allowance(
                (need, self.share),
                right == Right::Turn,
                qp.attributes().mtu,
                now,
            ),
        };
        let allowance = if is_untried { allowance.min((next == 0).into()) } else { allowance };
        let mut link = Requests {
            link: world.link,
            destination: qp.attributes().destination,
            mtu: qp.attributes().mtu,
            reliable,
            read_limit: if need == Need::Probe || is_untried {
                1
            } else {
                world.host.window.read_limit()
            },
            allowance,
            spent: 0,
            refused: false,
            socket_is_full: false,
        };
        self.requester.transmit(qp, &mut link, world.memory, world.clock);
        let Requests { spent, refused, socket_is_full, .. } = link;

        if !reliable {
            self.pace.spend(spent, now);
            if self.paced_at.is_some_and(|then| now - then >= 2 * BETWEEN_PACE_CHANGES) {
                self.paced_at = Some(now);
                self.pace.speed_up();
            }
            let pause = socket_is_full.then_some(now + FULL_SOCKET_PAUSE);
            self.resumption = pause.or(refused.then(|| self.pace.resumption(now)));
            return;
        }
        if socket_is_full {
            world.host.on_full_socket(now);
        }
        if spent > 0 && need == Need::Probe {
            self.probe_share = spent;
            world.host.on_probe_sent(spent, now);
        }
        if spent > 0 && next == max_sent {
            self.timed.get_or_insert((next + spent, now));
        }
        self.hold_share(qp, world.host);
        let [acknowledged, next, _] = self.requester.marks();
        if refused && (need == Need::Window && !is_untried || next == acknowledged) {
            world.host.wait(qp.qpn(), need);
        }
        if next > acknowledged && qp.state().sends() {
            if self.requester.deadline().is_none() {
                self.cuts_before_timeout = world.host.window.cuts();
            }
            self.requester.start_ack_timer(qp, &now);
            self.probe.get_or_insert_with(|| now + world.host.probe_delay(self.probes, now));
        } else {
            self.probe = None;
            if refused && need == Need::Window {
                self.requester.suspend_timeout();
            }
        }
    }
}
