//! What a QP notes for a trace, besides what its owner sees anyway.

use wire::{Psn, Qpn};

use crate::{Opcode, QueuePair, SqIndex};

#[derive(Clone, Copy, Debug)]
pub enum Note {
    /// A request has begun to leave, for the first time.
    Sent { index: SqIndex, psn: Psn },
    /// The whole result of a READ or an atomic has been written.
    Answered { index: SqIndex },
    /// The start of a peer's request has been carried out. A datagram has no `psn`.
    Served { from: Qpn, psn: Option<Psn>, opcode: Opcode, iova: u64, len: u32 },
    /// More of that request has been placed.
    Continued { len: u32 },
}

impl QueuePair {
    #[inline(always)]
    pub fn note(&mut self, note: impl FnOnce(&Self) -> Note) {
        if self.notes.is_some() {
            self.push_note(note(self));
        }
    }

    #[cold]
    fn push_note(&mut self, note: Note) {
        let notes = self.notes.get_or_insert_default();
        match (notes.last_mut(), note) {
            (
                Some(Note::Served { len, .. } | Note::Continued { len }),
                Note::Continued { len: more },
            ) => *len += more,
            _ => notes.push(note),
        }
    }

    /// Where the latest SEND went.
    pub fn receive_iova(&self) -> u64 {
        self.claim.iova()
    }
}
