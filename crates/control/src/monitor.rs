//! How `softverbs run` keeps a broker for its program, and hears of that program's findings.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::Shutdown;

use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::protocol::{Call, CallId, FromBroker, ToBroker};
use crate::records::Snapshot;
use crate::rendezvous::{self, lost_or_io};
use crate::stats::Totals;
use crate::timeout::Timeout;
use crate::{Finding, Owner, Result, Settings, owner};

/// Keeps the broker from exiting, and starts one if there is none.
///
/// Call [`Self::receive`] when its descriptor polls readable. If that fails, [renew](Self::renew) it:
/// the run's processes leave that to the run, so that the broker is never the program's child.
pub struct RunMonitor {
    connection: Connection,
    buffer: Buffer,
    audit: bool,
    /// The counters of the run's processes that have ended, which the next broker must be told.
    counted: Totals,
}

/// What the monitor of an audited run hears.
pub enum RunEvent {
    Findings(Vec<Finding>),
    /// A process has ended or closed its last device, and left these records.
    Departed(Owner, Box<Snapshot>),
}

impl RunMonitor {
    pub fn hold(settings: &Settings) -> Result<Self> {
        Self::start(settings, false, Totals::new())
    }

    /// A monitor of the next broker, in place of this one.
    pub fn renew(&self, settings: &Settings) -> Result<Self> {
        Self::start(settings, self.audit, self.counted.clone())
    }

    /// With `audit`, it asks for [`RunEvent`]. The broker begins with what the run has `counted` so far.
    pub fn start(settings: &Settings, audit: bool, counted: Totals) -> Result<Self> {
        let mut connection = rendezvous::meet(settings, Duration::ZERO)?;
        if let Some(run) = settings.run {
            let (owner, pidfd) = (Owner::this_process(None), owner::own_pidfd());
            let message = ToBroker::Monitor { run, owner, audit, counted: counted.clone() };
            let pidfd = pidfd.as_ref().map(AsFd::as_fd);
            // If the broker has gone already, `receive` says so.
            let _ = connection.send(&message, pidfd.as_slice(), Delivery::Reliable);
        }
        Ok(Self { connection, buffer: Buffer::default(), audit, counted })
    }

    /// Hands over what is waiting, without blocking. An error means that the broker is gone.
    pub fn receive(&mut self, mut handle: impl FnMut(RunEvent)) -> Result<()> {
        while let Some(envelope) = self.connection.receive(&mut self.buffer).map_err(lost_or_io)? {
            self.interpret(envelope)?.into_iter().for_each(&mut handle);
        }
        Ok(())
    }

    /// Hands over all that is yet to be told of the processes that have ended by now.
    pub fn flush_events(&mut self, mut handle: impl FnMut(RunEvent)) -> Result<()> {
        let call = ToBroker::Call(CallId::default(), Call::FlushEvents);
        self.connection.send(&call, &[], Delivery::Reliable).map_err(lost_or_io)?;
        loop {
            let timeout = &mut Timeout::new();
            let envelope = rendezvous::next_message(&self.connection, &mut self.buffer, timeout)?;
            if matches!(envelope.message, FromBroker::Reply(..)) {
                return Ok(());
            }
            self.interpret(envelope)?.into_iter().for_each(&mut handle);
        }
    }

    fn interpret(&mut self, envelope: Envelope<FromBroker>) -> Result<Option<RunEvent>> {
        Ok(match envelope.message {
            FromBroker::Findings(findings) => Some(RunEvent::Findings(findings)),
            FromBroker::Departed(owner) => {
                let record_file = envelope.fds.and_then(|mut fds| fds.pop()).ok_or(Errno::MFILE)?;
                Some(RunEvent::Departed(owner, Snapshot::take(record_file)?.into()))
            }
            FromBroker::Counted(totals) => {
                self.counted = totals;
                None
            }
            _ => None,
        })
    }
}

/// Lets the broker tell the peers of the run's dead processes before the run ends. If the run is
/// the first process of a pid namespace, its exit kills the broker too.
impl Drop for RunMonitor {
    fn drop(&mut self) {
        // The broker closes its end once it has dealt with all that happened earlier.
        if rustix::net::shutdown(&self.connection, Shutdown::Write).is_ok() {
            let mut end = [PollFd::new(&self.connection, PollFlags::RDHUP)];
            let _ = rustix::event::poll(&mut end, Timeout::SLICE.try_into().ok().as_ref());
        }
    }
}

impl AsFd for RunMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
