//! What the application holds.

mod ah;
mod context;
mod cq;
mod device;
mod dm;
mod inspected;
mod monitored;
mod mr;
mod mw;
mod number;
mod pd;
mod qp;
mod srq;
mod xrcd;

pub use ah::Ah;
pub use context::Context;
pub use cq::{Channel, Cq, CqSetup, UndefinedFields};
pub(crate) use device::has_listed_only_loopback;
pub use device::{Device, Identity};
pub use dm::{Dm, MAX_DEVICE_MEMORY};
pub use mr::{Advice, Extent, Mr};
pub use mw::Mw;
pub use number::Labelled;
pub(crate) use number::{Number, check_headroom};
pub use pd::{Pd, Td};
pub use qp::{Draft, Qp, QpSetup, ReceiveBatch, SendBatch};
pub use srq::{Srq, SrqSetup};
pub use xrcd::Xrcd;
