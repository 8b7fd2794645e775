//! Which requesters may copy directly to and from a process's regions. Only the owner can write this.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memory::SPARE_WORDS;
use os::liveness::{self, Liveness};
use os::mapping::View;
use queue::{Access, Key, PdId, Rights, Sge};
use wire::{Psn, Qpn};

use crate::Epoch;

const _: () = assert!(4 * Qpn::PER_SLOT + liveness::WORDS <= SPARE_WORDS);

/// Lets one connected requester copy directly. Its first request has shown that the two ends agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub requester: Qpn,
    pub epoch: Epoch,
    pub rights: Rights,
    /// The owner's `max_dest_rd_atomic`.
    pub depth: u8,
}

impl Grant {
    /// Never zero, since no QP has number 0.
    fn pack(self) -> u64 {
        let Rights { pd, access } = self.rights;
        u64::from(self.requester.get())
            | u64::from(self.epoch.0) << 24
            | u64::from(access.bits() & 0xf) << (24 + Epoch::BITS)
            | u64::from(pd.0) << 48
    }

    fn unpack(word: u64, depth: u8) -> Self {
        let access = Access::from_bits_truncate((word >> (24 + Epoch::BITS)) as u32 & 0xf);
        let rights = Rights { pd: PdId((word >> 48) as u32), access };
        Self {
            requester: Qpn::new(word as u32),
            epoch: Epoch::new((word >> 24) as u32),
            rights,
            depth,
        }
    }
}

/// In the second word, above the depth and the PSN: the last two words are a receive's buffer.
const HAS_RECEIVE: u64 = 1 << 32;

/// Four words for each QP, and at the end whether the owner lives.
#[derive(Clone)]
pub struct Grants(pub(crate) View<SPARE_WORDS>);

impl Grants {
    /// That of the thread which peers name in their copies.
    #[inline]
    pub fn liveness(&self) -> Liveness<'_> {
        Liveness::new(self.0.words().last_chunk().expect("the table ends with these words"))
    }

    #[inline]
    fn of(&self, qpn: Qpn) -> &[AtomicU64; 4] {
        &self.0.words().as_chunks().0[qpn.index()]
    }

    pub fn grant(&self, qpn: Qpn, grant: Grant) {
        let [word, depth, ..] = self.of(qpn);
        depth.store(grant.depth.into(), Relaxed);
        word.store(grant.pack(), Release);
    }

    /// No copy begins after this. One under way must still be waited for.
    pub fn revoke_grant(&self, qpn: Qpn) {
        self.of(qpn)[0].store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn granted(&self, qpn: Qpn) -> Grant {
        let [word, depth, ..] = self.of(qpn);
        Grant::unpack(word.load(Acquire), depth.load(Relaxed) as u8)
    }

    /// Adds the buffer, if it has only one, that a SEND has begun to fill. It goes on with `psn`.
    /// The requester looks only once that fragment is acknowledged.
    pub fn grant_receive(&self, qpn: Qpn, psn: Psn, buffer: Option<Sge>) {
        let [_, depth, iova, rest] = self.of(qpn);
        let sge = buffer.unwrap_or_default();
        iova.store(sge.iova, Relaxed);
        rest.store(u64::from(sge.len) | u64::from(sge.key.0) << 32, Relaxed);
        let tag = HAS_RECEIVE | u64::from(psn.get()) << 8;
        depth.store(depth.load(Relaxed) & 0xff | tag, Release);
    }

    pub(crate) fn granted_receive(&self, qpn: Qpn, psn: Psn) -> Option<Sge> {
        let [_, depth, iova, rest] = self.of(qpn);
        let is_meant = depth.load(Acquire) & !0xff == HAS_RECEIVE | u64::from(psn.get()) << 8;
        let (iova, rest) = (iova.load(Relaxed), rest.load(Relaxed));
        is_meant.then_some(Sge { iova, len: rest as u32, key: Key((rest >> 32) as u32) })
    }
}
