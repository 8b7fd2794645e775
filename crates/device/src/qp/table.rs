//! Finds a QP by its number, with no lock but the QP's own.

use std::sync::{Arc, OnceLock};

use os::lock::{Guard, Lock};
use wire::Qpn;

use super::Live;

/// Threads that work on neighbouring QPs do not share a cache line.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Cell(Lock<Option<Box<Live>>>);

impl Cell {
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Option<Box<Live>>> {
        self.0.lock()
    }
}

const CHUNK: usize = 64;
type Chunk = Box<[Arc<Cell>; CHUNK]>;

/// Cells are made a chunk at a time, and never move.
pub(crate) struct QpTable(Box<[OnceLock<Chunk>; Qpn::PER_SLOT / CHUNK]>);

impl Default for QpTable {
    fn default() -> Self {
        Self(Box::new([const { OnceLock::new() }; _]))
    }
}

impl QpTable {
    pub fn cell(&self, qpn: Qpn) -> &Arc<Cell> {
        let new_chunk = || Box::new(std::array::from_fn(|_| Arc::default()));
        &self.0[qpn.index() / CHUNK].get_or_init(new_chunk)[qpn.index() % CHUNK]
    }

    /// Locks the QP with this number for `work`, if there is one.
    #[inline(always)]
    pub fn with<T>(&self, qpn: Qpn, work: impl FnOnce(&mut Live) -> T) -> Option<T> {
        let mut cell = self.0[qpn.index() / CHUNK].get()?[qpn.index() % CHUNK].lock();
        match cell.as_deref_mut() {
            Some(live) if live.qp.qpn() == qpn => Some(work(live)),
            _ => None,
        }
    }

    pub fn for_each(&self, mut work: impl FnMut(&mut Live)) {
        for cell in self.0.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter()) {
            cell.lock().as_deref_mut().map(&mut work);
        }
    }
}
