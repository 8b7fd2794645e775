//! Keeping the program from closing or replacing the core library's descriptors.

use core::ffi::{c_int, c_uint, c_void};

use crate::next::{Arguments, Next, fail};

const EBADF: c_int = 9;
const EBUSY: c_int = 16;

unsafe extern "C" {
    safe fn softverbs_has_descriptor(fd: c_int) -> bool;
    /// Says why, if the answer is yes.
    safe fn softverbs_refuses_dup(to: c_int) -> bool;
    fn softverbs_close_range(first: c_uint, last: c_uint, flags: c_int, next: *mut c_void)
    -> c_int;
    /// Closes the program's descriptors from `first` up to our last, and returns the next number.
    safe fn softverbs_close_between_ours(first: c_int) -> c_int;
}

wrappers! {
    close_one, None => close;
    close_some, None => close_range;
    close_rest, None => closefrom;
    replace, None => dup2 dup3;
}

/// To the program, one of ours is a number that it never opened.
///
/// # Safety
/// As for `close`.
unsafe fn close_one(next: &Next, arguments: Arguments) -> usize {
    if softverbs_has_descriptor(arguments[0] as c_int) {
        return fail(EBADF) as usize;
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}

/// # Safety
/// As for `close_range`.
unsafe fn close_some(next: &Next, [first, last, flags, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe { softverbs_close_range(first as _, last as _, flags as _, next.address()) as usize }
}

/// # Safety
/// As for `closefrom`.
unsafe fn close_rest(next: &Next, [first, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe { next.call([softverbs_close_between_ours(first as c_int) as usize, 0, 0, 0, 0, 0]) }
}

/// # Safety
/// As for `dup2` or `dup3`.
unsafe fn replace(next: &Next, arguments: Arguments) -> usize {
    if softverbs_refuses_dup(arguments[1] as c_int) {
        return fail(EBUSY) as usize;
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}
