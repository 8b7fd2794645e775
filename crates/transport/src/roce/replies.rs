//! Responses as packets. They leave in order, so all wait behind a READ that is being paced.

use std::collections::VecDeque;
use std::time::Instant;

use progress::tuning::FULL_SOCKET_PAUSE;
use queue::{Fault, Memory, QueuePair, Remote, limits};
use wire::packet::{Ack, Body, Header, Syndrome};
use wire::{Mtu, Psn};

use super::{Pace, PacketLink};
use crate::link::NO_PAYLOAD;
use crate::requester::wire_bytes;
use crate::{Clock, Nak, Outbound, Reply, Request, RequestOp, Response, ResponseLink, Unsent};

/// A READ up to this long is answered at once: its requester sets the pace by asking.
const UNPACED: u32 = 64 << 10;
/// A response to each READ or atomic, and an acknowledgement around each, with some to spare.
const MOST_PENDING: usize = 4 * limits::MAX_RD_ATOMIC as usize;

#[derive(Clone, Copy, Debug, Default)]
struct Read {
    psn: Psn,
    remote: Remote,
    len: u32,
    sent: u32,
    ack: Ack,
    srq: Option<u32>,
    /// Whether its PSN has been served before.
    is_repeat: bool,
}

#[derive(Clone, Copy, Debug)]
enum Pending {
    Read(Read),
    Bare(Psn, Body),
}

#[derive(Debug, Default)]
pub(super) struct Replies {
    pending: VecDeque<Pending>,
    /// The READ request that is being handled. Its key is checked again for each packet.
    asked: Read,
    pub msn: u32,
    pub pace: Pace,
    pub resumption: Option<Instant>,
}

impl ResponseLink for Replies {
    fn read_limit(&self) -> u32 {
        limits::MAX_MESSAGE
    }

    fn respond(
        &mut self,
        Response { psn, reply }: Response,
        _: &impl Outbound,
    ) -> Result<(), Fault> {
        let ack = Ack { msn: self.msn, ..Ack::default() };
        let bare = |syndrome| Pending::Bare(psn, Body::Ack(Ack { syndrome, ..ack }));
        let next = match reply {
            Reply::Dropped => return Ok(()),
            Reply::Ack => bare(ack.syndrome),
            Reply::RnrNak { timer } => bare(Syndrome::RnrNak { timer }),
            Reply::Nak(nak) => bare(Syndrome::Nak(nak)),
            Reply::Atomic { previous } => Pending::Bare(psn, Body::AtomicAck { ack, previous }),
            Reply::Data => Pending::Read(Read { psn, ack, ..self.asked }),
            Reply::Done => Pending::Bare(psn, Body::ReadResponse { first: true, last: true, ack }),
        };
        // Any response says all that a plain acknowledgement before it does.
        self.pending.pop_back_if(|last| {
            matches!(*last, Pending::Bare(earlier, Body::Ack(Ack { syndrome: Syndrome::Ack { .. }, .. })) if !psn.precedes(earlier))
        });
        self.pending.push_back(next);
        Ok(())
    }
}

impl Replies {
    /// Prepares for the responses to `request`. Returns false if there is no room for them.
    #[inline]
    pub fn expect(&mut self, request: &Request, expected: Psn, mtu: Mtu) -> bool {
        if let RequestOp::Read { remote, len, .. } = request.op {
            let is_repeat = request.psn.precedes(expected);
            self.asked = Read { remote, len, srq: request.srq, is_repeat, ..Read::default() };
            if is_repeat {
                // The requester has gone back, and will ask again for all that follows.
                self.pending.retain(|pending| match *pending {
                    Pending::Read(read) => !request.psn.precedes(read.psn + mtu.packets(read.len)),
                    Pending::Bare(psn, _) => psn.precedes(request.psn),
                });
                if len > UNPACED {
                    self.pace.slow_down();
                }
            } else {
                self.pace.speed_up();
            }
        }
        let has_room = self.pending.len() < MOST_PENDING;
        if has_room && request.psn == expected && request.op.is_rd_atomic() {
            self.count_message();
        }
        has_room
    }

    pub fn count_message(&mut self) {
        self.msn = self.msn.wrapping_add(1);
    }

    fn pause(&mut self, unsent: Pending, until: Instant) {
        self.resumption = Some(until);
        self.pending.push_front(unsent);
    }

