//! What Linux would tell of our devices, in sysfs and over netlink.

#![forbid(unsafe_code)]

mod device;
pub mod netlink;
pub mod node_files;
pub mod sysfs;

pub use device::Device;
