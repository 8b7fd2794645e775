//! The ACKs that a process owes on the wire, kept where the broker finds them if it dies.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use os::udp::Addressing;
use wire::packet::{Ack, Body, Header};
use wire::{Gid, Psn, Qpn};

use super::{Entry, RecordFile, cell};

/// The words of the cell that follow [`cell::OWED_ACK`]. An address takes two.
const OWED: usize = 1;
const PEER: usize = 2;
const SOURCE: usize = 3;
const DESTINATION: usize = 5;

const IS_OWED: u64 = 1 << 63;

/// One connected QP's cell.
pub struct OwedAck(Entry);

impl OwedAck {
    pub fn new(
        record_file: &Arc<RecordFile>,
        way: &Addressing,
        peer: Qpn,
        is_xrc: bool,
    ) -> io::Result<Self> {
        let entry = record_file.take_entry()?;
        let words = entry.words();
        words[OWED].store(0, Relaxed);
        let fields =
            u64::from(is_xrc) << 24 | u64::from(peer.get()) | u64::from(way.interface) << 32;
        words[PEER].store(fields, Relaxed);
        for (at, address) in [(SOURCE, way.source), (DESTINATION, way.destination)] {
            let bits = u128::from_be_bytes(Gid::from(address).0);
            words[at].store(bits as u64, Relaxed);
            words[at + 1].store((bits >> 64) as u64, Relaxed);
        }
        words[0].store(cell::OWED_ACK, Release);
        Ok(Self(entry))
    }

    /// Notes the ACK's PSN and MSN, or that none is owed, with one plain store.
    #[inline]
    pub fn set(&self, ack: Option<(Psn, u32)>) {
        let pack = |(psn, msn): (Psn, u32)| IS_OWED | u64::from(psn.get()) << 32 | u64::from(msn);
        self.0.words()[OWED].store(ack.map_or(0, pack), Release);
    }
}

/// The packets that the writer of `record_file` has yet to send.
pub fn owed_acks(record_file: impl AsFd) -> io::Result<Vec<(Addressing, Header)>> {
    let mut acks = Vec::new();
    cell::for_each(&record_file, |_, bytes| {
        let word = |at| cell::word(bytes, at);
        if word(0) == cell::OWED_ACK && word(OWED) & IS_OWED != 0 {
            let address = |at| {
                Ipv6Addr::from_bits(u128::from(word(at + 1)) << 64 | u128::from(word(at)))
                    .to_canonical()
            };
            let (source, destination, interface) =
                (address(SOURCE), address(DESTINATION), (word(PEER) >> 32) as u32);
            let (traffic_class, hop_limit, flow_label) = Default::default();
            let way =
                Addressing { source, destination, interface, traffic_class, hop_limit, flow_label };
            let body = Body::Ack(Ack { msn: word(OWED) as u32, ..Ack::default() });
            let header =
                Header::new(Qpn::new(word(PEER) as u32), Psn::new((word(OWED) >> 32) as u32), body);
            acks.push((way, Header { srq: (word(PEER) >> 24 & 1 == 1).then_some(0), ..header }));
        }
        Ok(())
    })?;
    Ok(acks)
}
