//! Which requesters may copy directly to and from a process's regions. Only the owner can write this.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memory::SPARE_WORDS;
use os::liveness::{self, Liveness};
use os::mapping::View;
use queue::{Access, PdId, Rights};
use wire::Qpn;

use crate::Epoch;

const _: () = assert!(2 * Qpn::PER_SLOT + liveness::WORDS <= SPARE_WORDS);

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

/// Two words for each QP, and at the end whether the owner lives.
#[derive(Clone)]
pub struct Grants(pub(crate) View<SPARE_WORDS>);

impl Grants {
    /// That of the thread which peers name in their copies.
    #[inline]
    pub fn liveness(&self) -> Liveness<'_> {
        Liveness::new(self.0.words().last_chunk().expect("the table ends with these words"))
    }

    #[inline]
    fn of(&self, qpn: Qpn) -> &[AtomicU64; 2] {
        &self.0.words().as_chunks().0[qpn.index()]
    }

    pub fn grant(&self, qpn: Qpn, grant: Grant) {
        let [word, depth] = self.of(qpn);
        depth.store(grant.depth.into(), Relaxed);
        word.store(grant.pack(), Release);
    }

    /// No copy begins after this. One under way must still be waited for.
    pub fn revoke_grant(&self, qpn: Qpn) {
        self.of(qpn)[0].store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn granted(&self, qpn: Qpn) -> Grant {
        let [word, depth] = self.of(qpn);
        Grant::unpack(word.load(Acquire), depth.load(Relaxed) as u8)
    }
}
