//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use crate::{Completion, Cqe, Error, Occupancy, Status, limits};

/// Which completion raises the next notification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    Solicited,
    Any,
}

/// A work queue's place at a CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WqId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Quietly,
    /// The CQ was armed, and its channel is owed an event.
    Notify,
    /// The completion did not fit, and the CQ is broken from now on.
    Overrun,
    /// The CQ was broken already.
    Lost,
}

struct Entry {
    completion: Completion,
    wq: WqId,
    frees: u32,
    timestamp: u64,
}

/// A work queue that completes into the CQ.
struct Member {
    /// `None` once it has gone.
    queue: Option<Arc<Occupancy>>,
    /// Its completions that are still to be polled, and the slots that they free.
    waiting: u32,
    frees: u32,
    /// Its oldest entries, which polls skip.
    purged: u32,
}

#[derive(Default)]
pub struct CompletionQueue {
    entries: VecDeque<Entry>,
    /// Removing a queue's entries at once would make destroying many QPs take quadratic time.
    purged: usize,
    capacity: u32,
    /// The slots of all its work queues.
    slots: u64,
    work_queues: Slab<Member>,
    armed: Option<Arm>,
    broken: bool,
    /// Read for each completion, if the application wants timestamps.
    pub clock: Option<fn() -> u64>,
    /// A completion that does not fit then replaces the oldest.
    pub ignores_overrun: bool,
}

impl Member {
    #[inline(always)]
    fn free(&self, slots: u32) {
        self.queue.iter().for_each(|queue| queue.free(slots));
    }
}

impl CompletionQueue {
    pub fn new(wanted: u32) -> Result<Self, Error> {
        let mut queue = Self::default();
        queue.resize(wanted)?;
        Ok(queue)
    }

    pub fn resize(&mut self, wanted: u32) -> Result<(), Error> {
        Error::check_limit("cqe", wanted, 1, limits::MAX_CQE)?;
        self.compact();
        let (capacity, waiting) = ((wanted + 1).next_power_of_two() - 1, self.entries.len());
        if waiting > wanted as usize {
            return Err(Error::SmallerThanContent { wanted, waiting });
        }
        self.entries.try_reserve_exact(capacity as usize - waiting)?;
        self.entries.shrink_to(capacity as usize);
        self.capacity = capacity;
        Ok(())
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.entries.len() - self.purged
    }

