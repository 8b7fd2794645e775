//! The send queue against a model: every accepted request retires once, in order, with its own
//! `wr_id`, and its slot is freed by polling and by nothing else.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softverbs_queue::{
    Access, Address, Atomic, Attributes, Capacity, Cause, CompletionQueue, Config, Error, Fault,
    Key, Mask, Memory, Operation, PdId, Piece, Pushed, QpState, QpType, QueuePair, Region,
    SendFlags, SendRequest, Sge, Side, Span, Status, WqId,
};
use wire::Qpn;

const MAX_SGE: usize = 5;
const SGE_LEN: u32 = 12;

/// Memory in which each byte is the low byte of its address, all in one region.
struct Pattern;

impl Memory for Pattern {
    fn region(&self, _: Key) -> Option<Region> {
        Some(Region { pd: PdId(1), access: Access::empty(), memory: Span::UNMAPPED, iova: 0 })
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault> {
        into.iter_mut().zip(from.0..).for_each(|(byte, address)| *byte = address as u8);
        Ok(())
    }

    fn write(&self, _: Span, _: &[u8]) -> Result<(), Fault> {
        Err(Fault)
    }

    fn atomic(&self, _: Span, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Post { sges: usize, signaled: bool, inline: bool },
    Succeed,
    Fail,
    MoveToError,
    Reconnect,
    Poll(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let post = (0..=MAX_SGE + 1, any::<bool>(), any::<bool>());
    prop_oneof![
        30 => post.prop_map(|(sges, signaled, inline)| Step::Post { sges, signaled, inline }),
        25 => Just(Step::Succeed),
        12 => (1..6_usize).prop_map(Step::Poll),
        1 => Just(Step::Fail),
        1 => Just(Step::MoveToError),
        2 => Just(Step::Reconnect),
    ]
}

struct Accepted {
    wr_id: u64,
    signaled: bool,
    payload: Vec<u8>,
    /// How it finished, once it has.
    status: Option<Status>,
}

/// Every request that holds a slot, oldest first.
#[derive(Default)]
struct Model {
    slots: VecDeque<Accepted>,
    failed: bool,
}

impl Model {
    fn oldest_unfinished(&mut self) -> Option<&mut Accepted> {
        self.slots.iter_mut().find(|request| request.status.is_none())
    }

    fn flush(&mut self) {
        self.failed = true;
        for request in &mut self.slots {
            request.status.get_or_insert(Status::Flushed);
        }
    }

    /// Why a full queue refuses a request.
    fn lack(&self, capacity: u32) -> Error {
        let unfinished = self.slots.iter().filter(|it| it.status.is_none()).count() as u32;
        let will_report =
            |it: &Accepted| it.signaled || it.status.is_some_and(|end| end != Status::Success);
        match self.slots.iter().any(will_report) {
            _ if capacity == 0 => Error::QueueTooSmall { count: 1, capacity },
            true => Error::QueueFull { capacity, unfinished },
            false => Error::NeverSignaled { capacity },
        }
    }

    fn poll(&mut self) -> Option<(u64, Status)> {
        let reports =
            |it: &Accepted| it.status.is_some_and(|end| it.signaled || end != Status::Success);
        let position = self.slots.iter().position(reports)?;
        let request = self.slots.drain(..=position).next_back()?;
        Some((request.wr_id, request.status?))
    }
}

struct Subject {
    qp: QueuePair,
    cq: CompletionQueue,
    wq: WqId,
}

impl Subject {
    fn new(send_wr: u32) -> Self {
        let (send_sge, inline) = (MAX_SGE as u32, MAX_SGE as u32 * SGE_LEN);
        let capacity = Capacity { send_wr, send_sge, inline, ..Capacity::default() };
        let config = Config { qp_type: QpType::Rc, pd: PdId(1), capacity, signal_all: false };
        let qp = QueuePair::new(Qpn::new(9), config, None).unwrap();
        let mut cq = CompletionQueue::new(send_wr).unwrap();
        let wq = cq.attach(qp.occupancy(Side::Send)).unwrap();
        let mut subject = Self { qp, cq, wq };
        subject.reconnect();
        subject
    }

    fn enter(&mut self, state: QpState, mask: Mask) {
        let attributes = Attributes { state, port: 1, ..Attributes::default() };
        self.qp.modify(mask | Mask::STATE, &attributes).unwrap();
    }

    fn reconnect(&mut self) {
        self.enter(QpState::Reset, Mask::empty());
        self.cq.purge(self.wq);
        self.enter(QpState::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS);
        let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        self.enter(QpState::Rtr, path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        self.enter(QpState::Rts, retries | Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC);
    }

    fn oldest_payload(&self) -> Vec<u8> {
        let (index, mut payload) = (self.qp.oldest_send(), Vec::new());
        let collect = |piece: Piece| {
            match piece {
                Piece::Bytes(bytes) => payload.extend(bytes),
                Piece::Memory(part) => payload.extend(bytes_at(part.start().0, part.size() as u32)),
            }
            Ok(())
        };
        self.qp.visit(index, 0, self.qp.send(index).unwrap().len, &Pattern, collect).unwrap();
        payload
    }
}

fn bytes_at(address: u64, len: u32) -> impl Iterator<Item = u8> {
    (address..).take(len as usize).map(|address| address as u8)
}

fn check(depth: u32, steps: &[Step]) {
    let (mut subject, mut model) = (Subject::new(depth), Model::default());
    // The ending makes every request that is left show itself.
    let ending = [Step::MoveToError, Step::Poll(usize::MAX)];
    for (wr_id, step) in (1000..).zip(steps.iter().chain(&ending)) {
        match *step {
            Step::Post { sges, signaled, inline } => {
                let sge = |at| Sge { iova: wr_id * 7 + at as u64 * 31, len: SGE_LEN, key: Key(1) };
                let sges: Vec<_> = (0..sges).map(sge).collect();
                let mut flags = SendFlags::empty();
                flags.set(SendFlags::SIGNALED, signaled);
                flags.set(SendFlags::INLINE, inline);
                let operation = Operation::default();
                let request =
                    SendRequest { wr_id, operation, flags, sges: &sges, ..SendRequest::default() };
                let posted = subject.qp.post_send(&request, &Pattern);
                if model.slots.len() == depth as usize {
                    assert_eq!(posted, Err(model.lack(depth)));
                } else if sges.len() > MAX_SGE {
                    assert!(matches!(posted, Err(Error::TooManySges { .. })));
                } else {
                    assert_eq!(posted, Ok(()));
                    let payload = sges.iter().flat_map(|sge| bytes_at(sge.iova, sge.len)).collect();
                    let status = model.failed.then_some(Status::Flushed);
                    model.slots.push_back(Accepted { wr_id, signaled, payload, status });
                }
            }
            Step::Succeed => {
                if let Some(request) = model.oldest_unfinished() {
                    assert_eq!(subject.oldest_payload(), request.payload);
                    request.status = Some(Status::Success);
                    subject.qp.finish_send();
                }
            }
            Step::Fail => {
                if let Some(request) = model.oldest_unfinished() {
                    request.status = Some(Status::RetryExceeded);
                    model.flush();
                    subject.qp.fail_send(Cause::Injected(Status::RetryExceeded));
                }
            }
            Step::MoveToError => {
                model.flush();
                subject.enter(QpState::Err, Mask::empty());
            }
            Step::Reconnect => {
                model = Model::default();
                subject.reconnect();
            }
            Step::Poll(most) => {
                let polled = std::iter::from_fn(|| subject.cq.pop()).take(most);
                let polled: Vec<_> = polled.map(|(it, _)| (it.wr_id, it.status)).collect();
                assert_eq!(
                    polled,
                    std::iter::from_fn(|| model.poll()).take(most).collect::<Vec<_>>()
                );
            }
        }
        for cqe in subject.qp.cqes.drain(..) {
            assert_eq!(subject.cq.push(subject.wq, &cqe), Pushed::Quietly);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_accepted_request_retires_once_and_in_order(
        depth in 1..12_u32,
        steps in prop::collection::vec(step(), 0..300),
    ) {
        check(depth, &steps);
    }
}
