//! Telling AddressSanitizer or valgrind which bytes the program must not touch.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use once_cell::race::OnceBox;

use crate::arch::ask_valgrind;

/// The numbers of valgrind's requests, which are part of its ABI.
const RUNNING_ON_VALGRIND: u64 = 0x1001;
const CHANGE_ERR_DISABLEMENT: u64 = 0x1801;
const MAKE_MEM_NOACCESS: u64 = 0x4d43_0000;
const MAKE_MEM_DEFINED: u64 = 0x4d43_0002;

type Mark = extern "C" fn(start: u64, len: usize);

#[derive(Clone, Copy)]
pub enum Sanitizer {
    Address { poison: Mark, unpoison: Mark },
    Valgrind,
}

pub fn is_under_valgrind() -> bool {
    ask_valgrind(RUNNING_ON_VALGRIND, 0, 0) != 0
}

fn function(name: &CStr) -> Option<Mark> {
    // SAFETY: the name is a C string.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: this only clears the thread's error, which the program would take for its own.
    unsafe { libc::dlerror() };
    // SAFETY: AddressSanitizer's two functions have this type, and change only its shadow memory.
    unsafe { std::mem::transmute::<*mut c_void, Option<Mark>>(found) }
}

impl Sanitizer {
    /// The one that the program runs under. The first call takes the loader's lock.
    pub fn of_program() -> Option<Self> {
        static FOUND: OnceBox<Option<Sanitizer>> = OnceBox::new();
        *FOUND.get_or_init(|| {
            let functions = function(c"__asan_poison_memory_region")
                .zip(function(c"__asan_unpoison_memory_region"));
            let address = functions.map(|(poison, unpoison)| Self::Address { poison, unpoison });
            Box::new(address.or(is_under_valgrind().then_some(Self::Valgrind)))
        })
    }

    pub fn forbid(self, bytes: Range<u64>) {
        match self {
            Self::Address { poison, .. } => poison(bytes.start, (bytes.end - bytes.start) as usize),
            Self::Valgrind => {
                _ = ask_valgrind(MAKE_MEM_NOACCESS, bytes.start, bytes.end - bytes.start)
            }
        }
    }

    pub fn allow(self, bytes: Range<u64>) {
        match self {
            Self::Address { unpoison, .. } => {
                unpoison(bytes.start, (bytes.end - bytes.start) as usize)
            }
            Self::Valgrind => {
                _ = ask_valgrind(MAKE_MEM_DEFINED, bytes.start, bytes.end - bytes.start)
            }
        }
    }
}

/// While this lives, valgrind reports nothing of this thread. AddressSanitizer never sees our copies.
pub struct Unreported(());

impl Unreported {
    #[cold]
    pub fn begin() -> Self {
        ask_valgrind(CHANGE_ERR_DISABLEMENT, 1, 0);
        Self(())
    }
}

impl Drop for Unreported {
    #[cold]
    fn drop(&mut self) {
        ask_valgrind(CHANGE_ERR_DISABLEMENT, -1i64 as u64, 0);
    }
}
