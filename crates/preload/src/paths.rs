//! Showing our devices under `/sys` and `/dev`: the core library says where a few prefixes really
//! are. Every other path passes untouched.

use core::ffi::{CStr, c_char, c_int, c_uint};
use core::mem::MaybeUninit;
use core::ptr::null_mut;

use crate::input::{BY_NAME, NAMES, if_observed};
use crate::next::{Arguments, Next};

/// The last two are where our own links lead, for programs that follow links themselves.
const PREFIXES: [&CStr; 5] = [
    c"/sys/class/net/",
    c"/sys/class/infiniband",
    c"/dev/infiniband",
    c"/sys/devices/softverbs",
    c"/sys/bus/softverbs",
];
const PATH_MAX: usize = 4096;
const IFF_LOOPBACK: c_uint = 8;

unsafe extern "C" {
    fn strncmp(one: *const c_char, other: *const c_char, most: usize) -> c_int;

    /// Writes where `path` really is, unless it is to stay.
    fn softverbs_locate(path: *const c_char, real: *mut c_char, room: usize) -> bool;
    safe fn softverbs_needs_loopback() -> bool;
}

wrappers! {
    with_path::<0>, None => open open64 __open_2 __open64_2 fopen fopen64 opendir scandir scandir64
        chdir stat stat64 lstat lstat64 statfs statfs64 access eaccess euidaccess readlink
        __readlink_chk __realpath_chk canonicalize_file_name getxattr lgetxattr listxattr llistxattr;
    with_path::<0>, since(c"GLIBC_2.3") => realpath;
    with_path::<0>, Some(c"GLIBC_2.27") => glob glob64;
    with_path::<1>, None => openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat
        readlinkat;
    with_path::<1>, since(c"GLIBC_2.2.5") => __xstat __xstat64 __lxstat __lxstat64;
    with_path::<2>, since(c"GLIBC_2.4") => __fxstatat __fxstatat64;
    list_interfaces, None => getifaddrs;
}

/// A symbol's version on x86-64, or else the first that there was on arm64.
const fn since(version: &'static CStr) -> Option<&'static CStr> {
    Some(if cfg!(target_arch = "x86_64") { version } else { c"GLIBC_2.17" })
}

/// # Safety
/// As for [`Next::call`], and the argument `AT` is null or a string.
#[inline(always)]
unsafe fn with_path<const AT: usize>(next: &Next, arguments: Arguments) -> usize {
    let path = arguments[AT] as *const c_char;
    // SAFETY: the caller's promise.
    unsafe {
        let starts_with = |it: &&CStr| strncmp(path, it.as_ptr(), it.count_bytes()) == 0;
        match !path.is_null() && PREFIXES.iter().any(starts_with) {
            true => redirected::<AT>(next, arguments),
            false => if_observed(NAMES, || Some(BY_NAME), move || next.call(arguments)),
        }
    }
}

/// Apart, so that other calls need no page of stack.
///
/// # Safety
/// As for [`Next::call`], and the argument `AT` is a string.
#[inline(never)]
unsafe fn redirected<const AT: usize>(next: &Next, mut arguments: Arguments) -> usize {
    let mut real = MaybeUninit::<[c_char; PATH_MAX]>::uninit();
    // SAFETY: the caller's promise, and the buffer is as large as we say.
    unsafe {
        if softverbs_locate(arguments[AT] as _, real.as_mut_ptr().cast(), PATH_MAX) {
            arguments[AT] = real.as_ptr() as usize;
        }
        next.call(arguments)
    }
}

/// The start of `struct ifaddrs`.
#[repr(C)]
struct Interface {
    next: *mut Interface,
    name: *const c_char,
    flags: c_uint,
}

/// libfabric passes over loopback interfaces, which would leave it nothing where that is our only
/// device.
///
/// # Safety
/// As for `getifaddrs`.
unsafe fn list_interfaces(getifaddrs: &Next, arguments: Arguments) -> usize {
    let list = arguments[0] as *mut *mut Interface;
    // SAFETY: the caller's promise. On success the list is ours to change until we return it.
    unsafe {
        let status = getifaddrs.call(arguments);
        let is_needed = status as c_int == 0 && softverbs_needs_loopback();
        let mut next = if is_needed { *list } else { null_mut() };
        while let Some(interface) = next.as_mut() {
            interface.flags &= !IFF_LOOPBACK;
            next = interface.next;
        }
        status
    }
}
