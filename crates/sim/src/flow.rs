//! The requests of one QP, and the model of what they must do: the same, one after the other.

use std::ops::Range;

use fastrand::Rng;
use queue::{
    Atomic, Completion, ImmOrInv, Key, Operation, QueuePair, Remote, SendFlags, SendRequest, Sge,
    Status,
};

use crate::host::{KEY, Ram, apply_atomic};

struct Work {
    operation: Operation,
    flags: SendFlags,
    local: u64,
    /// What it sends, or what it must fetch.
    data: Vec<u8>,
    /// The part of the target that it changes, and to what.
    change: Option<(usize, Vec<u8>)>,
    has_bad_key: bool,
}

impl Work {
    fn takes_receive(&self) -> bool {
        matches!(
            self.operation,
            Operation::Send { .. } | Operation::Write { immediate: Some(_), .. }
        )
    }
}

pub struct Flow {
    reliable: bool,
    works: Vec<Work>,
    /// Where the responder's memory for one-sided requests is, and what it holds at first.
    target: (u64, Vec<u8>),
    /// The buffer of each receive, and its length.
    receives: Vec<(u64, u32)>,
    posted: [usize; 2],
    /// The requests that have completed, and the receives that have succeeded.
    statuses: Vec<Status>,
    received: usize,
}

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// A buffer in two parts.
fn split(address: u64, len: u32) -> [Sge; 2] {
    let head = len / 3;
    [(address, head), (address + u64::from(head), len - head)].map(|(iova, len)| Sge {
        iova,
        len,
        key: KEY,
    })
}

impl Flow {
    pub fn random(
        rng: &mut Rng,
        reliable: bool,
        spoil: bool,
        requester: &Ram,
        responder: &Ram,
    ) -> Self {
        let (most, count) = match rng.u32(..20) {
            0 => (200_000, rng.usize(..5)),
            1..8 => (9000, rng.usize(..20)),
            _ => (600, rng.usize(..60)),
        };
        let initial = random_bytes(rng, most * 2);
        let target = (responder.allocate(&initial), initial);
        let (works, receives) = (Vec::new(), Vec::new());
        let mut flow = Self {
            reliable,
            works,
            target,
            receives,
            posted: [0; 2],
            statuses: Vec::new(),
            received: 0,
        };
        let (mut model, mut reads) = (flow.target.1.clone(), Vec::new());
        let spoiled = spoil.then(|| rng.usize(..=count));
        for index in 0..count {
            let key = if spoiled == Some(index) { Key(KEY.0 + 1) } else { KEY };
            let mut work = flow.random_work(rng, most, key, &mut model, &mut reads);
            let unfetched: Vec<_> = work.data.iter().map(|byte| !byte).collect();
            work.local = requester.allocate(if work.operation.is_rd_atomic() {
                &unfetched
            } else {
                &work.data
            });
            if work.takes_receive() {
                // UC may lose messages, so any receive may get any of them.
                let len = if reliable { work.data.len() } else { most };
                flow.receives.push((responder.allocate(&vec![0; len]), len as u32));
            }
            flow.works.push(work);
        }
        flow
    }

