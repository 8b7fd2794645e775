//! The entry points of libibverbs and librdmacm.
//!
//! The command's build script links this crate into a shared library. `exports/` gives each
//! symbol its version, and a symbol that this crate does not define becomes a stub that fails.

mod cm;
mod edge;
mod held;
mod quarantine;
mod util;
mod verbs;

#[global_allocator]
static ALLOCATOR: os::reserve::Malloc = os::reserve::Malloc;
