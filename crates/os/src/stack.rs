//! Who has called into this library.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

/// Enough for our own frames, and for the callers' that anybody keeps.
const DEPTH: usize = 64;
const RTLD_DL_LINKMAP: i32 = 2;

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct Module {
    bias: usize,
    name: *const c_char,
}

/// The return addresses on a thread's stack. Taking them is quick, and naming them is not.
pub struct Stack(Vec<usize>);

impl Stack {
    pub fn of_this_thread() -> Self {
        let mut returns = [ptr::null_mut(); DEPTH];
        // SAFETY: the array has room for as many addresses as the call is told.
        let count = unsafe { libc::backtrace(returns.as_mut_ptr(), DEPTH as i32) };
        Self(returns.iter().take(count as usize).map(|address| address.addr()).collect())
    }

    /// The calls from outside this library, innermost first. Each is a file, and an address as that
    /// file's debug information has it.
    pub fn callers(&self) -> impl Iterator<Item = (PathBuf, u64)> {
        let ours = module_of(module_of as *const c_void);
        self.0.iter().filter_map(move |&address| {
            let module = module_of(ptr::without_provenance(address))
                .filter(|module| Some(*module) != ours)?;
            // SAFETY: the loader has just found the module, and its name is a C string.
            let (bias, name) =
                unsafe { ((*module).bias, CStr::from_ptr((*module).name).to_bytes()) };
            let path = Path::new(OsStr::from_bytes(if name.is_empty() {
                b"/proc/self/exe"
            } else {
                name
            }));
            // The call is just before the address that it returns to.
            Some((path.canonicalize().unwrap_or(path.into()), (address - bias - 1) as u64))
        })
    }
}

fn module_of(address: *const c_void) -> Option<*const Module> {
    let (mut info, mut module) = (std::mem::MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: the call only writes the two results.
    let found = unsafe { libc::dladdr1(address, info.as_mut_ptr(), &mut module, RTLD_DL_LINKMAP) };
    (found != 0 && !module.is_null()).then_some(module.cast_const().cast())
}
