//! What a program has done wrong, for `softverbs run --report` and `--strict`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Name, Owner};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub device: Option<Name>,
    /// The type of the object.
    pub subject: String,
    pub owner: Owner,
    /// One line, which repeats all the rest.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FindingKind {
    Leak,
    /// More events were acknowledged than fetched.
    ExcessAck,
}

impl FindingKind {
    const ALL: [Self; 2] = [Self::Leak, Self::ExcessAck];

    pub fn name(self) -> &'static str {
        match self {
            Self::Leak => "leak",
            Self::ExcessAck => "excess-ack",
        }
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for FindingKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::choose(text, &Self::ALL, Self::name)
    }
}
