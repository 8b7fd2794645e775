//! What processes share: broker messages, the GID table and settings.

#![forbid(unsafe_code)]
