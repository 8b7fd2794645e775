//! A process's devices: owns the objects, picks a link and drives progress.

#![forbid(unsafe_code)]
