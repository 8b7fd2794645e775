//! Which pages of one region are still those that were registered.

use std::ops::Range;

use os::memory::unmapping::{Change, ChangeId};
use os::memory::{FileHold, SharedPages};
use queue::{Key, Loss};

/// Only [`Self::new`] allocates.
pub(super) struct Pages {
    pub key: Key,
    pub range: Range<u64>,
    shared: Vec<SharedPages>,
    /// For each of those, from when it first loses a page.
    holds: Vec<Option<FileHold>>,
    /// A bit for each page.
    lost: Vec<u64>,
    lost_count: u64,
    latest_loss: Loss,
    /// The change that has taken all the lost pages, if there was only one.
    only_change: Option<ChangeId>,
}

/// Matches no later mapping.
const NO_FILE: u64 = u64::MAX;

fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

pub(super) fn page_start(address: u64) -> u64 {
    address - address % page_size()
}

impl Pages {
    pub fn new(
        key: Key,
        bytes: Range<u64>,
        shared: Vec<SharedPages>,
    ) -> Result<Self, queue::Error> {
        let range = page_start(bytes.start)..page_start(bytes.end - 1).saturating_add(page_size());
        let words = (range.end - range.start).div_ceil(64 * page_size()) as usize;
        // `vec!` leaves a large bitmap untouched until it is needed, but cannot fail cleanly.
        Vec::<u64>::new().try_reserve_exact(words)?;
        let (lost, latest_loss) = (vec![0; words], Loss::Unmapped);
        let holds = shared.iter().map(|_| None).collect();
        Ok(Self { key, range, shared, holds, lost, lost_count: 0, latest_loss, only_change: None })
    }

    pub fn are_whole(&self) -> bool {
        self.lost_count == 0
    }

    /// What has happened, if any of `bytes` is on a lost page.
    pub fn loss_in(&self, bytes: Range<u64>) -> Option<Loss> {
        self.bits(bytes).any(|(word, mask)| self.lost[word] & mask != 0).then_some(self.latest_loss)
    }

    /// Returns whether any page has been lost that was not before.
    pub fn lose(&mut self, pages: &Range<u64>, change: Change, id: ChangeId) -> bool {
        if matches!(change, Change::Unmap | Change::Replace | Change::Move) {
            self.hold_files(pages);
        }
        let (before, mut next) = (self.lost_count, pages.start);
        for index in (0..self.shared.len()).filter(|_| change == Change::DiscardPrivate) {
            let kept = self.shared[index].range.clone();
            self.mark(next..kept.start.min(pages.end), true);
            next = next.max(kept.end);
        }
        self.mark(next..pages.end, true);
        if self.lost_count > before {
            self.only_change = (before == 0).then_some(id);
            self.latest_loss = match change {
                Change::Unmap => Loss::Unmapped,
                Change::Replace => Loss::Replaced,
                Change::Move => Loss::Moved,
                Change::DiscardPrivate | Change::Discard => Loss::Discarded,
            };
        }
        if change == Change::Discard {
            // The file has new pages there, so mapping it again brings nothing back.
            let punched =
                |it: &&mut SharedPages| it.range.start < pages.end && pages.start < it.range.end;
            self.shared.iter_mut().filter(punched).for_each(|it| it.inode = NO_FILE);
        }
        self.lost_count > before
    }

    /// A file is known by its inode number, which ext4 gives to the next new file once this one goes.
    fn hold_files(&mut self, pages: &Range<u64>) {
        for (shared, hold) in self.shared.iter_mut().zip(&mut self.holds) {
            let start = shared.range.start.max(pages.start).max(self.range.start);
            let end = shared.range.end.min(pages.end).min(self.range.end);
            if start < end && hold.is_none() && shared.inode != NO_FILE {
                *hold = FileHold::new(start);
                shared.inode = if hold.is_some() { shared.inode } else { NO_FILE };
            }
        }
    }

    /// Where other changes have taken pages too, we no longer know which took which, and all stay lost.
    pub fn undo(&mut self, pages: &Range<u64>, id: ChangeId) {
        if self.only_change == Some(id) {
            self.mark(pages.clone(), false);
        }
    }

    pub fn regain(&mut self, mapped: &SharedPages) {
        for index in 0..self.shared.len() {
            self.mark(self.shared[index].in_common_with(mapped), false);
        }
    }

    fn mark(&mut self, bytes: Range<u64>, is_lost: bool) {
        for (word, mask) in self.bits(bytes) {
            let before = self.lost[word];
            self.lost[word] = if is_lost { before | mask } else { before & !mask };
            self.lost_count += u64::from(self.lost[word].count_ones());
            self.lost_count -= u64::from(before.count_ones());
        }
    }

    /// Each word of the bitmap that has pages of `bytes`, and their bits in it.
    fn bits(&self, bytes: Range<u64>) -> impl Iterator<Item = (usize, u64)> + use<> {
        let Range { start, end } = self.range;
        let [from, to] = [bytes.start, bytes.end].map(|address| address.clamp(start, end) - start);
        let (first, end) = (from / page_size(), to.div_ceil(page_size()));
        (first / 64..if from < to { end.div_ceil(64) } else { 0 }).map(move |word| {
            let (skipped, kept) = (first.saturating_sub(64 * word), (end - 64 * word).min(64));
            (word as usize, u64::MAX << skipped & u64::MAX >> (64 - kept))
        })
    }
}
