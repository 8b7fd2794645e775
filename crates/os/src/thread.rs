//! Threads: starting ours, and reaching into another process through one of its own.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem, ptr};

use crate::fork::Generation;

/// Starts a thread that takes none of the application's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: all-zero is a valid signal set, and the calls only fill the two sets.
    let previous = unsafe {
        let (mut blocked, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        // A fault that is blocked kills the process instead of running our handler.
        for signal in crate::memory::FAULTS {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut previous);
        previous
    };
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: `previous` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    thread
}

/// Whether more than one thread is not ours. This is slow.
pub fn program_has_several() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let names = threads.filter_map(|thread| std::fs::read(thread.path().join("comm")).ok());
    names.filter(|name| !name.starts_with(b"softverbs")).count() > 1
}

/// Has `exit` call `handler`.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this library is never unloaded, so the handler stays where it is.
    unsafe { libc::atexit(handler) };
}

/// Has `work` run when the calling thread ends, unless the whole process does. It takes the place
/// of any earlier work of this thread.
pub fn at_thread_exit(work: impl FnOnce() + 'static) {
    struct Pending(Cell<Option<Box<dyn FnOnce()>>>);
    impl Drop for Pending {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|work| work());
        }
    }
    thread_local!(static PENDING: Pending = const { Pending(Cell::new(None)) });

    let mut work = Some(work);
    let _ = PENDING.try_with(|pending| pending.0.set(work.take().map(|work| Box::new(work) as _)));
    // The thread is ending already.
    work.into_iter().for_each(|work| work());
}

/// Ends the process as libc does when its last thread ends. The program's exit handlers run on a
/// new thread, because they may make calls that the calling thread has to answer.
pub fn exit_as_last_thread() -> io::Result<()> {
    let exit = || {
        // SAFETY: all zeros is the empty set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()) };
        // SAFETY: no other thread of the program is left to be exiting too.
        unsafe { libc::exit(0) }
    };
    std::thread::Builder::new().spawn(exit).map(drop)
}

/// Has the preloaded object and rustix look up the libc functions that they call. That takes the
/// loader's lock, which our own thread must never wait for: a library's constructor holds it.
pub fn bind_late_symbols() {
    crate::clock::timestamp();
    rustix::param::page_size();
    // SAFETY: the name is a C string, and the function of that name takes and returns nothing.
    unsafe {
        let bind = libc::dlsym(libc::RTLD_DEFAULT, c"softverbs_bind_wrappers".as_ptr());
        mem::transmute::<*mut libc::c_void, Option<extern "C" fn()>>(bind).inspect(|bind| bind());
    }
}

/// For how long the calling thread has run, and how often it has slept. A simulated one has no such counts.
pub fn usage() -> Option<(Duration, u64)> {
    // SAFETY: all zeros is a valid value, which the call only fills.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        (libc::getrusage(libc::RUSAGE_THREAD, &mut usage), usage)
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    (status == 0 && crate::simulation::ask(|_| ()).is_none())
        .then(|| (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_nvcsw as u64))
}

/// While this lives, `pthread_cancel` does not unwind the thread through our frames.
pub struct NoCancel(c_int);

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

impl NoCancel {
    pub fn begin() -> Self {
        const DISABLE: c_int = 1;
        let mut previous = 0;
        // SAFETY: the call only writes `previous`.
        unsafe { pthread_setcancelstate(DISABLE, &mut previous) };
        Self(previous)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        // SAFETY: as above. Enabling deferred cancellation does not act on a pending request.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

/// A kernel thread id, as the pid namespace of whoever took it numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tid(pub u32);

/// A range of our own memory; laid out as `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct IoVec {
    pub address: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

impl Tid {
    /// The calling thread's id, without a system call after the first.
    pub fn current() -> Self {
        thread_local!(static KNOWN: Cell<Option<(Generation, Tid)>> = const { Cell::new(None) });
        match KNOWN.get() {
            Some((generation, tid)) if !generation.is_inherited() => tid,
            _ => {
                let tid = Self(rustix::thread::gettid().as_raw_pid() as u32);
                KNOWN.set(Some((Generation::current(), tid)));
                tid
            }
        }
    }

    /// Whether the kernel lets us copy both ways. It reads the word at `address`, and writes nothing.
    pub fn try_copies(self, address: u64) -> io::Result<()> {
        let word = AtomicU64::new(0);
        let local = [IoVec { address: crate::memory::address_of(&word), len: 8 }];
        // SAFETY: the destination is our own atomic word.
        unsafe { self.copy(Direction::Read, &local, &[address, 8].map(AtomicU64::new)) }?;
        // SAFETY: nothing is mapped at address 0. The kernel checks our rights before it sees that.
        match unsafe { self.copy(Direction::Write, &local, &[0, 8].map(AtomicU64::new)) } {
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => Err(error),
            _ => Ok(()),
        }
    }

    /// Copies between `local` and this thread's memory, and returns how many bytes moved.
    ///
    /// The kernel reads the address and length in `remote` when the call begins, so whoever else
    /// can write them can call the copy off.
    ///
    /// # Safety
    /// Whatever is mapped at the destination may be written.
    pub unsafe fn copy(
        self,
        direction: Direction,
        local: &[IoVec],
        remote: &[AtomicU64; 2],
    ) -> io::Result<usize> {
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        // SAFETY: both arrays have the layout of `iovec`, and the kernel checks what they point to.
        let moved = unsafe {
            call(self.0 as _, local.as_ptr().cast(), local.len() as _, remote.as_ptr().cast(), 1, 0)
        };
        usize::try_from(moved).map_err(|_| io::Error::last_os_error())
    }
}

/// Names our pid namespace, provided that `/proc` numbers threads as we do.
pub fn pid_namespace() -> Option<u64> {
    let own = std::fs::read_link("/proc/self").ok()?;
    let namespace = rustix::fs::stat("/proc/thread-self/ns/pid").ok()?;
    (own.as_os_str() == std::process::id().to_string().as_str()).then_some(namespace.st_ino)
}
