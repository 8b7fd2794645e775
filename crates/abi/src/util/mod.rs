//! The calls of libibverbs that involve no device.

mod fork;
mod names;
mod netlink;
mod rate;
mod sysfs;
mod wrappers;
