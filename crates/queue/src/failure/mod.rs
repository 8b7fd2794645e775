//! Why requests fail. A status follows from its cause, so that no error completion can lack one.

mod key_error;
mod requester;
mod responder;

pub use key_error::KeyError;
pub use requester::{AckTimeout, Cause};
pub use responder::{NakReason, ResponderError};

use crate::{SendWqe, SqIndex, Status};

/// Something that the user should be told.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// Our request has completed with an error.
    Send { index: SqIndex, send: SendWqe, cause: Cause },
    /// We have refused the peer's request, and failed the receive with this `wr_id` for it.
    Request { responder_error: ResponderError, receive: Option<(Status, u64)> },
    /// Our request has met RNR for seconds, and is still being retried.
    Stalled { send: SendWqe, seconds: u64 },
}
