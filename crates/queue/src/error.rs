//! Why a call is refused.

use crate::{Access, Mask, QpState, QpType, Side};

/// The class of a refusal, which decides its errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    NoRoom,
    BadAddress,
    Unsupported,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{name} is {value}, outside {min} to {max}")]
    OutOfRange { name: &'static str, value: u64, min: u64, max: u64 },
    #[error("a {qp_type} QP cannot go from {from} to {to}")]
    NoTransition { qp_type: QpType, from: QpState, to: QpState },
    #[error("{from} -> {to}: the mask lacks {missing}")]
    MaskLacks { from: QpState, to: QpState, missing: Mask },
    #[error("{from} -> {to}: the mask may not have {extra}")]
    MaskExceeds { from: QpState, to: QpState, extra: Mask },
    #[error("cur_qp_state is {claimed}, but the QP is in {actual}")]
    WrongCurrentState { claimed: QpState, actual: QpState },
    #[error("the SQD state is not supported")]
    Sqd,
    #[error("remote write or atomic access needs local write access, but the flags are {0:#x}")]
    RemoteWithoutLocalWrite(Access),
    #[error("{len} bytes at {start:#x} wrap around the address space")]
    RangeWraps { start: u64, len: u64 },
    #[error("the QP is in {0} and has not reached RTS")]
    SendBeforeRts(QpState),
    #[error("the QP is in RESET")]
    ReceiveInReset,
    #[error("the QP takes its receives from an SRQ")]
    ReceiveOnSharedQp,
    #[error("all {capacity} slots are taken; a slot is freed when a completion for it is polled")]
    QueueFull { capacity: u32 },
    #[error("the request has {count} scatter/gather entries, but the queue allows {max}")]
    TooManySges { side: Side, count: usize, max: u32 },
    #[error("{len} bytes are to go inline, but the QP allows {max}")]
    InlineTooLong { len: u64, max: u32 },
    #[error("only a SEND or WRITE can be inline")]
    InlineResponse,
    #[error("the inline data at {0:#x} is not readable")]
    InlineUnreadable(u64),
    #[error("a UD send needs an address handle")]
    NoDestination,
    #[error("there is no memory for the queue")]
    OutOfMemory,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            // mlx5 answers ENOMEM to whatever does not fit its send queue.
            Self::SendBeforeRts(_)
            | Self::QueueFull { .. }
            | Self::TooManySges { side: Side::Send, .. }
            | Self::InlineTooLong { .. }
            | Self::OutOfMemory => ErrorKind::NoRoom,
            Self::InlineUnreadable(_) => ErrorKind::BadAddress,
            Self::Sqd => ErrorKind::Unsupported,
            _ => ErrorKind::Invalid,
        }
    }

    /// Refuses a `value` that is outside `min..=max`.
    pub fn check_range<T: Into<u64>>(
        name: &'static str,
        value: T,
        min: T,
        max: T,
    ) -> Result<(), Self> {
        let (value, min, max) = (value.into(), min.into(), max.into());
        if (min..=max).contains(&value) {
            return Ok(());
        }
        Err(Self::OutOfRange { name, value, min, max })
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        Self::OutOfMemory
    }
}
