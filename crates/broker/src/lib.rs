//! The per-user stand-in for the kernel.

#![forbid(unsafe_code)]
