//! Safe wrappers for the system calls and application memory that softverbs uses.

mod arch;
pub mod barrier;
pub mod clock;
pub mod daemon;
pub mod descriptors;
pub mod environment;
pub mod features;
pub mod file_size;
pub mod fork;
pub mod liveness;
pub mod lock;
pub mod mapping;
pub mod memory;
pub mod multicast;
pub mod netlink;
pub mod parking;
pub mod poller;
pub mod route;
pub mod sanitizer;
pub mod signals;
pub mod simulation;
pub mod stack;
pub mod thread;
pub mod thread_state;
pub mod tokens;
pub mod udp;
pub mod unix;
