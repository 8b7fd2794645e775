//! Under AddressSanitizer or valgrind, the buffers that the device may write are forbidden to the
//! program until it has polled their completions.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use os::sanitizer::Sanitizer;
use queue::{Completion, Key, Stretch};
use wire::Qpn;

use super::Poster;
use crate::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReceiveQueueId {
    Qp(Qpn),
    Srq(u32),
}

#[derive(Default)]
struct Marked {
    /// By `wr_id`, oldest first.
    receives: HashMap<u64, Vec<(ReceiveQueueId, Vec<Stretch>)>>,
    /// Of READs and atomics, with their slots.
    results: Vec<(Arc<Poster>, u32, Vec<Stretch>)>,
}

pub(crate) struct Marks {
    sanitizer: Sanitizer,
    marked: Mutex<Marked>,
}

fn range(Stretch { bytes, .. }: &Stretch) -> Range<u64> {
    bytes.start().0..bytes.start().0 + bytes.size()
}

impl Marks {
    pub fn new(sanitizer: Sanitizer) -> Self {
        Self { sanitizer, marked: Mutex::default() }
    }

    /// Call it before the receive can complete.
    pub fn mark_receive(&self, queue: ReceiveQueueId, wr_id: u64, buffer: Vec<Stretch>) {
        let mut marked = lock(&self.marked);
        buffer.iter().for_each(|it| self.sanitizer.forbid(range(it)));
        marked.receives.entry(wr_id).or_default().push((queue, buffer));
    }

    pub fn mark_result(&self, poster: &Arc<Poster>, slot: u32, buffer: Vec<Stretch>) {
        let mut marked = lock(&self.marked);
        buffer.iter().for_each(|it| self.sanitizer.forbid(range(it)));
        marked.results.push((poster.clone(), slot, buffer));
    }

    /// Allows `buffer` if it `is_free`, and returns whether it stays marked.
    fn keeps(&self, buffer: &[Stretch], is_free: bool) -> bool {
        buffer.iter().filter(|_| is_free).for_each(|it| self.sanitizer.allow(range(it)));
        !is_free
    }

    pub fn on_polled(&self, completion: &Completion) {
        let Marked { receives, results } = &mut *lock(&self.marked);
        if !completion.opcode.is_receive() {
            return results
                .retain(|(poster, slot, it)| self.keeps(it, poster.slots.has_freed(*slot)));
        }
        let Some(candidates) = receives.get_mut(&completion.wr_id) else { return };
        let own = candidates.iter().position(|it| it.0 == ReceiveQueueId::Qp(completion.qpn));
        match own {
            Some(oldest) => _ = self.keeps(&candidates.remove(oldest).1, true),
            // A completion does not say which SRQ its receive was from.
            None => candidates
                .retain(|(queue, it)| self.keeps(it, matches!(queue, ReceiveQueueId::Srq(_)))),
        }
        if candidates.is_empty() {
            receives.remove(&completion.wr_id);
        }
    }

    fn forget(&self, is_gone: impl Fn(ReceiveQueueId, &[Stretch]) -> bool) {
        let Marked { receives, results } = &mut *lock(&self.marked);
        receives.retain(|_, candidates| {
            candidates.retain(|(queue, it)| self.keeps(it, is_gone(*queue, it)));
            !candidates.is_empty()
        });
        results
            .retain(|(poster, _, it)| self.keeps(it, is_gone(ReceiveQueueId::Qp(poster.qpn), it)));
    }

    pub fn forget_queue(&self, queue: ReceiveQueueId) {
        self.forget(|other, _| other == queue);
    }

    pub fn forget_region(&self, key: Key) {
        self.forget(|_, buffer| buffer.iter().any(|it| it.key == key));
    }
}
