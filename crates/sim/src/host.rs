//! One end: its memory, and QPs that share a window.

use std::cell::RefCell;
use std::net::IpAddr;
use std::time::Instant;

use queue::{
    Access, Address, Atomic, Attributes, Capacity, Config, Fault, Key, Mask, Memory, PdId, Piece,
    QpState, QpType, QueuePair, Region, Span,
};
use transport::roce::{Connection, PacketLink, RemoteHost, Surroundings};
use transport::{Outbound, Requester, Unsent};
use wire::packet::{self, Carrier, Header};
use wire::{Mtu, Psn, Qpn};

/// The key of all of a host's memory.
pub const KEY: Key = Key(77);
const PD: PdId = PdId(1);
const FIRST_QPN: u32 = 100;

#[derive(Default)]
pub struct Ram(RefCell<Vec<u8>>);

impl Ram {
    /// Adds `bytes` at an address that atomics can use.
    pub fn allocate(&self, bytes: &[u8]) -> u64 {
        let mut ram = self.0.borrow_mut();
        let address = ram.len().next_multiple_of(8);
        ram.resize(address, 0);
        ram.extend_from_slice(bytes);
        address as u64
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        self.0.borrow()[address as usize..][..len].to_vec()
    }
}

impl Memory for Ram {
    fn region(&self, key: Key) -> Option<Region> {
        let memory = Span::UNMAPPED.first(self.0.borrow().len() as u32);
        (key == KEY).then_some(Region { pd: PD, access: Access::all(), memory, iova: 0 })
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault> {
        into.copy_from_slice(&self.0.borrow()[index(from)..][..into.len()]);
        Ok(())
    }

    fn write(&self, to: Span, bytes: &[u8]) -> Result<(), Fault> {
        self.0.borrow_mut()[index(to.start())..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn atomic(&self, word: Span, operation: Atomic) -> Result<u64, Fault> {
        Ok(apply_atomic(&mut self.0.borrow_mut()[index(word.start())..], operation))
    }
}

/// Inline data is named by its iova, and all else by its place in the region's span.
fn index(Address(address): Address) -> usize {
    (address % Span::UNMAPPED.size()) as usize
}

pub fn apply_atomic(bytes: &mut [u8], operation: Atomic) -> u64 {
    let word = bytes.first_chunk_mut().unwrap();
    let previous = u64::from_ne_bytes(*word);
    let next = match operation {
        Atomic::FetchAdd(amount) => previous.wrapping_add(amount),
        Atomic::CompareSwap { expected, new } if expected == previous => new,
        Atomic::CompareSwap { .. } => previous,
    };
    *word = next.to_ne_bytes();
    previous
}

/// What the two QPs of a pair agree on.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    pub qp_type: QpType,
    pub mtu: Mtu,
    /// The first PSN of each host's requests.
    pub psns: [Psn; 2],
    pub read_depth: u8,
    pub rnr_timer: u8,
}

impl Pairing {
    pub const TIMEOUT: u8 = 21;
    pub const RETRIES: u8 = 7;
}

/// Collects encoded packets.
pub struct Cable<'a> {
    ram: &'a Ram,
    carrier: &'a Carrier,
    sent: &'a mut Vec<Vec<u8>>,
}

impl PacketLink for Cable<'_> {
    fn send(&mut self, header: &Header, payload: &impl Outbound) -> Result<(), Unsent> {
        let mut bytes = Vec::new();
        payload.pieces(|piece| {
            match piece {
                Piece::Bytes(part) => bytes.extend_from_slice(part),
                Piece::Memory(part) => bytes
                    .append(&mut self.ram.get(index(part.start()) as u64, part.size() as usize)),
            }
            Ok(())
        })?;
        self.sent.push(header.to_packet(&bytes, self.carrier));
        Ok(())
    }
}

pub type World<'a> = Surroundings<'a, Cable<'a>, Ram, Instant>;

pub struct Host {
    pub ram: Ram,
    pub qps: Vec<(QueuePair, Connection)>,
    pub peer: RemoteHost,
    /// Packets for the network to take.
    pub sent: Vec<Vec<u8>>,
    outward: Carrier,
    inward: Carrier,
}

