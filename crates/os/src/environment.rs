//! Our environment variables, as they were when this library was loaded.
//!
//! Programs clear their environment, write their title over it, and change it on one thread while
//! another reads. A copy is safe from all three.

use std::ffi::{CStr, c_char, c_int};

use once_cell::race::OnceBox;

const PREFIX: &[u8] = b"SOFTVERBS_";

type Strings = *const *const c_char;

static VARIABLES: OnceBox<Vec<u8>> = OnceBox::new();

/// glibc passes each constructor the arguments of `main`. Every program under `softverbs run` pays
/// for this one, so it only copies.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Strings, Strings) = on_load;

unsafe extern "C" fn on_load(_count: c_int, _arguments: Strings, environment: Strings) {
    // SAFETY: the loader passes the process's environment.
    VARIABLES.get_or_init(|| Box::new(unsafe { copy(environment) }));
}

/// The `NAME=VALUE` entries that are ours, each ended by a zero.
pub fn at_load() -> &'static [u8] {
    unsafe extern "C" {
        static environ: Strings;
    }
    // SAFETY: this is libc's environment. It is read only if another library's constructor has
    // called us before our own has run.
    VARIABLES.get_or_init(|| Box::new(unsafe { copy(environ) }))
}

/// # Safety
/// `entries` is null, or an array of C strings that ends with a null.
unsafe fn copy(mut entries: Strings) -> Vec<u8> {
    let mut ours = Vec::new();
    // SAFETY: by the caller's promise, and because we stop at the null.
    while let Some(&entry) = unsafe { entries.as_ref() }.filter(|entry| !entry.is_null()) {
        // SAFETY: it is a C string, so it has a first byte. That rules out most entries.
        if unsafe { *entry } as u8 == PREFIX[0] {
            // SAFETY: it is a C string.
            let entry = unsafe { CStr::from_ptr(entry) }.to_bytes_with_nul();
            if entry.starts_with(PREFIX) {
                ours.extend_from_slice(entry);
            }
        }
        entries = entries.wrapping_add(1);
    }
    ours
}
