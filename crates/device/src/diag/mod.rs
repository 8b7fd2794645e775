//! What the libraries tell the user and the run: messages, findings, records and captures.

mod capture;
mod drops;
mod records;
mod reporter;
mod say;
mod stderr;

pub(crate) use capture::Capture;
pub(crate) use drops::{count_drop, report_drops};
pub use records::for_library;
pub(crate) use records::{GidRef, Record};
pub(crate) use reporter::{Misuse, Reporter};
pub use say::say;
