//! The application's memory: the table of regions, and every copy to or from it.
//!
//! Only a [`queue::Span`] can be written, and safe code gets one only from a region. So the crates
//! above this one, which forbid `unsafe`, cannot write anywhere else. Copy inside
//! [`queue::Memory::access`], which keeps the key and its pages from going meanwhile.

mod copy;
mod device_memory;
mod direct;
mod table;

pub use copy::{atomic, copy_in, copy_to_ring, read, start_of, write};
pub use device_memory::DeviceMemory;
pub use direct::{LocalBuffer, WORD, tail_len};
pub use table::{PeerRegions, RegionTable, SPARE_WORDS};
