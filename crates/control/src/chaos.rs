//! The freedoms of a NIC that `--chaos` makes use of.

use std::fmt;
use std::str::FromStr;

use queue::Rule;

use crate::{choose, parse_list};

macro_rules! kinds {
    ($($variant:ident $name:literal $rule:ident $assumption:literal $fix:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ChaosKind { $($variant),+ }

        impl ChaosKind {
            /// A failure that two of them can cause is better explained by the earlier.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            /// What a program has broken if this kind makes it fail.
            pub fn rule(self) -> Rule {
                match self { $(Self::$variant => Rule::$rule),+ }
            }

            /// It reads after "the program relies on".
            pub fn assumption(self) -> &'static str {
                match self { $(Self::$variant => $assumption),+ }
            }

            pub fn usual_fix(self) -> &'static str {
                match self { $(Self::$variant => $fix),+ }
            }
        }
    };
}

kinds! {
    Late "late" AwaitCompletion
        "a request being carried out as soon as it is posted"
        "wait for its completion before telling anybody, or send the news on the same QP";
    Poison "poison" UndefinedFields
        "a field that a completion does not define, or an event that it has acknowledged"
        "after an error use only wr_id, status, qp_num and vendor_err, and copy an event before acknowledging it";
    SmallReceives "small-receives" PollBeforeReading
        "a receive's data being in its buffer before its completion is polled"
        "poll the CQ first, or use a WRITE";
    Atomics "atomics" AtomicScope
        "a peer's atomics being atomic against the processor's"
        "change the word only by RDMA atomics, through a QP to itself if need be";
    DatagramLoss "datagram-loss" DatagramLoss
        "every UD or UC message arriving"
        "resend after a timeout, or use RC";
    QpnReuse "qpn-reuse" QpnReuse
        "a destroyed QP's number not being used again"
        "forget the number when the QP is destroyed, and tell connections apart by a value of your own";
    RelaxedOrder "relaxed-order" RelaxedOrder
        "the order of WRITEs into a region with relaxed ordering"
        "register the flag without IBV_ACCESS_RELAXED_ORDERING, or announce the data with a SEND or immediate data";
    Pieces "pieces" LastByte
        "a long message appearing all at once"
        "watch its last byte, or wait for a completion";
    ReadOrder "read-order" Fence
        "a READ being finished before the next request on its QP begins"
        "set IBV_SEND_FENCE on that request, or wait for the READ";
    CmTiming "cm-timing" CmOrder
        "when a CM event comes, compared with data or with the return of a call"
        "be ready for messages from rdma_accept on, and for an event from the moment of the call that causes it";
    EmptyWakeUps "empty-wake-ups" EmptyWakeUp
        "there being a completion for each event of a CQ"
        "arm the CQ again and go on waiting if a poll finds nothing";
    Arming "arming" ArmThenPoll
        "no completion coming between its last poll and arming the CQ"
        "arm first, and then poll until the CQ is empty";
    Early "early" ReceiveFirst
        "posting a receive in time for a message that may be on its way already"
        "post the receive before doing what lets the peer send, or set rnr_retry to 7";
    QpOrder "qp-order" QpOrder
        "an order between requests on different QPs"
        "post both on one QP, or wait for the first to complete";
    Bursts "bursts" CqSize
        "completions coming a few at a time"
        "make the CQ as large as all that can be outstanding, and poll until it is empty";
    ReplyFirst "reply-first" CompletionOrder
        "a request completing before the peer's reply to it"
        "wait for both completions, in either order";
    Stall "stall" AbandonedRequest
        "a request being over after some time, though it had not completed"
        "allow for the QP's timeout and retries, or move the QP to ERR and drain it before giving up";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChaosKinds(u32);

impl ChaosKinds {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << ChaosKind::ALL.len()) - 1);

    #[inline]
    pub fn contains(self, kind: ChaosKind) -> bool {
        self.0 & 1 << kind as u32 != 0
    }

    pub fn with(self, kind: ChaosKind) -> Self {
        Self(self.0 | 1 << kind as u32)
    }

    pub fn without(self, kind: ChaosKind) -> Self {
        Self(self.0 & !(1 << kind as u32))
    }

    pub fn iter(self) -> impl Iterator<Item = ChaosKind> {
        ChaosKind::ALL.iter().copied().filter(move |kind| self.contains(*kind))
    }
}

/// One word of a list of kinds.
enum Item {
    Add(ChaosKinds),
    LeaveOut(ChaosKind),
}

impl FromStr for Item {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = |name| {
            choose(name, ChaosKind::ALL, ChaosKind::name)
                .map_err(|names| format!("{names}; or all, none, or no-KIND"))
        };
        let text = text.to_lowercase().replace('_', "-");
        match (&*text, text.strip_prefix("no-").or(text.strip_prefix('-'))) {
            ("all", _) => Ok(Self::Add(ChaosKinds::ALL)),
            ("none", _) => Ok(Self::Add(ChaosKinds::NONE)),
            (_, Some(name)) => kind(name).map(Self::LeaveOut),
            (name, None) => kind(name).map(|kind| Self::Add(ChaosKinds::NONE.with(kind))),
        }
    }
}

/// A list that only leaves kinds out means all the others.
impl FromStr for ChaosKinds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut added, mut left_out) = (None, Self::NONE);
        for item in parse_list(text, ',')? {
            match item {
                Item::Add(kinds) => added.get_or_insert(Self::NONE).0 |= kinds.0,
                Item::LeaveOut(kind) => left_out = left_out.with(kind),
            }
        }
        Ok(Self(added.unwrap_or(Self::ALL).0 & !left_out.0))
    }
}

impl fmt::Display for ChaosKinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NONE => f.write_str("none"),
            Self::ALL => f.write_str("all"),
            some => f.write_str(&some.iter().map(ChaosKind::name).collect::<Vec<_>>().join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_picks_kinds_or_leaves_them_out() {
        let parse = |text: &str| text.parse::<ChaosKinds>();
        assert_eq!(parse(" Stall, QP_ORDER ,").unwrap().to_string(), "qp-order,stall");
        assert_eq!(parse("late,stall,no-stall").unwrap().to_string(), "late");
        for text in ["no-late", "all,-late", "NO_LATE,all"] {
            assert_eq!(parse(text), Ok(ChaosKinds::ALL.without(ChaosKind::Late)));
        }
        assert_eq!(parse("none"), Ok(ChaosKinds::NONE));
        assert!(parse("no-lait").unwrap_err().contains("late, poison"));
    }
}
