//! The biased lock, and the wait for accesses, under every interleaving that loom finds. loom reports
//! any two uses of a cell that nothing orders.

#[path = "../../src/lock/biased.rs"]
mod biased;
#[path = "../../src/memory/access/count.rs"]
mod count;
mod stand_ins;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::atomic::{self, AtomicBool, AtomicU64};
use loom::thread;

use self::biased::Lock;
use self::count::Counted;
use self::stand_ins::{Backoff, barrier, explore};

const EARNS_PRIVILEGE: u16 = 1;

fn this_thread() -> usize {
    let name = format!("{:?}", thread::current().id());
    name.bytes().map(usize::from).sum()
}

fn may_be_favoured(_: usize) -> bool {
    true
}

struct Memory(UnsafeCell<u32>);

// SAFETY: loom ends the test if two threads' uses are not ordered.
unsafe impl Sync for Memory {}

impl Memory {
    fn add_one(&self) -> u32 {
        // SAFETY: as above.
        self.0.with_mut(|word| unsafe { word.replace(*word + 1) + 1 })
    }
}

#[test]
fn a_privileged_thread_and_a_visitor_exclude_each_other() {
    explore(|| {
        let lock = Arc::new(Lock::new(Memory(UnsafeCell::new(0))));
        // The first takes it as anybody does, and the second earns the privilege.
        (0..2).for_each(|_| drop(lock.lock()));
        assert_eq!(lock.privileged.load(Relaxed), this_thread());
        let theirs = lock.clone();
        let visitor = thread::spawn(move || theirs.try_lock().map_or(0, |it| it.add_one()));
        lock.lock().add_one();
        lock.lock().add_one();
        let visits = u32::from(visitor.join().unwrap() > 0);
        assert_eq!(lock.lock().add_one(), 3 + visits);
    });
}

#[test]
fn no_access_outlasts_the_revocation_of_its_key() {
    explore(|| {
        let shared =
            Arc::new((AtomicU64::new(0), AtomicBool::new(true), Memory(UnsafeCell::new(0))));
        let theirs = shared.clone();
        let copier = thread::spawn(move || {
            let (count, key_is_good, memory) = &*theirs;
            for _ in 0..2 {
                let _access = Counted::begin(count);
                drop(Counted::begin(count));
                if key_is_good.load(Relaxed) {
                    memory.add_one();
                }
            }
        });
        let (count, key_is_good, memory) = &*shared;
        key_is_good.store(false, Relaxed);
        count::wait_for(|| [count].into_iter());
        memory.add_one();
        copier.join().unwrap();
    });
}
