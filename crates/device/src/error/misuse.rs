//! Telling the program's own mistakes from bad luck, for `softverbs run --report` and `--strict`.
//!
//! Whatever a fault, a peer or a probe for a limit can cause is not misuse.

use cm::IdState;
use queue::{QpState, Rule};

use super::{Error, Refusal};

impl Error {
    /// The rule that the program has broken, if it surely has.
    pub(crate) fn rule(&self) -> Option<Rule> {
        Some(match self {
            Self::Queue(error) => return error.rule(),
            Self::Cm(Refusal::State(cm::Error::IdState {
                state: IdState::Connect | IdState::Disconnect,
                ..
            })) => return None,
            Self::Inherited => Rule::ForkFirst,
            Self::Destroyed(_) => Rule::UseAfterDestroy,
            Self::Acknowledged | Self::IdOfAcknowledged => Rule::AckOnce,
            Self::Busy { .. } => Rule::DestroyOrder,
            Self::Advice(_) => Rule::LocalKey,
            Self::Cm(
                Refusal::State(cm::Error::IdState { .. }) | Refusal::NoQp | Refusal::AlreadyHas(_),
            )
            | Self::NotStarted(_)
            | Self::BuiltBeforeRts(QpState::Reset | QpState::Init | QpState::Rtr) => {
                Rule::CallOrder
            }
            Self::Null(_)
            | Self::Invalid { .. }
            | Self::OtherContext(_)
            | Self::Inaccessible { .. }
            | Self::ParentDomain { .. }
            | Self::WindowType
            | Self::XrcSrq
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
                | Refusal::TooDeep { most: queue::limits::MAX_RD_ATOMIC, .. },
            ) => Rule::ValidArguments,
            _ => return None,
        })
    }
}
