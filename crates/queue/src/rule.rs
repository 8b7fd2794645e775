//! The rules of verbs that a program can break. `docs/rules.md` has each with its source.

use std::fmt;

macro_rules! rules {
    ($($variant:ident $id:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Rule { $($variant),+ }

        impl Rule {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Scripts depend on it, so it never changes.
            pub fn id(self) -> &'static str {
                match self { $(Self::$variant => $id),+ }
            }
        }
    };
}

rules! {
    DestroyObjects "destroy-objects",
    DestroyOrder "destroy-order",
    UseAfterDestroy "use-after-destroy",
    AckOnce "ack-once",
    DrainEvents "drain-events",
    ValidArguments "valid-arguments",
    CallOrder "call-order",
    ForkFirst "fork-first",
    SingleThread "single-thread",
    QueueLimits "queue-limits",
    SignalSometimes "signal-sometimes",
    CqSize "cq-size",
    DrainQp "drain-qp",
    LocalKey "local-key",
    RemoteKey "remote-key",
    StaleRegistration "stale-registration",
    ReceiveSize "receive-size",
    ReceiveFirst "receive-first",
    PeerSettings "peer-settings",
    PathMtu "path-mtu",
    ReadDepth "read-depth",
    BufferOwnership "buffer-ownership",
    ReleaseInFlight "release-in-flight",
    AwaitCompletion "await-completion",
    AbandonedRequest "abandoned-request",
    PollBeforeReading "poll-before-reading",
    Fence "fence",
    QpOrder "qp-order",
    RelaxedOrder "relaxed-order",
    LastByte "last-byte",
    CompletionOrder "completion-order",
    UndefinedFields "undefined-fields",
    ArmThenPoll "arm-then-poll",
    EmptyWakeUp "empty-wake-up",
    AtomicScope "atomic-scope",
    DatagramLoss "datagram-loss",
    CmOrder "cm-order",
    QpnReuse "qpn-reuse",
}

impl Rule {
    pub fn with_id(id: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|rule| rule.id() == id)
    }
}

/// As it ends a message.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.id())
    }
}