    fn random_work(
        &self,
        rng: &mut Rng,
        most: usize,
        key: Key,
        model: &mut [u8],
        reads: &mut Vec<Range<usize>>,
    ) -> Work {
        let len = match rng.u32(..6) {
            0 => 0,
            1 => (256 << rng.u32(..6)).min(most),
            _ => rng.usize(..=most),
        };
        let (at, word) = (rng.usize(..most), 8 * rng.usize(..4));
        let remote = |at: usize| Remote { iova: self.target.0 + at as u64, key };
        let immediate = (!self.reliable || rng.bool()).then_some(self.works.len() as u32);
        let (mut data, mut changed) = (random_bytes(rng, len), None);
        let operation = match if self.reliable { rng.u32(..4) } else { 0 } {
            0 => Operation::Send { imm_or_inv: immediate.into() },
            1 => {
                model[at..at + len].copy_from_slice(&data);
                changed = Some(at..at + len);
                Operation::Write { remote: remote(at), immediate }
            }
            2 => {
                data = model[at..at + len].to_vec();
                reads.push(at..at + len);
                Operation::Read { remote: remote(at) }
            }
            _ => {
                let expected =
                    u64::from_ne_bytes(*model[word..].first_chunk().unwrap()) ^ rng.u64(..2);
                let swap = Atomic::CompareSwap { expected, new: rng.u64(..) };
                let atomic = if rng.bool() { Atomic::FetchAdd(rng.u64(1..)) } else { swap };
                data = apply_atomic(&mut model[word..], atomic).to_ne_bytes().to_vec();
                changed = Some(word..word + 8);
                Operation::Atomic { remote: remote(word), atomic }
            }
        };
        // A READ that is repeated may see a later change, unless that is fenced.
        let overlaps =
            |it: &Range<usize>| reads.iter().any(|read| read.start < it.end && it.start < read.end);
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::FENCE, changed.as_ref().is_some_and(overlaps));
        flags.set(SendFlags::INLINE, data.len() <= 64 && !operation.is_rd_atomic() && rng.bool());
        let has_bad_key =
            key != KEY && !data.is_empty() && !matches!(operation, Operation::Send { .. });
        let change = changed.map(|range| (range.start, model[range].to_vec()));
        Work { operation, flags, local: 0, data, change, has_bad_key }
    }

    /// How many requests and how many receives there are to post.
    pub fn counts(&self) -> [usize; 2] {
        [self.works.len(), self.receives.len()]
    }

    pub fn has_bad_request(&self) -> bool {
        self.works.iter().any(|work| work.has_bad_key)
    }

    pub fn post_next(&mut self, qp: &mut QueuePair, ram: &Ram) {
        let (wr_id, work) = (self.posted[0] as u64, &self.works[self.posted[0]]);
        let (operation, flags, sges) =
            (work.operation, work.flags, &split(work.local, work.data.len() as u32));
        qp.post_send(&SendRequest { wr_id, operation, flags, sges, ..SendRequest::default() }, ram)
            .unwrap();
        self.posted[0] += 1;
    }

    pub fn post_next_receive(&mut self, qp: &mut QueuePair) {
        let (address, len) = self.receives[self.posted[1]];
        qp.post_receive(self.posted[1] as u64, &split(address, len)).unwrap();
        self.posted[1] += 1;
    }

    pub fn on_send_completion(&mut self, completion: &Completion, requester: &Ram) {
        let (index, status) = (self.statuses.len(), completion.status);
        assert_eq!(completion.wr_id, index as u64, "requests complete once, in order");
        let work = &self.works[index];
        if self.statuses.last().is_some_and(|&last| last != Status::Success) {
            assert_eq!(status, Status::Flushed, "all after an error is flushed");
        }
        if status == Status::RemoteAccess {
            assert!(work.has_bad_key, "request {index} was refused");
        }
        if status == Status::Success {
            assert!(!work.has_bad_key, "request {index} got through with a bad key");
            assert!(
                requester.get(work.local, work.data.len()) == work.data,
                "request {index} has wrong data"
            );
            let delivered = self.works[..=index].iter().filter(|work| work.takes_receive()).count();
            assert!(
                !self.reliable || self.received >= delivered,
                "request {index} completed before its receive"
            );
        }
        self.statuses.push(status);
    }

    pub fn on_receive_completion(&mut self, completion: &Completion, responder: &Ram) {
        if completion.status != Status::Success {
            return assert!(matches!(completion.status, Status::Flushed | Status::LocalAccess));
        }
        assert_eq!(completion.wr_id, self.received as u64, "receives complete once, in order");
        let index = match self.reliable {
            true => (0..self.works.len())
                .filter(|&at| self.works[at].takes_receive())
                .nth(self.received)
                .unwrap(),
            false => match completion.imm_or_inv {
                ImmOrInv::Immediate(index) => index as usize,
                other => panic!("a UC message came with {other:?}"),
            },
        };
        let work = &self.works[index];
        assert_eq!(completion.len as usize, work.data.len());
        let (address, imm_or_inv) = match work.operation {
            Operation::Write { remote, immediate } => (remote.iova, immediate.into()),
            Operation::Send { imm_or_inv } => (self.receives[self.received].0, imm_or_inv),
            _ => unreachable!(),
        };
        assert_eq!(completion.imm_or_inv, imm_or_inv);
        assert!(
            responder.get(address, work.data.len()) == work.data,
            "request {index} arrived damaged"
        );
        self.received += 1;
    }

    /// The target must be as the model has it after all that succeeded. After a failure, more
    /// requests may have run, and the last of those in part.
    pub fn check_end(&self, responder: &Ram) {
        assert_eq!(self.statuses.len(), self.works.len(), "some requests never completed");
        let succeeded =
            self.statuses.iter().take_while(|&&status| status == Status::Success).count();
        let (mut model, actual) =
            (self.target.1.clone(), responder.get(self.target.0, self.target.1.len()));
        for (index, work) in self.works.iter().enumerate().take_while(|(_, work)| !work.has_bad_key)
        {
            let Some((at, bytes)) = &work.change else { continue };
            if index >= succeeded {
                let placed = bytes
                    .iter()
                    .zip(&actual[*at..])
                    .take_while(|(new, actual)| new == actual)
                    .count();
                model[*at..at + placed].copy_from_slice(&bytes[..placed]);
                if model == actual {
                    return;
                }
            }
            model[*at..at + bytes.len()].copy_from_slice(bytes);
        }
        assert!(model == actual, "the target differs from the model");
    }
}
