//! XRC domains, which join target QPs to the SRQs that they serve.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use os::fork::PerProcess;
use queue::{SharedReceives, SrqDomain};
use rustix::fs::OFlags;

use super::Number;
use crate::{Context, Error, Kind, Result, lock};

#[derive(Default)]
pub(crate) struct Domain {
    /// By number.
    pub srqs: Mutex<HashMap<u32, Weak<dyn SharedReceives>>>,
}

impl SrqDomain for Domain {
    fn find(&self, number: u32) -> Option<Arc<dyn SharedReceives>> {
        lock(&self.srqs).get(&number)?.upgrade()
    }
}

/// An interface, a file system and an inode.
type FileId = (u32, u64, u64);

/// The domains that files stand for.
static DOMAINS: PerProcess<Mutex<HashMap<FileId, Weak<Domain>>>> = PerProcess::new();

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Xrcd(Arc<Shared>);

struct Shared {
    domain: Arc<Domain>,
    number: Number,
    context: Context,
}

impl Xrcd {
    /// Within a process, all who name the same file get the same domain.
    pub fn open(context: &Context, file: Option<BorrowedFd>, flags: OFlags) -> Result<Self> {
        let (number, mut domain) = (context.number(Kind::Xrcd)?, Arc::default());
        if let Some(status) = file.map(rustix::fs::fstat).transpose()? {
            let mut domains = lock(DOMAINS.get());
            domains.retain(|_, domain| domain.strong_count() > 0);
            let name = (context.device().interface(), status.st_dev, status.st_ino);
            match domains.get(&name).and_then(Weak::upgrade) {
                Some(_) if flags.contains(OFlags::EXCL) => return Err(Error::XrcdExists),
                Some(known) => domain = known,
                None if !flags.contains(OFlags::CREATE) => return Err(Error::NoXrcd),
                None => drop(domains.insert(name, Arc::downgrade(&domain))),
            }
        }
        Ok(Self(Arc::new(Shared { domain, number, context: context.clone() })))
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.0.domain
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub fn retire(&self) -> Result<()> {
        self.number().check_unused(&self.0)
    }
}
