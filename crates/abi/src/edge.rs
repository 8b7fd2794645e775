//! What every entry point does: check pointers, contain panics, and turn errors into errnos.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use device::{Error, Labelled, Result};
use os::thread::NoCancel;

use crate::verbs::object::{self, Handle};

/// How a call ended, with `errno` set if it failed. Each method is one of C's conventions.
#[must_use]
pub struct Ended<T>(pub Result<T, c_int>);

impl Ended<()> {
    /// 0 or the errno.
    #[inline]
    pub fn errno(self) -> c_int {
        self.0.err().unwrap_or(0)
    }

    /// 0 or -1.
    pub fn minus_one(self) -> c_int {
        self.0.map_or(-1, |()| 0)
    }
}

impl<T> Ended<*mut T> {
    /// The pointer or null.
    pub fn pointer(self) -> *mut T {
        self.0.unwrap_or(std::ptr::null_mut())
    }
}

/// Runs the entry point `name`, which `pthread_cancel` does not interrupt.
pub fn call<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Ended<T> {
    call_about(name, || None, body)
}

/// Like [`call`]. If it fails, `about` tells the user what it was called on.
pub fn call_about<T>(
    name: &str,
    about: impl FnOnce() -> Option<String>,
    body: impl FnOnce() -> Result<T>,
) -> Ended<T> {
    let _no_cancel = NoCancel::begin();
    guard(name, about, || device::admit_call(name).and_then(|()| body()))
}

/// Like [`call`], on an object.
///
/// # Safety
/// `handle` is null or live.
pub unsafe fn call_on<H: Handle, T>(
    name: &str,
    handle: *mut H,
    body: impl FnOnce(&H::Inner) -> Result<T>,
) -> Ended<T> {
    let _no_cancel = NoCancel::begin();
    // SAFETY: the caller's promise.
    unsafe { hot_call_on(name, handle, |it| device::admit_call(name).and_then(|()| body(it))) }
}

/// Runs an entry point of the data path, which reaches no cancellation point.
#[inline]
pub fn hot_call<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Ended<T> {
    guard(name, || None, body)
}

/// Like [`hot_call`], on an object.
///
/// # Safety
/// `handle` is null or live.
#[inline(always)]
pub unsafe fn hot_call_on<H: Handle, T>(
    name: &str,
    handle: *mut H,
    body: impl FnOnce(&H::Inner) -> Result<T>,
) -> Ended<T> {
    // SAFETY: the caller's promise.
    let about = move || unsafe { object::usable(handle) }.map(|inner| inner.label().to_string());
    // SAFETY: the caller's promise.
    guard(name, about, || body(unsafe { object::get(handle) }?))
}

#[inline(always)]
fn guard<T>(
    name: &str,
    about: impl FnOnce() -> Option<String>,
    body: impl FnOnce() -> Result<T>,
) -> Ended<T> {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::Panic));
    Ended(result.map_err(|error| fail(name, about, error)))
}

#[cold]
fn fail(name: &str, about: impl FnOnce() -> Option<String>, error: Error) -> c_int {
    device::explain_failure(name, about, &error);
    set_errno(error.errno())
}

pub fn errno() -> c_int {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { libc::__errno_location().read() }
}

/// Returns its argument.
pub fn set_errno(errno: c_int) -> c_int {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { libc::__errno_location().write(errno) };
    errno
}

/// # Safety
/// `pointer` is null, or valid for as long as the result is used.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T, name: &'static str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    match unsafe { pointer.as_ref() } {
        Some(value) => Ok(value),
        None => Err(Error::Null(name)),
    }
}

/// A place for a result. Unlike a reference, it may be uninitialised.
pub struct Output<T>(*mut T);

impl<T> Output<T> {
    /// # Safety
    /// `pointer` is null, or writable for as long as the result is used.
    pub unsafe fn new(pointer: *mut T, name: &'static str) -> Result<Self> {
        if pointer.is_null() { Err(Error::Null(name)) } else { Ok(Self(pointer)) }
    }

    pub fn set(&self, value: T) {
        // SAFETY: promised to `new`.
        unsafe { self.0.write(value) }
    }
}

unsafe extern "C-unwind" {
    /// Declared here because cancellation unwinds out of it.
    fn read(fd: c_int, buffer: *mut u64, len: usize) -> isize;
}

/// Waits for a token of an event queue, as the application set that descriptor up to. On failure
/// `errno` is set. The thread may be cancelled in here, so no frame up to the `extern "C-unwind"`
/// entry point may own anything or catch panics.
#[must_use]
pub fn take_token(fd: RawFd) -> bool {
    // SAFETY: the buffer has 8 bytes.
    while unsafe { read(fd, &mut 0, 8) } == 8 {
        // SAFETY: it has just been read from.
        if os::tokens::may_keep(unsafe { BorrowedFd::borrow_raw(fd) }) {
            return true;
        }
    }
    false
}

/// Adds to a counter in a C struct, which several threads may do at once.
///
/// # Safety
/// `counter` is a field of a live object.
pub unsafe fn count(counter: *mut u32, amount: i32) {
    // SAFETY: the caller's promise, and we change such fields in no other way.
    unsafe { AtomicU32::from_ptr(counter) }.fetch_add(amount as u32, Relaxed);
}

/// Converts an argument that C passes as a signed number.
#[inline]
pub fn unsigned(value: c_int, name: &'static str) -> Result<u32> {
    u32::try_from(value).map_err(|_| Error::invalid(name, value))
}
