//! Why a call is refused.

use crate::{Access, Mask, QpState, QpType, Rule, Side};

/// The class of a refusal, which decides its errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    NoRoom,
    BadAddress,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{name} is {value}, outside {min} to {max}")]
    OutOfRange { name: &'static str, value: u64, min: u64, max: u64 },
    /// Programs try sizes until the device refuses one, so this is not their mistake.
    #[error("{name} is {value}, outside {min} to {max}")]
    OverLimit { name: &'static str, value: u64, min: u64, max: u64 },
    #[error("a {qp_type} QP cannot go from {from} to {to}")]
    NoTransition { qp_type: QpType, from: QpState, to: QpState },
    #[error("the mask lacks {missing}")]
    MaskLacks { from: QpState, to: QpState, missing: Mask },
    #[error("the mask may not have {extra}")]
    MaskExceeds { from: QpState, to: QpState, extra: Mask },
    #[error("cur_qp_state is {claimed}, but the QP is in {actual}")]
    WrongCurrentState { claimed: QpState, actual: QpState },
    #[error("the QP is in SQD and still draining; wait for IBV_EVENT_SQ_DRAINED")]
    StillDraining,
    #[error("{wanted} entries cannot hold the {waiting} that are in the queue")]
    SmallerThanContent { wanted: u32, waiting: usize },
    #[error("an {0} QP has no such queue")]
    NoSuchQueue(QpType),
    #[error("remote write or atomic access needs local write access, but the flags are {0:#x}")]
    RemoteWithoutLocalWrite(Access),
    #[error("{len} bytes at {start:#x} wrap around the address space")]
    RangeWraps { start: u64, len: u64 },
    #[error("the QP is in {0}; move it to RTS before posting sends")]
    SendBeforeRts(QpState),
    #[error("the QP is in RESET; move it to INIT before posting receives")]
    ReceiveInReset,
    #[error("the QP takes its receives from an SRQ; use ibv_post_srq_recv")]
    ReceiveOnSharedQp,
    #[error(
        "the queue is full: of its {capacity} requests {unfinished} are unfinished, and the rest \
         wait for a completion to be polled; poll the CQ first, or ask for a deeper queue"
    )]
    QueueFull { capacity: u32, unfinished: u32 },
    #[error(
        "the queue is full for good: none of its {capacity} requests is signaled, and only \
         polling a completion frees slots; set IBV_SEND_SIGNALED at least once in {capacity}"
    )]
    NeverSignaled { capacity: u32 },
    #[error("{count} requests cannot fit a queue of {capacity}; ask for a deeper one")]
    QueueTooSmall { count: u32, capacity: u32 },
    #[error("the request has {count} scatter/gather entries, but the queue allows {max}; ask for more in max_{}_sge", if *.side == Side::Send { "send" } else { "recv" })]
    TooManySges { side: Side, count: usize, max: u32 },
    #[error(
        "{len} bytes are to go inline, but the QP allows {max}; ask for more in max_inline_data"
    )]
    InlineTooLong { len: u64, max: u32 },
    #[error("only a SEND or WRITE can be inline")]
    InlineResponse,
    #[error("the inline data at {0:#x} is not readable")]
    InlineUnreadable(u64),
    #[error("a UD send needs an address handle")]
    NoDestination,
    #[error("the process is out of memory")]
    OutOfMemory,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            // mlx5 answers ENOMEM to whatever does not fit its send queue.
            Self::SendBeforeRts(_)
            | Self::QueueFull { .. }
            | Self::NeverSignaled { .. }
            | Self::QueueTooSmall { .. }
            | Self::TooManySges { side: Side::Send, .. }
            | Self::InlineTooLong { .. }
            | Self::OutOfMemory => ErrorKind::NoRoom,
            Self::InlineUnreadable(_) => ErrorKind::BadAddress,
            _ => ErrorKind::Invalid,
        }
    }

    /// The rule that the program has broken, unless bad luck or a probe for a limit can cause this too.
    pub fn rule(&self) -> Option<Rule> {
        Some(match self {
            Self::QueueFull { .. }
            | Self::OutOfMemory
            | Self::OverLimit { .. }
            | Self::NoTransition { from: QpState::Err, .. }
            | Self::WrongCurrentState { actual: QpState::Err, .. }
            | Self::SendBeforeRts(QpState::Err) => return None,
            Self::NoTransition { .. }
            | Self::MaskLacks { .. }
            | Self::MaskExceeds { .. }
            | Self::WrongCurrentState { .. }
            | Self::StillDraining
            | Self::SendBeforeRts(_)
            | Self::ReceiveInReset => Rule::CallOrder,
            Self::NeverSignaled { .. } => Rule::SignalSometimes,
            Self::QueueTooSmall { .. } | Self::TooManySges { .. } | Self::InlineTooLong { .. } => {
                Rule::QueueLimits
            }
            _ => Rule::ValidArguments,
        })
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

    /// Like [`Self::check_range`], where `max` is a limit of the device.
    pub fn check_limit<T: Into<u64>>(
        name: &'static str,
        value: T,
        min: T,
        max: T,
    ) -> Result<(), Self> {
        let (value, min, max) = (value.into(), min.into(), max.into());
        Self::check_range(name, value, min, max).or(Err(Self::OverLimit { name, value, min, max }))
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        Self::OutOfMemory
    }
}
