//! One connected pair of QPs, its requests, and the checks on each completion.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use device::{Cookie, Qp, QpSetup};
use queue::{
    Access, AddressVector, Attributes, Capacity, Completion, ExpressRequest, ImmOrInv, Key, Mask,
    Opcode, Operation, QpType, Remote, SendFlags, SendRequest, Sge, Status,
};
use wire::{Mtu, Psn};

use super::application::Resources;
use super::scenario::{FlowPlan, Verb};

/// What perftest and most other programs choose.
const TIMEOUT: u8 = 14;
const RNR_TIMER: u8 = 12;

/// Room for some messages. Each is known by its first word and its last.
struct Buffers {
    words: Box<[AtomicU64]>,
    len: u32,
    key: Key,
}

impl Buffers {
    fn new(count: u32, len: u32, key: Key) -> Self {
        Self { words: (0..count * len / 8).map(|_| 0.into()).collect(), len, key }
    }

    fn ends(&self, message: u32) -> [&AtomicU64; 2] {
        let words = self.len as usize / 8;
        let start = message as usize * words % self.words.len();
        [&self.words[start], &self.words[start + words - 1]]
    }

    fn sge(&self, message: u32) -> Sge {
        Sge { iova: os::memory::address_of(self.ends(message)[0]), len: self.len, key: self.key }
    }

    fn fill(&self, message: u32, value: u64) {
        self.ends(message).iter().for_each(|word| word.store(value, Relaxed));
    }

    fn check(&self, message: u32, value: u64) {
        assert_eq!(self.ends(message).map(|word| word.load(Relaxed)), [value; 2], "wrong bytes");
    }
}

pub struct Flow {
    pub plan: FlowPlan,
    index: usize,
    /// The requester's and the responder's.
    qps: [Qp; 2],
    buffers: [Buffers; 2],
    posted: u32,
    completed: u32,
    receives_posted: u32,
    received: u32,
    pub express_posts: u32,
}

impl Flow {
    pub fn connect(index: usize, plan: FlowPlan, ends: [&Resources; 2], psn: Psn) -> Self {
        let qps = ends.map(|end| create(&plan, end));
        connect(&qps[0], (&qps[1], ends[1]), psn);
        connect(&qps[1], (&qps[0], ends[0]), psn);
        let counts = [plan.depth, if plan.verb == Verb::Send { plan.receives } else { plan.depth }];
        let buffers = [0, 1].map(|end| Buffers::new(counts[end], plan.len, ends[end].memory.key()));
        let (posted, completed, receives_posted, received, express_posts) = Default::default();
        Self {
            plan,
            index,
            qps,
            buffers,
            posted,
            completed,
            receives_posted,
            received,
            express_posts,
        }
    }

    /// The `wr_id` and the content of a message.
    fn id(&self, message: u32) -> u64 {
        (self.index as u64) << 32 | u64::from(message + 1)
    }

    fn verb_of(&self, message: u32) -> Verb {
        match self.plan.verb {
            Verb::ReadAndWrite => [Verb::Read, Verb::Write][message as usize % 2],
            verb => verb,
        }
    }

    pub fn index_of(completion: &Completion) -> usize {
        (completion.wr_id >> 32) as usize
    }

    pub fn is_finished(&self) -> bool {
        self.completed == self.plan.count
            && (self.plan.verb != Verb::Send || self.received == self.plan.count)
    }

    /// No more is posted.
    pub fn stop(&mut self) {
        self.plan.count = self.posted;
    }

    pub fn post_requests(&mut self) {
        while self.posted < self.plan.count.min(self.completed + self.plan.depth) {
            let (message, [local, remote]) = (self.posted, &self.buffers);
            let (wr_id, sge, flags) = (self.id(message), local.sge(message), SendFlags::SIGNALED);
            let verb = self.verb_of(message);
            if verb == Verb::Read { remote } else { local }.fill(message, wr_id);
            let remote = Remote { iova: remote.sge(message).iova, key: remote.key };
            let operation = match verb {
                Verb::Send => Operation::Send { imm_or_inv: ImmOrInv::None },
                Verb::Write => Operation::Write { remote, immediate: None },
                Verb::Read | Verb::ReadAndWrite => Operation::Read { remote },
            };
            if ExpressRequest::new(wr_id, operation, flags, sge)
                .is_some_and(|it| self.qps[0].send_express(it))
            {
                self.express_posts += 1;
            } else {
                let request =
                    SendRequest { wr_id, operation, flags, sges: &[sge], ..Default::default() };
                self.qps[0].sends().post(&request).unwrap();
            }
            self.posted += 1;
        }
    }

    pub fn post_receives(&mut self) {
        while self.plan.verb == Verb::Send
            && self.receives_posted < self.received + self.plan.receives
        {
            let message = self.receives_posted;
            let (wr_id, sge) = (self.id(message), self.buffers[1].sge(message));
            if !self.qps[1].receive_express(wr_id, sge) {
                self.qps[1].receives().post(wr_id, &[sge]).unwrap();
            }
            self.receives_posted += 1;
        }
    }

    pub fn on_completion(&mut self, completion: &Completion) {
        assert_eq!(completion.status, Status::Success, "flow {}: {:?}", self.index, self.plan);
        let is_receive = completion.opcode == Opcode::Receive;
        let message = if is_receive { self.received } else { self.completed };
        assert_eq!(completion.wr_id, self.id(message), "completions come once, and in order");
        match self.verb_of(message) {
            Verb::Send if !is_receive => {}
            Verb::Send | Verb::Write => self.buffers[1].check(message, completion.wr_id),
            Verb::Read | Verb::ReadAndWrite => self.buffers[0].check(message, completion.wr_id),
        }
        if is_receive {
            self.received += 1;
            self.post_receives();
        } else {
            self.completed += 1;
            self.post_requests();
        }
    }
}

fn create(plan: &FlowPlan, end: &Resources) -> Qp {
    let (send_wr, recv_wr) = (plan.depth, plan.receives);
    let setup = QpSetup {
        qp_type: QpType::Rc,
        capacity: Capacity { send_wr, recv_wr, send_sge: 1, recv_sge: 1, inline: 0 },
        signal_all: false,
        send_cq: &end.cq,
        recv_cq: Some(&end.cq),
        srq: None,
        cookie: Cookie(1),
    };
    Qp::new(&end.pd, setup).unwrap()
}

fn connect(qp: &Qp, (peer, peer_end): (&Qp, &Resources), psn: Psn) {
    let destination = peer_end.gid;
    let attributes = Attributes {
        access: Access::REMOTE_READ | Access::REMOTE_WRITE,
        port: 1,
        vector: AddressVector { port: 1, is_global: true, destination, ..Default::default() },
        destination: peer.qpn(),
        mtu: Mtu::for_interface(1500).unwrap(),
        sq_psn: psn,
        rq_psn: psn,
        max_rd_atomic: 16,
        max_dest_rd_atomic: 16,
        timeout: TIMEOUT,
        retry_count: 7,
        min_rnr_timer: RNR_TIMER,
        rnr_retry: 7,
        ..Attributes::default()
    };
    for (state, mask) in crate::host::steps_to_rts(QpType::Rc) {
        qp.modify(mask | Mask::STATE, &Attributes { state, ..attributes }).unwrap();
    }
}
