//! What the program hears from other processes without RDMA, as the preloaded object reports it.
//!
//! The calls that it reports may come from a signal handler, so nothing on their way allocates or waits.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::FileType;

/// `preload` has the same struct.
#[repr(C)]
struct Observer {
    before: extern "C" fn(c_int) -> bool,
    after: extern "C" fn(),
}

static OBSERVER: Observer = Observer { before, after };
static COUNT: AtomicU64 = AtomicU64::new(0);
static BEFORE_INPUT: OnceLock<fn()> = OnceLock::new();
/// Unset without the preloaded object.
static HAS_STREAMS: OnceLock<&AtomicBool> = OnceLock::new();

/// Starts counting inputs, and has a thread call `before_input` before it asks for one.
pub fn observe(before_input: fn()) {
    type Observe = extern "C" fn(&'static Observer) -> &'static AtomicBool;

    BEFORE_INPUT.get_or_init(|| before_input);
    // SAFETY: the name is a C string, and the function of that name has this type.
    let observe = unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"softverbs_observe_input".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Observe>>(found)
    };
    observe.inspect(|observe| _ = HAS_STREAMS.set(observe(&OBSERVER)));
}

/// It rises before the program can act on an input.
pub fn count() -> u64 {
    COUNT.load(SeqCst)
}

/// Whether the program has a way to hear from another process that is not counted. This is slow.
pub fn may_go_uncounted() -> bool {
    HAS_STREAMS.get().is_none_or(|it| it.load(Relaxed)) || crate::memory::program_shares_memory()
}

extern "C" fn before(fd: c_int) -> bool {
    let counts = fd < 0 || !crate::fork::is_private(fd) && can_bring_news(fd);
    BEFORE_INPUT.get().filter(|_| counts).inspect(|before_input| before_input());
    counts
}

extern "C" fn after() {
    COUNT.fetch_add(1, SeqCst);
}

/// Filling a buffer from a file or from `/dev/urandom` says nothing of a peer.
fn can_bring_news(fd: c_int) -> bool {
    // SAFETY: the program is about to use this number, and asking about a closed one is harmless.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) });
    status.is_ok_and(|status| {
        use FileType::{BlockDevice, CharacterDevice, RegularFile};
        ![RegularFile, CharacterDevice, BlockDevice]
            .contains(&FileType::from_raw_mode(status.st_mode))
    })
}
