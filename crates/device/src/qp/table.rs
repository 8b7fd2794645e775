//! Finds a QP by its number, with no lock but the QP's own.

use std::sync::OnceLock;

use os::lock::Lock;
use wire::Qpn;

use super::Live;

const CHUNK: usize = 64;

pub(crate) type Cell = Lock<Option<Box<Live>>>;

/// Threads that work on neighbouring QPs do not share a cache line.
#[derive(Default)]
#[repr(align(64))]
struct Padded(Cell);

/// Cells are made a chunk at a time, and never move.
pub(crate) struct QpTable(Box<[OnceLock<Box<[Padded; CHUNK]>>; Qpn::PER_SLOT / CHUNK]>);

impl Default for QpTable {
    fn default() -> Self {
        Self(Box::new([const { OnceLock::new() }; _]))
    }
}

impl QpTable {
    #[inline]
    pub fn cell(&self, qpn: Qpn) -> &Cell {
        let new_chunk = || Box::new(std::array::from_fn(|_| Padded::default()));
        &self.0[qpn.index() / CHUNK].get_or_init(new_chunk)[qpn.index() % CHUNK].0
    }

    /// Locks the QP with this number for `work`, if there is one.
    #[inline(always)]
    pub fn with<T>(&self, qpn: Qpn, work: impl FnOnce(&mut Live) -> T) -> Option<T> {
        let mut cell = self.0[qpn.index() / CHUNK].get()?[qpn.index() % CHUNK].0.lock();
        cell.as_deref_mut().filter(|live| live.qp.qpn() == qpn).map(work)
    }

    pub fn for_each(&self, mut work: impl FnMut(&mut Live)) {
        for cell in self.0.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter()) {
            cell.0.lock().as_deref_mut().map(&mut work);
        }
    }
}
