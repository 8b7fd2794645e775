//! What the lock-free code needs of the system, as loom can follow it.

/// `membarrier`, as operations on one word. Unlike fences, these order nothing unless the other side
/// does its part too.
pub mod barrier {
    use loom::sync::atomic::AtomicU8;
    use loom::sync::atomic::Ordering::AcqRel;

    loom::lazy_static! {
        static ref WORD: AtomicU8 = AtomicU8::new(0);
    }

    pub fn is_enabled() -> bool {
        true
    }

    pub fn light() {
        WORD.fetch_add(0, AcqRel);
    }

    #[allow(unused_imports, reason = "each crate's models use one of the two")]
    pub use self::{light as across_processes, light as across_threads};
}

#[derive(Default)]
pub struct Backoff(());

#[allow(dead_code, reason = "each crate's models use some of these")]
impl Backoff {
    pub fn pause(&mut self) {
        loom::thread::yield_now();
    }

    pub fn naps(&self) -> u32 {
        0
    }

    pub fn is_spinning(&self) -> bool {
        true
    }
}

pub fn explore(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        // Its first use would otherwise order two threads.
        barrier::light();
        test();
    });
}