    pub fn armed(&self) -> Option<Arm> {
        self.armed
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Whether its work queues could have more completions than it holds.
    pub fn can_overrun(&self) -> bool {
        self.slots > self.capacity.into()
    }

    pub fn has_work_queues(&self) -> bool {
        self.work_queues.iter().any(|(_, member)| member.queue.is_some())
    }

    pub fn attach(&mut self, queue: Arc<Occupancy>) -> Result<WqId, Error> {
        let members = self.work_queues.len();
        if members == self.work_queues.capacity() {
            // A slab that cannot double ends the process.
            let mut trial = Vec::<Option<Member>>::new();
            trial.try_reserve_exact(2 * members)?;
            std::hint::black_box(trial);
        }
        self.slots += u64::from(queue.capacity);
        let member = Member { queue: Some(queue), waiting: 0, frees: 0, purged: 0 };
        Ok(WqId(self.work_queues.insert(member) as u32))
    }

    /// Removes a work queue's unpolled completions, as RESET and destroy do on a NIC, and counts them.
    pub fn purge(&mut self, wq: WqId) -> u32 {
        let member = &mut self.work_queues[wq.0 as usize];
        let (count, frees) =
            (std::mem::take(&mut member.waiting), std::mem::take(&mut member.frees));
        member.free(frees);
        member.purged += count;
        self.purged += count as usize;
        count
    }

    pub fn detach(&mut self, wq: WqId) {
        self.purge(wq);
        let queue = self.work_queues[wq.0 as usize].queue.take();
        self.slots -= queue.map_or(0, |queue| u64::from(queue.capacity));
        self.remove_if_gone(wq);
    }

    fn remove_if_gone(&mut self, wq: WqId) {
        if let Member { queue: None, purged: 0, .. } = self.work_queues[wq.0 as usize] {
            self.work_queues.remove(wq.0 as usize);
        }
    }

    /// For the oldest entry that a work queue has left.
    #[cold]
    fn forget_if_purged(&mut self, wq: WqId) -> bool {
        let member = &mut self.work_queues[wq.0 as usize];
        let Some(left) = member.purged.checked_sub(1) else { return false };
        (member.purged, self.purged) = (left, self.purged - 1);
        self.remove_if_gone(wq);
        true
    }

    /// Removes the purged entries, and returns whether there were any.
    fn compact(&mut self) -> bool {
        let has_any = self.purged > 0;
        if has_any {
            let mut entries = std::mem::take(&mut self.entries);
            entries.retain(|entry| !self.forget_if_purged(entry.wq));
            self.entries = entries;
        }
        has_any
    }

    /// A wider request replaces a narrower one, but not the reverse.
    pub fn arm(&mut self, arm: Arm) {
        self.armed = self.armed.max(Some(arm));
    }

    #[inline(always)]
    pub fn push(&mut self, wq: WqId, cqe: &Cqe) -> Pushed {
        if self.broken || self.entries.len() == self.capacity as usize && !self.make_room() {
            self.work_queues[wq.0 as usize].free(cqe.frees);
            let was_broken = std::mem::replace(&mut self.broken, true);
            return if was_broken { Pushed::Lost } else { Pushed::Overrun };
        }
        let Cqe { completion, solicited, frees, .. } = *cqe;
        let member = &mut self.work_queues[wq.0 as usize];
        (member.waiting, member.frees) = (member.waiting + 1, member.frees.wrapping_add(frees));
        let timestamp = self.clock.map_or(0, |now| now());
        self.entries.push_back(Entry { completion, wq, frees, timestamp });
        let urgent = solicited || completion.status != Status::Success;
        match self.armed.take_if(|arm| urgent || *arm == Arm::Any) {
            Some(_) => Pushed::Notify,
            None => Pushed::Quietly,
        }
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        self.compact() || self.ignores_overrun && self.pop().is_some()
    }

    /// The oldest completion, and its timestamp.
    pub fn pop(&mut self) -> Option<(Completion, u64)> {
        self.pop_with(|completion, timestamp| (*completion, timestamp))
    }

    /// The same, for a reader that needs only some of the fields.
    #[inline(always)]
    pub fn pop_with<T>(&mut self, read: impl FnOnce(&Completion, u64) -> T) -> Option<T> {
        while self.purged > 0 && self.forget_if_purged(self.entries.front()?.wq) {
            self.entries.pop_front();
        }
        let entry = self.entries.front()?;
        let member = &mut self.work_queues[entry.wq.0 as usize];
        (member.waiting, member.frees) =
            (member.waiting - 1, member.frees.wrapping_sub(entry.frees));
        member.free(entry.frees);
        let result = read(&entry.completion, entry.timestamp);
        match self.entries.len() {
            // Starts again at the front, so that a large CQ stays in a few cache lines.
            1 => self.entries.clear(),
            _ => _ = self.entries.pop_front(),
        }
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use wire::Qpn;

    use super::*;
    use crate::{Opcode, Side};

    fn cqe(status: Status, solicited: bool) -> Cqe {
        let completion = Completion::bare(1, Qpn::new(2), status, Opcode::Receive);
        Cqe { completion, side: Side::Receive, solicited, frees: 1 }
    }

    #[test]
    fn arming_gives_one_notification() {
        let mut cq = CompletionQueue::new(8).unwrap();
        let wq = cq.attach(Arc::default()).unwrap();
        let plain = cqe(Status::Success, false);
        for urgent in [cqe(Status::Success, true), cqe(Status::Flushed, false)] {
            cq.arm(Arm::Solicited);
            assert_eq!(cq.push(wq, &plain), Pushed::Quietly);
            assert_eq!(cq.push(wq, &urgent), Pushed::Notify);
            assert_eq!(cq.push(wq, &urgent), Pushed::Quietly);
        }
        cq.arm(Arm::Any);
        cq.arm(Arm::Solicited);
        assert_eq!(cq.push(wq, &plain), Pushed::Notify);
    }

    #[test]
    fn purged_completions_are_never_polled_and_take_no_room() {
        let mut cq = CompletionQueue::new(3).unwrap();
        let [gone, reset] = [(); 2].map(|()| cq.attach(Arc::default()).unwrap());
        let [old, new] = [Status::Flushed, Status::Success].map(|status| cqe(status, false));
        for pushes_after in [1, 3] {
            let gone = if pushes_after == 1 { gone } else { cq.attach(Arc::default()).unwrap() };
            [gone, reset].into_iter().for_each(|wq| _ = cq.push(wq, &old));
            cq.detach(gone);
            cq.purge(reset);
            (0..pushes_after).for_each(|_| assert_eq!(cq.push(reset, &new), Pushed::Quietly));
            assert_eq!(cq.waiting(), pushes_after);
            let polled: Vec<_> = std::iter::from_fn(|| cq.pop()).map(|(it, _)| it.status).collect();
            assert_eq!((polled, cq.work_queues.len()), (vec![Status::Success; pushes_after], 1));
        }
    }

    #[test]
    fn an_overrun_breaks_the_queue_for_good() {
        let mut cq = CompletionQueue::new(2).unwrap();
        let (wq, plain) = (cq.attach(Arc::default()).unwrap(), cqe(Status::Success, false));
        let pushed = [(); 4].map(|()| cq.push(wq, &plain));
        assert_eq!(pushed, [Pushed::Quietly, Pushed::Quietly, Pushed::Quietly, Pushed::Overrun]);
        assert!(cq.pop().is_some());
        assert_eq!(cq.push(wq, &plain), Pushed::Lost);
    }
}
