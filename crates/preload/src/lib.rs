//! The preloaded object that stands before some of libc's functions.
//!
//! Its wrappers only hand over to the core library, which decides. They run in every process of a
//! run, so they must cost next to nothing. The command's build script compiles it by itself.

#![no_std]

#[macro_use]
mod next;

mod descriptors;
mod input;
mod mappings;
mod netlink;
mod paths;
mod ptracer;
mod signals;

/// Looks up every function that a wrapper may call, so that no later call needs the loader's lock.
#[unsafe(no_mangle)]
pub extern "C" fn softverbs_bind_wrappers() {
    descriptors::bind();
    input::bind();
    netlink::bind();
    paths::bind();
    ptracer::bind();
    signals::bind();
}

#[cfg(standalone)]
#[panic_handler]
fn on_panic(_: &core::panic::PanicInfo) -> ! {
    next::abort()
}
