//! The data path's lock.

mod backoff;
mod biased;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{self, AtomicUsize};

pub use self::backoff::Backoff;
pub(crate) use self::backoff::nap;
pub use self::biased::{Guard, Lock};
use crate::arch::this_thread;
use crate::barrier;

/// Taking a lock so often in a row makes up for the barrier that ends a thread's privilege.
const EARNS_PRIVILEGE: u16 = 512;

/// The thread that never becomes a favourite.
static UNFAVOURED: AtomicUsize = AtomicUsize::new(0);

/// Keeps the calling thread from becoming a favourite in place of the application's.
pub fn never_favour_this_thread() {
    UNFAVOURED.store(this_thread(), Relaxed);
}

fn may_be_favoured(thread: usize) -> bool {
    thread != UNFAVOURED.load(Relaxed)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_privileged_thread_and_its_visitors_exclude_each_other() {
        barrier::enable();
        assert!(barrier::is_enabled(), "the kernel refuses membarrier");
        let (lock, done) = (Lock::new(0_u64), AtomicBool::new(false));
        let add = || {
            let mut count = lock.lock();
            *count = std::hint::black_box(*count) + 1;
        };
        let (mut own, mut visits) = (0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while visits < 300 {
                    if lock.privileged.load(Relaxed) != 0 {
                        add();
                        visits += 1;
                    }
                }
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                add();
                own += 1;
            }
        });
        assert_eq!(*lock.lock(), own + visits);
        (0..=EARNS_PRIVILEGE).for_each(|_| add());
        let _held = lock.lock();
        assert!(lock.try_lock().is_none());
    }

    #[test]
    fn a_long_waiter_goes_before_a_thread_that_comes_back() {
        let lock = Lock::new(0);
        std::thread::scope(|scope| {
            let held = lock.lock();
            scope.spawn(|| *lock.lock() += 1);
            while !lock.has_long_waiter.load(Relaxed) {
                std::thread::yield_now();
            }
            drop(held);
            assert!(lock.try_lock().is_none_or(|count| *count == 1));
        });
    }

    #[test]
    fn no_update_is_lost() {
        let lock = Lock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *lock.lock() += 1));
            }
        });
        let held = lock.lock();
        assert_eq!(*held, 200_000);
        assert!(lock.try_lock().is_none());
    }
}
