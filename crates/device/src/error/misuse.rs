//! Telling the program's own mistakes from bad luck, for `softverbs run --report` and `--strict`.
//!
//! Whatever a fault, a peer or a probe for a limit can cause is not misuse.

use cm::IdState;
use queue::QpState;

use super::{Error, Refusal};

impl Error {
    pub(crate) fn is_misuse(&self) -> bool {
        use queue::Error as Queue;
        match self {
            Self::Queue(
                Queue::QueueFull { .. }
                | Queue::OutOfMemory
                | Queue::OverLimit { .. }
                | Queue::NoTransition { from: QpState::Err, .. }
                | Queue::WrongCurrentState { actual: QpState::Err, .. }
                | Queue::SendBeforeRts(QpState::Err),
            ) => false,
            Self::Cm(Refusal::State(cm::Error::IdState { state, .. })) => {
                !matches!(state, IdState::Connect | IdState::Disconnect)
            }
            Self::Queue(_)
            | Self::Null(_)
            | Self::Invalid { .. }
            | Self::OtherContext(_)
            | Self::Inherited
            | Self::Destroyed(_)
            | Self::Acknowledged
            | Self::Busy { .. }
            | Self::Inaccessible { .. }
            | Self::NotStarted(_)
            | Self::BuiltBeforeRts(QpState::Reset | QpState::Init | QpState::Rtr)
            | Self::ParentDomain { .. }
            | Self::WindowType
            | Self::XrcSrq
            | Self::Advice(_)
            | Self::NotHostMemory
            | Self::DeviceMemoryAccess
            | Self::OutsideDeviceMemory { .. }
            | Self::UnalignedCopy { .. }
            | Self::NoGid
            | Self::GidMismatch { .. }
            | Self::Cm(
                Refusal::State(cm::Error::PrivateData { .. })
                | Refusal::NoScope(_)
                | Refusal::MixedFamilies(_)
                | Refusal::NoQp
                | Refusal::AlreadyHas(_)
                | Refusal::TooDeep { most: queue::limits::MAX_RD_ATOMIC, .. },
            ) => true,
            _ => false,
        }
    }
}
