//! Knowing which threads are in the middle of a copy, so that taking memory away can wait for them.
//!
//! A thread announces an [`Access`], checks that its key is still good, and copies. Whoever takes
//! the memory away marks the key and calls [`wait_for_accesses`]. Either the check sees the mark, or
//! the wait sees the access. The wait is safe inside `free`, because it never allocates. That
//! rules out thread-locals, which the loader may allocate on their first use after a `dlopen`.

mod count;

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{self, AtomicPtr, AtomicU64, AtomicUsize};

use once_cell::race::OnceRef;

use self::count::Counted;
use crate::arch::this_thread;
use crate::barrier;
use crate::lock::Backoff;

/// One thread's entry in a list that only grows. A new thread takes that of one which has ended.
#[repr(align(64))]
struct Entry {
    /// Odd during an access, and higher after each. Only its thread writes it.
    count: AtomicU64,
    /// 0 while it is free.
    thread: AtomicUsize,
    next: OnceRef<'static, Entry>,
}

static FIRST: Entry = Entry::new();
static NOBODY: Entry = Entry::new();
/// By a few bits of the thread's address.
static RECENT: [AtomicPtr<Entry>; 128] =
    [const { AtomicPtr::new((&raw const NOBODY).cast_mut()) }; _];

thread_local! {
    static OWN: Cell<Option<&'static Entry>> = const { Cell::new(None) };
    static AT_THREAD_EXIT: GiveBack = const { GiveBack };
}

impl Entry {
    const fn new() -> Self {
        Self { count: AtomicU64::new(0), thread: AtomicUsize::new(0), next: OnceRef::new() }
    }

    /// A thread-local costs a call in a shared library, so most threads find theirs in [`RECENT`].
    #[inline(always)]
    fn own() -> &'static Self {
        let me = this_thread();
        let place = &RECENT[(me >> 12) % RECENT.len()];
        // SAFETY: only entries are stored there, and none is ever freed.
        let entry = unsafe { &*place.load(Acquire) };
        if entry.thread.load(Relaxed) == me { entry } else { Self::look_up(place, entry) }
    }

    /// If this were inlined, the compiler would move that call out of its caller's loops, to their start.
    #[cold]
    #[inline(never)]
    fn look_up(place: &AtomicPtr<Self>, present: &Self) -> &'static Self {
        let own = OWN.get().unwrap_or_else(Self::take);
        // Two threads that took the place from each other would share its cache line with all others.
        if present.thread.load(Relaxed) == 0 {
            place.store(std::ptr::from_ref(own).cast_mut(), Release);
        }
        own
    }

    #[cold]
    fn take() -> &'static Self {
        super::recovery::unblock_faults();
        let mut entry = &FIRST;
        while entry.thread.compare_exchange(0, this_thread(), Acquire, Relaxed).is_err() {
            entry = entry.next.get_or_init(|| Box::leak(Box::new(Self::new())));
        }
        // A waiter that has missed our entry must be sure that we see its stores.
        atomic::fence(atomic::Ordering::SeqCst);
        // A thread that calls us from a later destructor of its own keeps the entry for good.
        let _ = AT_THREAD_EXIT.try_with(|_| ());
        OWN.set(Some(entry));
        entry
    }

    fn of_other_threads() -> impl Iterator<Item = &'static Self> {
        let all = std::iter::successors(Some(&FIRST), |entry| entry.next.get());
        all.filter(|entry| entry.thread.load(Relaxed) != this_thread())
    }
}

struct GiveBack;

impl Drop for GiveBack {
    fn drop(&mut self) {
        OWN.take().inspect(|entry| entry.thread.store(0, Release));
    }
}

/// While this lives, the thread must not allocate, block or take a lock whose holder might.
/// Accesses may nest.
pub struct Access {
    _count: Counted<'static>,
    /// Keeps it on its thread.
    _thread: PhantomData<*const ()>,
}

impl Access {
    #[inline(always)]
    pub fn begin() -> Self {
        Self { _count: Counted::begin(&Entry::own().count), _thread: PhantomData }
    }
}

/// Returns once every access that may have missed this thread's stores so far has ended.
pub fn wait_for_accesses() {
    count::wait_for(|| {
        Entry::of_other_threads().filter(|it| it.thread.load(Acquire) != 0).map(|it| &it.count)
    });
}

/// For a forked child, which has only the thread that forked.
pub(crate) fn forget_other_threads() {
    for entry in Entry::of_other_threads() {
        entry.count.store(0, Relaxed);
        entry.thread.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn nothing_is_written_after_the_wait_by_a_thread_that_checked_before_it() {
        barrier::enable();
        for _ in 0..200 {
            let (allowed, word) = (AtomicBool::new(true), AtomicU64::new(0));
            let write_if_allowed = || {
                let _outer = Access::begin();
                drop(Access::begin());
                allowed.load(Relaxed) && {
                    std::thread::yield_now();
                    word.store(1, Relaxed);
                    true
                }
            };
            std::thread::scope(|scope| {
                scope.spawn(|| while write_if_allowed() {});
                while word.load(Relaxed) == 0 {
                    std::thread::yield_now();
                }
                allowed.store(false, Relaxed);
                wait_for_accesses();
                word.store(0, Relaxed);
            });
            assert_eq!(word.load(Relaxed), 0);
        }
    }
}
