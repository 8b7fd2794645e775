//! What the preloaded object's wrappers of libc's memory, signal and descriptor calls hand over to.
//!
//! These run inside allocators and signal handlers, and in processes that never use RDMA. So they
//! neither allocate nor attach.

use std::ffi::{c_int, c_long, c_uint, c_void};

use libc::{sighandler_t, sigset_t};
use os::descriptors;
use os::memory::unmapping::{self, Arguments};

type Perform = unsafe extern "C" fn(context: *const c_void, arguments: &Arguments) -> isize;

const DUPS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_dup2,
    libc::SYS_dup3,
];

#[unsafe(no_mangle)]
extern "C" fn softverbs_intercepts(number: c_long) -> bool {
    unmapping::SYSTEM_CALLS.contains(&number)
        || [libc::SYS_close, libc::SYS_close_range].contains(&number)
        || DUPS.contains(&number)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_intercept(
    number: c_long,
    arguments: &Arguments,
    perform: Perform,
    context: *const c_void,
) -> isize {
    // SAFETY: the wrapper passes the context that `perform` needs.
    let perform = |arguments: Arguments| unsafe { perform(context, &arguments) };
    let [first, last, flags, ..] = *arguments;
    match number {
        libc::SYS_close if descriptors::is_ours(first as c_int) => {
            crate::edge::set_errno(libc::EBADF);
            -1
        }
        _ if DUPS.contains(&number) && softverbs_refuses_dup(arguments[1] as c_int) => {
            crate::edge::set_errno(libc::EBUSY);
            -1
        }
        libc::SYS_close_range => close_range(first as c_uint, last as c_uint, |first, last| {
            perform([first as usize, last as usize, flags, 0, 0, 0]) as c_int
        }) as isize,
        _ => unmapping::intercept(number, *arguments, perform),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_after_sigaction(signal: c_int, old: *mut libc::sigaction) {
    // SAFETY: `sigaction` has just filled it, unless it is null.
    match unsafe { old.as_mut() } {
        Some(old) => {
            os::memory::after_action_change(signal, &mut old.sa_sigaction, &mut old.sa_flags)
        }
        None => drop(softverbs_after_signal(signal, libc::SIG_DFL)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn softverbs_after_signal(signal: c_int, mut old: sighandler_t) -> sighandler_t {
    os::memory::after_action_change(signal, &mut old, &mut 0);
    old
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_change_mask(
    how: c_int,
    set: *const sigset_t,
    old: *mut sigset_t,
    next: unsafe extern "C" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int,
) -> c_int {
    // SAFETY: each is null or valid, as libc demands. They may be the same, so the first is copied.
    let (set, old) = unsafe { (set.as_ref().copied(), old.as_mut()) };
    // SAFETY: `next` is libc's function, and is given such pointers again.
    os::memory::change_mask(how, set, old, |set, old| unsafe { next(how, set, old) })
}

#[unsafe(no_mangle)]
extern "C" fn softverbs_note_ptracer(ptracer: usize) {
    os::yama::note_choice(ptracer);
}

#[unsafe(no_mangle)]
extern "C" fn softverbs_has_descriptor(fd: c_int) -> bool {
    descriptors::is_ours(fd)
}

#[unsafe(no_mangle)]
extern "C" fn softverbs_refuses_dup(to: c_int) -> bool {
    let is_ours = descriptors::is_ours(to);
    if is_ours {
        device::say(format_args!(
            "dup2: EBUSY: descriptor {to} is in use by softverbs; take that number before the \
             first RDMA call, or choose one below {}",
            descriptors::LOWEST
        ));
    }
    is_ours
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_close_range(
    first: c_uint,
    last: c_uint,
    flags: c_int,
    next: unsafe extern "C" fn(c_uint, c_uint, c_int) -> c_int,
) -> c_int {
    // SAFETY: the program has asked for all of these to be closed.
    close_range(first, last, |first, last| unsafe { next(first, last, flags) })
}

fn close_range(first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    if first > last {
        return close(first, last);
    }
    let mut statuses = descriptors::not_ours(first..=last).map(|it| close(*it.start(), *it.end()));
    statuses.find(|status| *status != 0).unwrap_or(0)
}

/// One by one, since `closefrom` must also work where the kernel has no `close_range`.
#[unsafe(no_mangle)]
extern "C" fn softverbs_close_between_ours(first: c_int) -> c_int {
    let mut rest = first;
    for range in descriptors::not_ours(first.max(0) as c_uint..=c_uint::MAX) {
        match *range.end() {
            c_uint::MAX => rest = *range.start() as c_int,
            // SAFETY: the program has asked for these to be closed, and none is ours.
            _ => range.for_each(|fd| _ = unsafe { libc::syscall(libc::SYS_close, fd) }),
        }
    }
    rest
}
