//! How `softverbs run` keeps a broker for its program.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::connection::Connection;
use crate::{Result, Settings, rendezvous};

/// Keeps the broker from exiting, and starts one if there is none.
///
/// Its descriptor polls readable only once the broker has gone. Make a new keeper then: the
/// run's processes leave that to the run, so that the broker is never the program's child.
pub struct Keeper(Connection);

impl Keeper {
    pub fn hold(settings: &Settings) -> Result<Self> {
        rendezvous::meet(settings, Duration::ZERO).map(Self)
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