    /// Sends as much as the pace allows.
    #[inline]
    pub fn flush(
        &mut self,
        qp: &mut QueuePair,
        link: &mut impl PacketLink,
        memory: &impl Memory,
        clock: &impl Clock,
    ) {
        self.resumption = None;
        while let Some(pending) = self.pending.pop_front() {
            let mut read = match pending {
                Pending::Read(read) => read,
                Pending::Bare(psn, body) => {
                    if link.send(&header(qp, psn, body), NO_PAYLOAD) == Err(Unsent::Full) {
                        return self.pause(pending, clock.now() + FULL_SOCKET_PAUSE);
                    }
                    continue;
                }
            };
            if !qp.state().receives() {
                continue;
            }
            let now = (read.len > UNPACED).then(|| clock.now());
            let allowance = now.map_or(u64::MAX, |now| self.pace.allowance(now));
            let (before, mtu) = (read.sent, qp.attributes().mtu);
            let outcome = read.send(allowance, qp, link, memory);
            if let Some(now) = now.filter(|_| read.sent > before) {
                self.pace.spend(wire_bytes(read.sent - before, mtu), now);
            }
            match outcome {
                Ok(()) => {}
                Err(Stop::Paced) => {
                    return self.pause(Pending::Read(read), self.pace.resumption(clock.now()));
                }
                Err(Stop::FullSocket) => {
                    return self.pause(Pending::Read(read), clock.now() + FULL_SOCKET_PAUSE);
                }
                Err(Stop::Unreadable(_)) if read.is_repeat => {}
                Err(Stop::Unreadable(psn)) => {
                    let nak = Body::Ack(Ack { syndrome: Syndrome::Nak(Nak::Access), ..read.ack });
                    self.pending.clear();
                    self.pending.push_back(Pending::Bare(psn, nak));
                }
            }
        }
    }
}

/// Why not all of a READ's data has been sent.
enum Stop {
    Paced,
    FullSocket,
    Unreadable(Psn),
}

impl Read {
    fn send(
        &mut self,
        mut allowance: u64,
        qp: &mut QueuePair,
        link: &mut impl PacketLink,
        memory: &impl Memory,
    ) -> Result<(), Stop> {
        let mtu = qp.attributes().mtu;
        while allowance > 0 {
            let (psn, left) = (self.psn + self.sent / mtu.bytes(), self.len - self.sent);
            let len = left.min(mtu.bytes());
            let body =
                Body::ReadResponse { first: self.sent == 0, last: len == left, ack: self.ack };
            let remote = self.remote.advanced(self.sent);
            let header = header(qp, psn, body);
            let sent = if self.is_repeat {
                qp.repeat_read(self.srq, remote, len, memory).map(|data| link.send(&header, &data))
            } else {
                let sent = qp.as_if_for(self.srq, |qp| {
                    match link.send(&header, &qp.begin_read(remote, len, len, memory)?) {
                        Err(Unsent::Fault) => Err(qp.refuse_read(remote, len, memory)),
                        sent => Ok(sent),
                    }
                });
                sent.ok()
            };
            match sent {
                None | Some(Err(Unsent::Fault)) => return Err(Stop::Unreadable(psn)),
                Some(Err(Unsent::Full)) => return Err(Stop::FullSocket),
                Some(Ok(()) | Err(Unsent::Unreachable)) => {}
            }
            self.sent += len;
            if len == left {
                return Ok(());
            }
            allowance = allowance.saturating_sub(wire_bytes(len, mtu));
        }
        Err(Stop::Paced)
    }
}

#[inline]
fn header(qp: &QueuePair, psn: Psn, body: Body) -> Header {
    let srq = qp.config().qp_type.is_xrc().then_some(0);
    Header { srq, ..Header::new(qp.attributes().destination, psn, body) }
}

/// The response in a packet.
#[inline]
pub(super) fn parse(header: &Header) -> Option<Response> {
    let reply = match header.body {
        Body::ReadResponse { .. } => Reply::Data,
        Body::AtomicAck { previous, .. } => Reply::Atomic { previous },
        Body::Ack(Ack { syndrome: Syndrome::Ack { .. }, .. }) => Reply::Ack,
        Body::Ack(Ack { syndrome: Syndrome::RnrNak { timer }, .. }) => Reply::RnrNak { timer },
        Body::Ack(Ack { syndrome: Syndrome::Nak(nak), .. }) => Reply::Nak(nak),
        _ => return None,
    };
    Some(Response { psn: header.psn, reply })
}
