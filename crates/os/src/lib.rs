//! Safe wrappers for the system calls and application memory that softverbs uses.

pub mod fork;
pub mod lock;
pub mod mapping;
pub mod memory;
pub mod thread;
pub mod tokens;
