//! Why a key does not reach the memory that a request names.

use std::fmt;

use crate::{Access, Key, Loss, Memory, PdId, Region, Rule, Sge};

/// An access that has failed. Its text ends with the region, so that an owner can follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyError {
    named: Sge,
    region: Option<Region>,
    pd: PdId,
    needed: Access,
    is_remote: bool,
    loss: Option<Loss>,
}

enum Reason {
    OtherPd,
    Rights,
    Before(u64),
    Past(u128),
    Unmapped,
}

impl KeyError {
    pub fn new(named: Sge, region: Option<Region>, pd: PdId, needed: Access) -> Self {
        Self { named, region, pd, needed, is_remote: false, loss: None }
    }

    pub(crate) fn with_loss(self, memory: &impl Memory) -> Self {
        let Sge { iova, len, key } = self.named;
        let at = self.region.and_then(|it| it.resolve(self.pd, self.needed, iova, len));
        Self { loss: at.and_then(|at| memory.loss(key, at)), ..self }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss.is_some()
    }

    pub(crate) fn remote(self) -> Self {
        Self { is_remote: true, ..self }
    }

    fn reason(&self, region: Region) -> Reason {
        let end = |start: u64, len: u64| u128::from(start) + u128::from(len);
        let Sge { iova, len, .. } = self.named;
        match end(iova, len.into()).saturating_sub(end(region.iova, region.size())) {
            _ if region.pd != self.pd => Reason::OtherPd,
            _ if !region.access.contains(self.needed) => Reason::Rights,
            _ if iova < region.iova => Reason::Before(region.iova - iova),
            0 => Reason::Unmapped,
            bytes => Reason::Past(bytes),
        }
    }

    /// Whether the key is at fault, rather than the memory behind it.
    pub fn is_denied(&self) -> bool {
        self.region.is_none_or(|region| !matches!(self.reason(region), Reason::Unmapped))
    }

    pub(crate) fn is_unreadable(&self, memory: &impl Memory) -> bool {
        let Sge { iova, len, .. } = self.named;
        [iova, iova.wrapping_add(u64::from(len) - 1)].into_iter().any(|iova| {
            let byte = self.region.and_then(|it| it.resolve(self.pd, self.needed, iova, 1));
            byte.is_none_or(|byte| memory.read(byte.start(), &mut [0]).is_err())
        })
    }

    pub(crate) fn rule(&self) -> Rule {
        match (self.is_denied(), self.is_remote) {
            (false, _) => Rule::StaleRegistration,
            (true, true) => Rule::RemoteKey,
            (true, false) => Rule::LocalKey,
        }
    }

    pub fn advice(&self) -> &'static str {
        match self.region.map(|region| self.reason(region)) {
            None if self.named.key.window().is_some() => {
                "the window may be unbound, invalidated, or bound on another QP"
            }
            None => "it may have been deregistered, or mixed up on its way here",
            Some(Reason::OtherPd) => "a key works only with QPs of its own PD",
            Some(Reason::Rights) => "add that flag where the key is made",
            Some(Reason::Before(_) | Reason::Past(_)) => "check the address and the length",
            Some(Reason::Unmapped) if self.is_lost() => {
                "a key keeps the old pages, so deregister memory before giving it up, and register \
                 the new"
            }
            Some(Reason::Unmapped) => "deregister memory before freeing or protecting it",
        }
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.named.key;
        let Some(region) = self.region else {
            return match self.is_remote {
                true => write!(f, "rkey {key} matches no region or window"),
                false => write!(f, "lkey {key} matches no region"),
            };
        };
        let plural = |count: u128| if count == 1 { "" } else { "s" };
        match self.reason(region) {
            Reason::OtherPd => {
                write!(f, "the QP is in pd {}, but pd {} has ", self.pd.0, region.pd.0)
            }
            Reason::Rights => write!(f, "{} is missing from ", self.needed - region.access),
            Reason::Before(bytes) => {
                write!(f, "it starts {bytes} byte{} before ", plural(bytes.into()))
            }
            Reason::Past(bytes) => write!(f, "it ends {bytes} byte{} past ", plural(bytes)),
            Reason::Unmapped => f.write_str(match self.loss {
                Some(Loss::Unmapped) => "munmap, free or the like has unmapped memory of ",
                Some(Loss::Replaced) => "a new mapping has replaced memory of ",
                Some(Loss::Moved) => "mremap or realloc has moved memory of ",
                Some(Loss::Discarded) => "madvise, free or the like has discarded memory of ",
                None => "memory has been unmapped or protected inside ",
            }),
        }?;
        let (kind, number) = Key::window(key).map_or(("mr", key.place()), |number| ("mw", number));
        write!(f, "{kind} {number} ({} bytes at {:#x})", region.size(), region.iova)
    }
}
