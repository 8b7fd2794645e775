//! The preloaded object that shows our devices under `/sys` and `/dev`.
//!
//! It stands before libc's calls that take a path, and has the core library say where a few
//! prefixes really are. Every other path passes untouched. The command's build script compiles it by itself.

#![no_std]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::mem::{MaybeUninit, transmute};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

/// The last two are where our own links lead, for programs that follow links themselves.
const PREFIXES: [&CStr; 4] = [
    c"/sys/class/infiniband",
    c"/dev/infiniband",
    c"/sys/devices/softverbs",
    c"/sys/bus/softverbs",
];
const PATH_MAX: usize = 4096;
const IFF_LOOPBACK: c_uint = 8;
const RTLD_NEXT: *mut c_void = usize::MAX as _;

/// Every argument of these calls, and the result, is in an integer register. That includes the
/// optional one of `open`.
type Arguments = [usize; 6];
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

#[link(name = "dl")]
#[link(name = "c")]
unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
    fn strncmp(one: *const c_char, other: *const c_char, most: usize) -> c_int;
    fn __errno_location() -> *mut c_int;
    safe fn abort() -> !;

    /// Writes where `path` really is, unless it is to stay.
    fn softverbs_locate(path: *const c_char, real: *mut c_char, room: usize) -> bool;
    safe fn softverbs_needs_loopback() -> bool;
}

/// The function that a wrapper stands before.
struct Next {
    name: &'static str,
    /// For where `dlsym` would find an older version, or none.
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str, version: Option<&'static CStr>) -> Self {
        Self { name, version, address: AtomicPtr::new(null_mut()) }
    }

    fn find(&self) -> *mut c_void {
        let name = self.name.as_ptr().cast();
        // SAFETY: both strings end with a zero, and errno is this thread's.
        let address = unsafe {
            let errno = *__errno_location();
            let versioned = self.version.map(|version| dlvsym(RTLD_NEXT, name, version.as_ptr()));
            let address =
                versioned.filter(|it| !it.is_null()).unwrap_or_else(|| dlsym(RTLD_NEXT, name));
            *__errno_location() = errno;
            address
        };
        self.address.store(address, Relaxed);
        address
    }

    /// # Safety
    /// The arguments are right for the function.
    #[inline(always)]
    unsafe fn call(&self, [a, b, c, d, e, f]: Arguments) -> usize {
        let known = self.address.load(Relaxed);
        let address = if known.is_null() { self.find() } else { known };
        if address.is_null() {
            abort();
        }
        // SAFETY: the caller's promise. A function ignores the registers that it does not need.
        unsafe { transmute::<*mut c_void, Function>(address)(a, b, c, d, e, f) }
    }

    /// # Safety
    /// As for [`Self::call`], and the argument `AT` is null or a string.
    #[inline(always)]
    unsafe fn call_with_path<const AT: usize>(&self, arguments: Arguments) -> usize {
        let path = arguments[AT] as *const c_char;
        // SAFETY: the caller's promise.
        unsafe {
            let starts_with = |it: &&CStr| strncmp(path, it.as_ptr(), it.count_bytes()) == 0;
            match !path.is_null() && PREFIXES.iter().any(starts_with) {
                true => self.call_redirected::<AT>(arguments),
                false => self.call(arguments),
            }
        }
    }

    /// Apart, so that other calls need no page of stack.
    ///
    /// # Safety
    /// As for [`Self::call`], and the argument `AT` is a string.
    #[inline(never)]
    unsafe fn call_redirected<const AT: usize>(&self, mut arguments: Arguments) -> usize {
        let mut real = MaybeUninit::<[c_char; PATH_MAX]>::uninit();
        // SAFETY: the caller's promise, and the buffer is as large as we say.
        unsafe {
            if softverbs_locate(arguments[AT] as _, real.as_mut_ptr().cast(), PATH_MAX) {
                arguments[AT] = real.as_ptr() as usize;
            }
            self.call(arguments)
        }
    }
}

/// A symbol's version on x86-64, or else the first that there was on arm64.
const fn since(version: &'static CStr) -> Option<&'static CStr> {
    Some(if cfg!(target_arch = "x86_64") { version } else { c"GLIBC_2.17" })
}

/// Each group is the position of the path, the version of its symbols if that matters, and names.
macro_rules! wrappers {
    ($($at:literal, $version:expr => $($name:ident)+;)+) => {$($(
        /// # Safety
        /// As for libc's function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"), $version);
            // SAFETY: the caller's promise.
            unsafe { NEXT.call_with_path::<$at>([a, b, c, d, e, f]) }
        }
    )+)+};
}

wrappers! {
    0, None => open open64 __open_2 __open64_2 fopen fopen64 opendir scandir scandir64 chdir
        stat stat64 lstat lstat64 statfs statfs64 access eaccess euidaccess readlink __readlink_chk
        __realpath_chk canonicalize_file_name getxattr lgetxattr listxattr llistxattr;
    0, since(c"GLIBC_2.3") => realpath;
    0, Some(c"GLIBC_2.27") => glob glob64;
    1, None => openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat readlinkat;
    1, since(c"GLIBC_2.2.5") => __xstat __xstat64 __lxstat __lxstat64;
    2, since(c"GLIBC_2.4") => __fxstatat __fxstatat64;
}

/// The start of `struct ifaddrs`.
#[repr(C)]
pub struct Interface {
    next: *mut Interface,
    name: *const c_char,
    flags: c_uint,
}

/// libfabric passes over loopback interfaces, which would leave it nothing where that is our only
/// device.
///
/// # Safety
/// As for libc's function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getifaddrs(list: *mut *mut Interface) -> c_int {
    static NEXT: Next = Next::new("getifaddrs\0", None);
    // SAFETY: the caller's promise. On success the list is ours to change until we return it.
    unsafe {
        let status = NEXT.call([list as usize, 0, 0, 0, 0, 0]) as c_int;
        let mut next = if status == 0 && softverbs_needs_loopback() { *list } else { null_mut() };
        while let Some(interface) = next.as_mut() {
            interface.flags &= !IFF_LOOPBACK;
            next = interface.next;
        }
        status
    }
}

#[cfg(standalone)]
#[panic_handler]
fn on_panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
