//! What the program hears from other processes without RDMA, as the preloaded object reports it.
//!
//! The calls that it reports may come from a signal handler, so nothing on their way allocates or waits.

use std::ffi::{c_int, c_void};
use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::race::{OnceBox, OnceRef};
use rustix::fs::FileType;
use rustix::time::{ClockId, Timespec, clock_gettime};

/// `preload` has the same struct.
#[repr(C)]
struct Observer {
    before: extern "C" fn(c_int) -> bool,
    after: extern "C" fn(c_int, bool),
}

/// In place of a descriptor: a call on a path or a process. Other negative numbers mean any source.
const BY_NAME: c_int = -2;

static OBSERVER: Observer = Observer { before, after };
static HEARD: AtomicU64 = AtomicU64::new(0);
static ASKED: AtomicU64 = AtomicU64::new(0);
/// By the clock that the kernel stamps files with.
static OBSERVED_SINCE: OnceBox<Timespec> = OnceBox::new();
static HANDLED_SIGNALS: OnceRef<AtomicU64> = OnceRef::new();
static BEFORE_INPUT: OnceBox<fn()> = OnceBox::new();

unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_iter_begin() -> *mut libc::FILE;
    fn _IO_iter_next(stream: *mut libc::FILE) -> *mut libc::FILE;
    fn __freading(stream: *mut libc::FILE) -> c_int;
    fn __fbufsize(stream: *mut libc::FILE) -> usize;
}

/// Starts counting inputs, and has a thread call `before_input` before it asks for one. Returns
/// false without the preloaded object.
pub fn observe(before_input: fn()) -> bool {
    type Observe = extern "C" fn(&'static Observer) -> &'static AtomicU64;

    OBSERVED_SINCE.get_or_init(|| Box::new(clock_gettime(ClockId::RealtimeCoarse)));
    BEFORE_INPUT.get_or_init(|| Box::new(before_input));
    // SAFETY: the name is a C string, and the function of that name has this type.
    let observe = unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"softverbs_observe_input".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Observe>>(found)
    };
    observe.map(|observe| HANDLED_SIGNALS.get_or_init(|| observe(&OBSERVER))).is_some()
}

/// Each count rises before the program can act on the input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Inputs {
    pub heard: u64,
    /// Calls on paths and processes, which bring news only now and then.
    pub asked: u64,
}

pub fn count() -> Inputs {
    Inputs { heard: HEARD.load(SeqCst), asked: ASKED.load(SeqCst) }
}

/// Whether the program has a way to hear from another process that is not counted. This is slow.
pub fn may_go_uncounted() -> bool {
    reads_news_with_stdio()
        || handles_messages_by_signal()
        || crate::memory::program_shares_memory()
}

/// libc fills a stream by calls that no wrapper sees. A stream gets its buffer when it is first used.
fn reads_news_with_stdio() -> bool {
    // SAFETY: while the list of streams is locked, none of them is freed. It ends with null.
    unsafe {
        _IO_list_lock();
        let present = |stream: *mut libc::FILE| (!stream.is_null()).then_some(stream);
        let reads_news =
            std::iter::successors(present(_IO_iter_begin()), |it| present(_IO_iter_next(*it)))
                .filter(|stream| __freading(*stream) != 0 && __fbufsize(*stream) > 0)
                .map(|stream| libc::fileno(stream))
                .any(|fd| fd >= 0 && can_bring_news(fd));
        _IO_list_unlock();
        reads_news
    }
}

/// Go has a handler for every signal, and also makes its system calls without libc.
fn handles_messages_by_signal() -> bool {
    let handled = HANDLED_SIGNALS.get().map_or(0, |set| set.load(SeqCst));
    let usual = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGCHLD, libc::SIGIO];
    let mut signals = usual.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    signals.any(|signal| handled >> (signal - 1) & 1 != 0)
}

extern "C" fn before(fd: c_int) -> bool {
    let counts = fd < 0 || !crate::fork::is_private(fd) && can_bring_news(fd);
    BEFORE_INPUT.get().filter(|_| counts).inspect(|before_input| before_input());
    counts
}

extern "C" fn after(fd: c_int, counted_before: bool) {
    // A file may have changed during the call. The program has not acted on that yet.
    if counted_before || before(fd) {
        let count = if fd == BY_NAME { &ASKED } else { &HEARD };
        count.fetch_add(1, SeqCst);
    }
}

/// Filling a buffer from an old file or from `/dev/urandom` says nothing of a peer.
fn can_bring_news(fd: c_int) -> bool {
    // SAFETY: the program is using this number, and asking about a closed one is harmless.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    rustix::fs::fstat(fd).is_ok_and(|status| match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => {
            let changed = Timespec { tv_sec: status.st_ctime, tv_nsec: status.st_ctime_nsec as _ };
            OBSERVED_SINCE.get().is_some_and(|since| changed >= *since)
        }
        FileType::BlockDevice => false,
        FileType::CharacterDevice => fd.is_terminal(),
        _ => true,
    })
}
