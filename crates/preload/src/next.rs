//! Finding and calling the function that a wrapper stands before.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

const RTLD_NEXT: *mut c_void = usize::MAX as _;
const ENOSYS: c_int = 38;

/// Every argument of the wrapped functions, and the result, is in an integer register. That includes
/// the optional one of `open`.
pub type Arguments = [usize; 6];
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> *mut c_int;
    #[cfg(standalone)]
    pub safe fn abort() -> !;
}

pub fn errno() -> c_int {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *__errno_location() }
}

/// Returns -1.
pub fn fail(errno: c_int) -> c_int {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *__errno_location() = errno };
    -1
}

pub struct Next {
    name: &'static str,
    /// For where `dlsym` would find an older version, or none.
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str, version: Option<&'static CStr>) -> Self {
        Self { name, version, address: AtomicPtr::new(null_mut()) }
    }

    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        if known.is_null() { self.find() } else { known }
    }

    #[cold]
    #[inline(never)]
    fn find(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            fail(ENOSYS) as isize
        }

        let name = self.name.as_ptr().cast();
        // SAFETY: both strings end with a zero, and errno is this thread's.
        let found = unsafe {
            let errno = *__errno_location();
            let versioned = self.version.map(|version| dlvsym(RTLD_NEXT, name, version.as_ptr()));
            let found =
                versioned.filter(|it| !it.is_null()).unwrap_or_else(|| dlsym(RTLD_NEXT, name));
            *__errno_location() = errno;
            found
        };
        // An older libc lacks some, and a program that asks `dlsym` finds our wrapper all the same.
        let address = if found.is_null() { missing as *mut c_void } else { found };
        self.address.store(address, Relaxed);
        address
    }

    /// # Safety
    /// The arguments are right for the function.
    #[inline(always)]
    pub unsafe fn call(&self, [a, b, c, d, e, f]: Arguments) -> usize {
        // SAFETY: the caller's promise. A function ignores the registers that it does not need.
        unsafe { transmute::<*mut c_void, Function>(self.address())(a, b, c, d, e, f) }
    }
}

/// Defines wrappers, and `bind`, which looks up what they stand before. Each group is the function
/// that does the wrappers' work, the version of their symbols if that matters, and their names.
macro_rules! wrappers {
    ($($work:expr, $version:expr => $($name:ident)+;)+) => {
        $($(
            mod $name {
                use super::*;

                pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"), $version);
            }

            /// # Safety
            /// As for libc's function of this name.
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                // SAFETY: the caller's promise.
                unsafe { $work(&$name::NEXT, [a, b, c, d, e, f]) }
            }
        )+)+

        pub fn bind() {
            $($($name::NEXT.address();)+)+
        }
    };
}
