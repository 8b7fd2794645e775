//! Showing the core library the calls that may take registered pages away.
//!
//! These wrappers carry libc's symbol version, but not as the default. Programs bind to them, since
//! they name that version. A lookup that names none passes over them, which matters twice:
//!
//! - UCX, Open MPI and libfabric ask `dlsym` for these functions, to overwrite them with hooks. They
//!   must get libc's, or they would miss the calls inside `free`.
//! - This object is linked without libc, so its own imports name no version and reach the next
//!   definition. `dlsym` would not do: it may allocate, and allocators call these as they start.

use core::arch::global_asm;
use core::ffi::{c_int, c_long, c_void};

use crate::input::{ANYWHERE, POLLS, READS, if_observed};
use crate::next::Arguments;

/// Makes the call, given the context that came with this function. A failure is -1.
type Perform = unsafe extern "C" fn(context: *const c_void, arguments: &Arguments) -> isize;

unsafe extern "C" {
    safe fn softverbs_intercepts(number: c_long) -> bool;
    fn softverbs_intercept(
        number: c_long,
        arguments: &Arguments,
        perform: Perform,
        context: *const c_void,
    ) -> isize;
    fn syscall(number: c_long, ...) -> isize;
}

macro_rules! export {
    ($wrapper:ident as $name:ident) => {
        #[cfg(target_arch = "x86_64")]
        global_asm!(concat!(".symver {}, ", stringify!($name), "@GLIBC_2.2.5"), sym $wrapper);
        #[cfg(target_arch = "aarch64")]
        global_asm!(concat!(".symver {}, ", stringify!($name), "@GLIBC_2.17"), sym $wrapper);
    };
}

/// Each is a function, its result, and the number of its system call on x86-64 and on arm64.
macro_rules! versioned_wrappers {
    ($($name:ident -> $result:ty = $x86_64:literal, $arm64:literal;)+) => {$(
        mod $name {
            use super::*;

            unsafe extern "C" {
                fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> $result;
            }

            unsafe extern "C" fn perform(_: *const c_void, &[a, b, c, d, e, f]: &Arguments) -> isize {
                // SAFETY: these are the arguments that the program gave to this function.
                unsafe { $name(a, b, c, d, e, f) as isize }
            }

            #[unsafe(export_name = concat!("softverbs_wrapper_", stringify!($name)))]
            unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
                const NUMBER: c_long = if cfg!(target_arch = "x86_64") { $x86_64 } else { $arm64 };
                // SAFETY: `perform` needs no context.
                unsafe { softverbs_intercept(NUMBER, &[a, b, c, d, e, f], perform, core::ptr::null()) }
            }

            export!(wrapper as $name);
        }
    )+};
}

versioned_wrappers! {
    mmap -> isize = 9, 222;
    mmap64 -> isize = 9, 222;
    munmap -> c_int = 11, 215;
    mremap -> isize = 25, 216;
    madvise -> c_int = 28, 233;
    shmat -> isize = 30, 196;
    shmdt -> c_int = 67, 197;
    brk -> c_int = 12, 214;
    sbrk -> isize = -1, -1;
}

/// `read`, `pread64`, `readv`, `recvfrom` and `recvmsg`.
const READING_CALLS: [c_long; 5] =
    if cfg!(target_arch = "x86_64") { [0, 17, 19, 45, 47] } else { [63, 67, 65, 207, 212] };
/// `pselect6` and `ppoll`, and on x86-64 `poll` and `select` too.
const POLLING_CALLS: &[c_long] =
    if cfg!(target_arch = "x86_64") { &[270, 271, 7, 23] } else { &[72, 73] };

/// Allocators and the hooks of UCX and Open MPI make these system calls by number.
#[unsafe(export_name = "softverbs_wrapper_syscall")]
unsafe extern "C" fn by_number(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    unsafe extern "C" fn perform(number: *const c_void, &[a, b, c, d, e, f]: &Arguments) -> isize {
        // SAFETY: these are the number and the arguments that the program gave.
        unsafe { syscall(number as c_long, a, b, c, d, e, f) }
    }

    let (arguments, context) = ([a, b, c, d, e, f], number as *const c_void);
    // SAFETY: the context is the number, as `perform` expects.
    unsafe {
        let observe = |kind, fd| {
            if_observed(kind, || Some(fd), || perform(context, &arguments) as usize) as isize
        };
        match softverbs_intercepts(number) {
            true => softverbs_intercept(number, &arguments, perform, context),
            false if READING_CALLS.contains(&number) => observe(READS, a as c_int),
            false if POLLING_CALLS.contains(&number) => observe(POLLS, ANYWHERE),
            false => perform(context, &arguments),
        }
    }
}

export!(by_number as syscall);
