//! Writing what has arrived in the least convenient way that a NIC may.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use control::ChaosKind;
use os::clock;
use queue::{Access, Atomic, Completion, Fault, Key, Memory, Placement, Purpose, Stretch};
use wire::Qpn;

use super::AppMemory;
use crate::lock;

/// mlx5 delivers a message up to this long inside its CQE.
const FITS_IN_CQE: usize = 32;
const CACHE_LINE: u64 = 64;
/// The most bytes of relaxed WRITEs that wait to be overtaken.
const MOST_RELAXED: usize = 1 << 20;

struct Deferred {
    to: Stretch,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct State {
    /// In their order of arrival, with the pause after the one that overtakes them all.
    relaxed: Option<(Vec<Deferred>, Duration)>,
    /// With their `wr_id`s.
    small_receives: HashMap<Qpn, VecDeque<(u64, Deferred)>>,
}

/// Every write of the device takes this lock, so none comes between the two halves of an atomic.
#[derive(Default)]
pub(super) struct ChaoticWrites(Mutex<State>);

impl ChaoticWrites {
    pub fn place(
        &self,
        memory: &AppMemory,
        Placement { qpn, purpose, to }: Placement,
        bytes: Vec<u8>,
    ) -> Result<(), Fault> {
        let (state, chaos) = (&mut *lock(&self.0), &memory.monitors.chaos);
        let is_relaxed = purpose == Purpose::Write
            && memory.region(to.key).is_some_and(|it| it.access.contains(Access::RELAXED_ORDERING));
        let must_follow = |(waiting, _): &(Vec<Deferred>, _)| {
            waiting.iter().any(|it| it.to.bytes.overlaps(to.bytes))
                || waiting.iter().map(|it| it.bytes.len()).sum::<usize>() >= MOST_RELAXED
        };
        if !is_relaxed || state.relaxed.as_ref().is_some_and(must_follow) {
            state.finish_relaxed(memory);
        }
        // What is written later must be known to succeed now.
        memory.access(to.key, to.bytes, || {
            memory::read(to.bytes.start(), &mut [0][..bytes.len().min(1)])
        })?;
        if is_relaxed && state.relaxed.is_none() {
            state.relaxed = chaos.choose(ChaosKind::RelaxedOrder).map(|pause| (Vec::new(), pause));
        }
        match (purpose, &mut state.relaxed) {
            (_, Some((waiting, _))) => waiting.push(Deferred { to, bytes }),
            (Purpose::WholeReceive(wr_id), _)
                if bytes.len() <= FITS_IN_CQE && chaos.has(ChaosKind::SmallReceives) =>
            {
                state
                    .small_receives
                    .entry(qpn)
                    .or_default()
                    .push_back((wr_id, Deferred { to, bytes }));
            }
            _ => return write_in_pieces(memory, to, &bytes),
        }
        Ok(())
    }

    pub fn finish_relaxed(&self, memory: &AppMemory) {
        lock(&self.0).finish_relaxed(memory);
    }

    /// Fills the receive of a completion that is being polled. Where receives share a `wr_id`, a
    /// later one may be filled early, which a NIC may do too.
    pub fn fill_receive(&self, memory: &AppMemory, completion: &Completion) {
        let mut state = lock(&self.0);
        let Some(waiting) = state.small_receives.get_mut(&completion.qpn) else { return };
        let count =
            waiting.iter().position(|(wr_id, _)| *wr_id == completion.wr_id).map_or(0, |at| at + 1);
        waiting.drain(..count).for_each(|(_, deferred)| deferred.write(memory));
    }

    /// The region is about to go, and its receives may still be polled afterwards.
    pub fn fill_receives_in(&self, memory: &AppMemory, key: Key) {
        let mut state = lock(&self.0);
        let waiting = state.small_receives.values_mut().flatten().map(|(_, deferred)| deferred);
        waiting.filter(|it| it.to.key == key).for_each(|deferred| deferred.write(memory));
    }

    pub fn forget(&self, qpn: Qpn) {
        lock(&self.0).small_receives.remove(&qpn);
    }

    pub fn run_atomic(
        &self,
        memory: &AppMemory,
        word: Stretch,
        operation: Atomic,
    ) -> Result<u64, Fault> {
        let _others_wait = lock(&self.0);
        let start = word.bytes.start().0;
        // Another process's share of the device would not wait for our lock.
        let is_private =
            |_: &_| memory.maps.inspect(start..start + 8, true).is_some_and(|it| it.is_empty());
        let Some(pause) = memory.monitors.chaos.choose(ChaosKind::Atomics).filter(is_private)
        else {
            return memory.write_with(word, || memory.atomic(word.bytes, operation));
        };
        let previous =
            memory.write_with(word, || memory.atomic(word.bytes, Atomic::FetchAdd(0)))?;
        clock::pause(pause);
        let new = match operation {
            Atomic::FetchAdd(amount) => previous.wrapping_add(amount),
            Atomic::CompareSwap { expected, new } if expected == previous => new,
            Atomic::CompareSwap { .. } => return Ok(previous),
        };
        write(memory, word, &new.to_ne_bytes()).map(|()| previous)
    }
}

impl State {
    fn finish_relaxed(&mut self, memory: &AppMemory) {
        let Some((mut waiting, pause)) = self.relaxed.take() else { return };
        waiting.pop().inspect(|newest| newest.write(memory));
        if !waiting.is_empty() {
            clock::pause(pause);
        }
        waiting.iter().for_each(|deferred| deferred.write(memory));
    }
}

impl Deferred {
    /// If the program has since given the memory up, it has no use for the bytes.
    fn write(&self, memory: &AppMemory) {
        let _ = write(memory, self.to, &self.bytes);
    }
}

fn write(memory: &AppMemory, to: Stretch, bytes: &[u8]) -> Result<(), Fault> {
    memory.write_with(to, || memory.write(to.bytes, bytes))
}

/// The cut is between two cache lines, which a NIC writes whole.
fn write_in_pieces(memory: &AppMemory, to: Stretch, bytes: &[u8]) -> Result<(), Fault> {
    let (start, len) = (to.bytes.start().0, to.bytes.size());
    let cut = (start + len / 2).next_multiple_of(CACHE_LINE) - start;
    let pause = (cut < len).then(|| memory.monitors.chaos.choose(ChaosKind::Pieces)).flatten();
    let Some(pause) = pause else { return write(memory, to, bytes) };
    write(memory, to, &bytes[..cut as usize])?;
    clock::pause(pause);
    let rest = Stretch { bytes: to.bytes.part(cut, len - cut).ok_or(Fault)?, ..to };
    write(memory, rest, &bytes[cut as usize..])
}
