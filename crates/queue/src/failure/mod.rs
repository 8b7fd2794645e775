//! Why requests fail. A status follows from its cause, so that no error completion can lack one.

mod miss;
mod ours;
mod theirs;

pub use miss::Miss;
pub use ours::{Cause, Silence};
pub use theirs::{Ground, Objection};

use crate::{Posted, Status};

/// Something that the user should be told.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// Our request has completed with an error.
    Send { send: Posted, cause: Cause },
    /// We have refused the peer's request, and failed the receive with this `wr_id` for it.
    Request { objection: Objection, receive: Option<(Status, u64)> },
    /// Our request has met RNR for seconds, and is still being retried.
    Stalled { send: Posted, seconds: u64 },
}
