//! How `softverbs run` keeps a broker for its program, and hears of that program's findings.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::Shutdown;

use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::patience::Patience;
use crate::protocol::{Call, CallId, FromBroker, ToBroker};
use crate::records::Snapshot;
use crate::rendezvous::{self, lost_or_io};
use crate::{Finding, Owner, Result, Settings, owner};

/// Keeps the broker from exiting, and starts one if there is none.
///
/// Call [`Self::receive`] when its descriptor polls readable. If that fails, make a new keeper:
/// the run's processes leave that to the run, so that the broker is never the program's child.
pub struct Keeper {
    connection: Connection,
    buffer: Buffer,
}

/// What the keeper of an audited run hears.
pub enum Tidings {
    Findings(Vec<Finding>),
    /// A process has ended or closed its last device, and left these records.
    Departed(Owner, Box<Snapshot>),
}

impl Keeper {
    pub fn hold(settings: &Settings) -> Result<Self> {
        Self::start(settings, false)
    }

    /// Like [`Self::hold`], and asks for [`Tidings`].
    pub fn audit(settings: &Settings) -> Result<Self> {
        Self::start(settings, true)
    }

    fn start(settings: &Settings, audit: bool) -> Result<Self> {
        let mut connection = rendezvous::meet(settings, Duration::ZERO)?;
        if let Some(run) = settings.run {
            let (keep, pidfd) =
                (ToBroker::Keep { run, owner: Owner::this_process(), audit }, owner::own_pidfd());
            let pidfd = pidfd.as_ref().map(AsFd::as_fd);
            // If the broker has gone already, `receive` says so.
            let _ = connection.send(&keep, pidfd.as_slice(), Delivery::Reliable);
        }
        Ok(Self { connection, buffer: Buffer::default() })
    }

    /// Hands over what is waiting, without blocking. An error means that the broker is gone.
    pub fn receive(&mut self, mut handle: impl FnMut(Tidings)) -> Result<()> {
        while let Some(envelope) = self.connection.receive(&mut self.buffer).map_err(lost_or_io)? {
            interpret(envelope)?.into_iter().for_each(&mut handle);
        }
        Ok(())
    }

    /// Hands over all that is yet to be told of the processes that have ended by now.
    pub fn settle(&mut self, mut handle: impl FnMut(Tidings)) -> Result<()> {
        let call = ToBroker::Call(CallId::default(), Call::Settle);
        self.connection.send(&call, &[], Delivery::Reliable).map_err(lost_or_io)?;
        loop {
            let patience = &mut Patience::new();
            let envelope = rendezvous::next_message(&self.connection, &mut self.buffer, patience)?;
            let Some(tidings) = interpret(envelope)? else { return Ok(()) };
            handle(tidings);
        }
    }
}

fn interpret(envelope: Envelope<FromBroker>) -> Result<Option<Tidings>> {
    Ok(match envelope.message {
        FromBroker::Findings(findings) => Some(Tidings::Findings(findings)),
        FromBroker::Departed(owner) => {
            let ledger = envelope.fds.and_then(|mut fds| fds.pop()).ok_or(Errno::MFILE)?;
            Some(Tidings::Departed(owner, Snapshot::take(ledger)?.into()))
        }
        _ => None,
    })
}

/// Lets the broker tell the peers of the run's dead processes before the run ends. If the run is
/// the first process of a pid namespace, its exit kills the broker too.
impl Drop for Keeper {
    fn drop(&mut self) {
        // The broker closes its end once it has dealt with all that happened earlier.
        if rustix::net::shutdown(&self.connection, Shutdown::Write).is_ok() {
            let _ = rendezvous::sleep(Some(&self.connection), Patience::SLICE);
        }
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
