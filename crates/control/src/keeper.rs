//! How `softverbs run` keeps a broker for its program.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::Shutdown;

use crate::connection::Connection;
use crate::patience::Patience;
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

/// Lets the broker tell the peers of the run's dead processes before the run ends. If the run is
/// the first process of a pid namespace, its exit kills the broker too.
impl Drop for Keeper {
    fn drop(&mut self) {
        // The broker closes its end once it has dealt with all that happened earlier.
        if rustix::net::shutdown(&self.0, Shutdown::Write).is_ok() {
            let _ = rendezvous::sleep(Some(&self.0), Patience::SLICE);
        }
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