impl Host {
    /// Host `side`, 0 or 1, with one connected QP for each pairing.
    pub fn new(side: usize, ipv6: bool, pairings: &[Pairing]) -> Self {
        let address = |side: usize| match ipv6 {
            true => IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, side as u16 + 1]),
            false => IpAddr::from([10, 0, 0, side as u8 + 1]),
        };
        let carrier = |from| Carrier::new(address(from), 50_000, address(1 - from));
        let qps = pairings
            .iter()
            .enumerate()
            .map(|(index, pairing)| connect(side, index, pairing))
            .collect();
        let (outward, inward) = (carrier(side), carrier(1 - side));
        Self {
            ram: Ram::default(),
            qps,
            peer: RemoteHost::default(),
            sent: Vec::new(),
            outward,
            inward,
        }
    }

    /// Does `work` on one QP, then lets those send that were waiting for the window.
    pub fn with(
        &mut self,
        index: usize,
        now: Instant,
        work: impl FnOnce(&mut Connection, &mut QueuePair, &mut World),
    ) {
        self.peer.on_timer(now);
        self.with_only(index, now, work);
        while let Some(qpn) = self.peer.next_turn() {
            self.with_only(index_of(qpn), now, |connection, qp, world| {
                connection.take_turn(qp, world)
            });
        }
    }

    fn with_only(
        &mut self,
        index: usize,
        now: Instant,
        work: impl FnOnce(&mut Connection, &mut QueuePair, &mut World),
    ) {
        let link = &mut Cable { ram: &self.ram, carrier: &self.outward, sent: &mut self.sent };
        let (qp, connection) = &mut self.qps[index];
        work(
            connection,
            qp,
            &mut Surroundings { link, host: &mut self.peer, memory: &self.ram, clock: &now },
        );
    }

    /// Returns the QP that the packet was for, unless it was damaged.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> Option<usize> {
        self.inward.verify(bytes, 0)?;
        let (header, payload) =
            packet::decode(bytes).expect("a packet with a right CRC is one of ours");
        Some(self.handle(&header, payload, now))
    }

    pub fn handle(&mut self, header: &Header, payload: &[u8], now: Instant) -> usize {
        let index = index_of(header.destination);
        self.with(index, now, |connection, qp, world| {
            let _ = connection.on_packet(qp, header, payload, world);
            connection.transmit(qp, world);
        });
        index
    }

    /// The earliest deadline, and its QP.
    pub fn deadline(&self) -> Option<(Instant, usize)> {
        self.qps
            .iter()
            .enumerate()
            .filter_map(|(index, (_, it))| Some((it.deadline()?, index)))
            .chain(self.peer.deadline().map(|deadline| (deadline, 0)))
            .min()
    }
}

fn index_of(qpn: Qpn) -> usize {
    (qpn.get() - FIRST_QPN) as usize
}

fn connect(side: usize, index: usize, pairing: &Pairing) -> (QueuePair, Connection) {
    let qpn = Qpn::new(FIRST_QPN + index as u32);
    let capacity = Capacity { send_wr: 256, recv_wr: 256, send_sge: 2, recv_sge: 2, inline: 64 };
    let config = Config { qp_type: pairing.qp_type, pd: PD, capacity, signal_all: true };
    let mut qp = QueuePair::new(qpn, config, None).unwrap();
    let attributes = Attributes {
        access: Access::all(),
        port: 1,
        mtu: pairing.mtu,
        timeout: Pairing::TIMEOUT,
        retry_count: Pairing::RETRIES,
        rnr_retry: 7,
        sq_psn: pairing.psns[side],
        rq_psn: pairing.psns[1 - side],
        max_rd_atomic: pairing.read_depth,
        max_dest_rd_atomic: pairing.read_depth,
        min_rnr_timer: pairing.rnr_timer,
        destination: qpn,
        ..Attributes::default()
    };
    for (state, mask) in steps_to_rts(pairing.qp_type) {
        qp.modify(mask | Mask::STATE, &Attributes { state, ..attributes }).unwrap();
    }
    let mut connection = Connection::new(&qp);
    connection.requester = Requester::new(&qp);
    (qp, connection)
}

pub(crate) fn steps_to_rts(qp_type: QpType) -> [(QpState, Mask); 3] {
    let rc = |mask| if qp_type == QpType::Rc { mask } else { Mask::empty() };
    let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    [
        (QpState::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS),
        (QpState::Rtr, path | rc(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)),
        (QpState::Rts, Mask::SQ_PSN | rc(retries)),
    ]
}
