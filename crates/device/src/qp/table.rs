//! Finds a QP by its number, with no lock but the QP's own.

use std::sync::{Arc, OnceLock};

use os::lock::{Guard, Lock};
use progress::Work;
use wire::Qpn;

use super::QpInner;
use crate::link::{InRoute, Links, LockedQp, Qps, Then};

/// Threads that work on neighbouring QPs do not share a cache line.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Cell(Lock<Option<Box<QpInner>>>);

impl Cell {
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Option<Box<QpInner>>> {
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
    pub fn with<T>(&self, qpn: Qpn, work: impl FnOnce(&mut QpInner) -> T) -> Option<T> {
        let mut cell = self.0[qpn.index() / CHUNK].get()?[qpn.index() % CHUNK].lock();
        match cell.as_deref_mut() {
            Some(inner) if inner.qp.qpn() == qpn => Some(work(inner)),
            _ => None,
        }
    }

    pub fn for_each(&self, mut work: impl FnMut(&mut QpInner)) {
        for cell in self.0.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter()) {
            cell.lock().as_deref_mut().map(&mut work);
        }
    }
}

/// The table as a link sees it.
pub(crate) struct Dispatcher<'a> {
    pub table: &'a QpTable,
    pub links: &'a Links,
}

impl<C: InRoute> Qps<C> for Dispatcher<'_> {
    #[inline(always)]
    fn with(&self, qpn: Qpn, work: impl FnOnce(LockedQp<'_, C>) -> Then) -> Option<Work> {
        self.table.with(
            qpn,
            #[inline(always)]
            |inner| inner.lend(self.links, work),
        )
    }

    fn for_each(&self, mut work: impl FnMut(LockedQp<'_, C>) -> Then) {
        self.table.for_each(|inner| _ = inner.lend(self.links, &mut work));
    }
}
