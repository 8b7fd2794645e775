//! Counters that outlive their process, however it ends.
//!
//! Each QP keeps its counts in a cell of the record file. Such a cell is never freed: the device's next
//! QP goes on counting in it. So a device's totals are always the sum of its cells.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use os::mapping::View;

use super::cell::{self, Content};
use super::{DeviceKey, Record, RecordFile};
use crate::stats::{Counter, Counters, Totals};

/// The words of the cell that follow [`cell::COUNTERS`].
const DEVICE: usize = 1;
const FIRST_COUNTER: usize = 2;

pub(super) type Words = View<{ cell::WORDS }>;

/// Where one QP's counts go.
pub struct CounterCell {
    words: Words,
    /// What earlier QPs have left in the cell.
    earlier: Counters,
    device: DeviceKey,
    record_file: Arc<RecordFile>,
}

impl CounterCell {
    pub fn new(record_file: &Arc<RecordFile>, device: &str) -> io::Result<Self> {
        let device = record_file.device(device)?;
        let words = record_file.lend_counter_cell(device, |words| {
            words.iter().for_each(|word| word.store(0, Relaxed));
            words[DEVICE].store(device.0.into(), Relaxed);
            words[0].store(cell::COUNTERS, Release);
        })?;
        let earlier = counters(|at| words.words()[at].load(Relaxed));
        Ok(Self { words, earlier, device, record_file: record_file.clone() })
    }

    /// Notes this QP's total so far, with one plain store.
    #[inline(always)]
    pub fn set(&self, counter: Counter, count: u64) {
        let word = &self.words.words()[FIRST_COUNTER + counter as usize];
        word.store(self.earlier[counter].wrapping_add(count), Relaxed);
    }
}

impl Drop for CounterCell {
    fn drop(&mut self) {
        self.record_file.return_counter_cell(self.device, &self.words);
    }
}

fn counters(word: impl Fn(usize) -> u64) -> Counters {
    let mut counters = Counters::default();
    for (counter, _) in Counter::ALL {
        counters[counter] = word(FIRST_COUNTER + counter as usize);
    }
    counters
}

/// Adds the counts of all the QPs that the writer of `record_file` has had.
pub fn add_counters(record_file: impl AsFd, totals: &mut Totals) -> io::Result<()> {
    cell::for_each(&record_file, |_, bytes| {
        if cell::word(bytes, 0) == cell::COUNTERS {
            let name = cell::read(&record_file, cell::word(bytes, DEVICE) as u32, 1)?;
            if let Some(Content::Whole(Record::Device(name))) = name.first().map(cell::decode) {
                *totals.entry(name).or_default() += counters(|at| cell::word(bytes, at));
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Name;
    use crate::records::Snapshot;

    #[test]
    fn counts_outlast_their_qps_whose_cells_are_used_again() {
        let record_file = RecordFile::new().unwrap();
        let _standing =
            CounterCell::new(&record_file, "a").inspect(|it| it.set(Counter::Sends, 5)).unwrap();
        let size = || rustix::fs::fstat(&record_file).unwrap().st_size;
        let before = size();
        for device in ["a", "b"].repeat(5000) {
            let counter_cell = CounterCell::new(&record_file, device).unwrap();
            (1..=2).for_each(|count| counter_cell.set(Counter::Sends, count));
        }
        let mut totals = Totals::new();
        add_counters(&record_file, &mut totals).unwrap();
        let sends = ["a", "b"].map(|device| totals[&Name::from(device)][Counter::Sends]);
        assert_eq!((sends, size()), ([10_005, 10_000], before));
        assert_eq!(Snapshot::take(&record_file).unwrap().unreadable, 0);
    }
}
