//! Safe wrappers for the system calls and application memory that softverbs uses.

pub mod fork;
