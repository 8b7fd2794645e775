//! What work queues are made of.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, Sge};

/// A ring with a fixed-size row for each request. Its memory is reserved all at once, by the first
/// request that needs it, and only touched when used.
pub(crate) struct Rows<T> {
    cells: Vec<T>,
    width: usize,
    mask: usize,
}

impl<T: Clone + Default> Rows<T> {
    pub fn new(rows: u32, width: u32) -> Self {
        Self {
            cells: Vec::new(),
            width: width as usize,
            mask: rows.next_power_of_two() as usize - 1,
        }
    }

    #[inline(always)]
    pub fn is_reserved(&self) -> bool {
        self.cells.capacity() > 0
    }

    /// Call it before writing a row.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<&mut Self, Error> {
        if !self.is_reserved() {
            self.cells.try_reserve_exact((self.mask + 1) * self.width)?;
        }
        Ok(self)
    }

    /// The first `len` cells of a row that has been written.
    #[inline]
    pub fn get(&self, row: u64, len: usize) -> &[T] {
        let start = (row as usize & self.mask) * self.width;
        &self.cells[start..start + len]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, row: u64, len: usize) -> &mut [T] {
        let start = (row as usize & self.mask) * self.width;
        if self.cells.len() < start + len {
            self.touch(start + len);
        }
        &mut self.cells[start..start + len]
    }

    #[cold]
    fn touch(&mut self, cells: usize) {
        self.cells.resize(cells, T::default());
    }
}

/// [`Rows`] of one cell, which are reserved from the start.
pub(crate) struct Cells<T>(Rows<T>);

impl<T: Clone + Default> Cells<T> {
    pub fn new(rows: u32) -> Result<Self, Error> {
        let mut cells = Rows::new(rows, 1);
        cells.reserve()?;
        Ok(Self(cells))
    }

    #[inline(always)]
    pub fn get(&self, row: u64) -> &T {
        &self.0.cells[row as usize & self.0.mask]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, row: u64) -> &mut T {
        let index = row as usize & self.0.mask;
        if self.0.cells.len() <= index {
            self.0.touch(index + 1);
        }
        &mut self.0.cells[index]
    }
}

impl Rows<Sge> {
    pub fn set(&mut self, row: u64, sges: &[Sge]) -> Result<(), Error> {
        self.reserve().map(|rows| rows.get_mut(row, sges.len()).copy_from_slice(sges))
    }
}

/// Counts the slots of a work queue that have been freed. As on a NIC, that happens when a
/// completion is polled, so the queue shares this with its CQs.
#[derive(Debug, Default)]
pub struct Occupancy {
    freed: AtomicU32,
    /// An SRQ has many CQs. Any other queue has one, whose owner frees slots one call at a time.
    shared: bool,
    /// The size that the queue was made with.
    pub(crate) capacity: u32,
}

impl Occupancy {
    /// Whether a polled completion has freed the slot that `QueuePair::newest_slot` named.
    pub fn has_freed(&self, slot: u32) -> bool {
        self.freed.load(Relaxed).wrapping_sub(slot) as i32 >= 0
    }

    #[inline]
    pub(crate) fn free(&self, slots: u32) {
        if self.shared {
            self.freed.fetch_add(slots, Relaxed);
        } else {
            self.freed.store(self.freed.load(Relaxed).wrapping_add(slots), Relaxed);
        }
    }
}

/// The queue's own side of its [`Occupancy`].
pub(crate) struct Slots {
    pub capacity: u32,
    pub occupancy: Arc<Occupancy>,
    /// Slots that were freed without a completion.
    discarded: u32,
}

impl Slots {
    pub fn new(capacity: u32, shared: bool) -> Self {
        Self {
            capacity,
            occupancy: Arc::new(Occupancy { freed: 0.into(), shared, capacity }),
            discarded: 0,
        }
    }

    pub fn discard(&mut self, slots: u32) {
        self.discarded = self.discarded.wrapping_add(slots);
    }

    /// How many slots completions will have freed once all the `posted` requests have had theirs.
    #[inline]
    pub fn to_be_freed(&self, posted: u64) -> u32 {
        (posted as u32).wrapping_sub(self.discarded)
    }

    #[inline]
    pub fn taken(&self, posted: u64) -> u32 {
        self.to_be_freed(posted).wrapping_sub(self.occupancy.freed.load(Relaxed))
    }

    /// Whether `count` more requests fit beside the `posted` ones so far.
    #[inline]
    pub fn have_room(&self, posted: u64, count: u32) -> bool {
        u64::from(self.taken(posted)) + u64::from(count) <= self.capacity.into()
    }

    /// Why they do not, with so many requests `unfinished`.
    #[cold]
    pub fn lack(&self, count: u32, unfinished: u64) -> Error {
        match self.capacity {
            capacity if count > capacity => Error::QueueTooSmall { count, capacity },
            capacity => Error::QueueFull { capacity, unfinished: unfinished as u32 },
        }
    }
}
