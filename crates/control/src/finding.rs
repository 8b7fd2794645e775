//! What a program has done wrong, for `softverbs run --report` and `--strict`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Name, Owner};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// The id of a [`crate::Rule`].
    pub rule: String,
    pub device: Option<Name>,
    /// The type of the object.
    pub subject: String,
    pub owner: Owner,
    pub message: String,
    /// Under `--backtrace`, where the object was created or the call was made, innermost first.
    pub stack: Vec<Frame>,
}

/// A call, by its address in a program's or library's file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    pub module: String,
    pub address: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FindingKind {
    Leak,
    /// More events were acknowledged than fetched.
    ExcessAck,
    /// A call or a request that only a mistake of the program can make fail.
    Misuse,
}

impl FindingKind {
    pub const ALL: [Self; 3] = [Self::Leak, Self::Misuse, Self::ExcessAck];

    pub fn name(self) -> &'static str {
        match self {
            Self::Leak => "leak",
            Self::Misuse => "misuse",
            Self::ExcessAck => "excess-ack",
        }
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
