//! Why a call on a multicast group is refused.

use rustix::io::Errno;
use wire::Gid;

#[derive(Debug, thiserror::Error)]
pub enum MulticastError {
    #[error("{0} is not a multicast address")]
    NotAGroup(Gid),
    #[error("only a UD QP can use the multicast group {0}")]
    NotUd(Gid),
    #[error("the QP is not attached to {0}")]
    NotAttached(Gid),
    #[error("the QP is still attached to the multicast group {0}")]
    StillAttached(Gid),
    #[error("this process has reached the limit of {most} multicast groups")]
    TooManyGroups { most: usize },
    #[error("this process has reached the limit of {most} QPs in the group {group}")]
    TooManyQps { group: Gid, most: usize },
}

impl MulticastError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::NotAGroup(_) | Self::NotUd(_) | Self::NotAttached(_) => Errno::INVAL,
            Self::StillAttached(_) => Errno::BUSY,
            Self::TooManyGroups { .. } | Self::TooManyQps { .. } => Errno::NOMEM,
        }
    }
}
