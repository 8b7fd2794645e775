//! Sending messages, and waiting for their replies.

use std::os::fd::BorrowedFd;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::{Client, State, meet};
use crate::connection::{Delivery, Envelope};
use crate::protocol::{Call, CallId, FromBroker, Refusal, Reply, ToBroker};
use crate::rendezvous::{self, lost_or_io};
use crate::timeout::Timeout;
use crate::{Error, Result, cm};

/// How long the RoCEv2 port's last holder gets to let go of it. A broker lingers for 100 ms.
const HANDOVER: Duration = Duration::from_millis(400);
const HANDOVER_LOOK: Duration = Duration::from_millis(10);

impl Client {
    /// Sends a message, and says whether it could. A failure is the reader's to find and repair.
    pub(super) fn post(&self, state: &mut State, message: &ToBroker) -> bool {
        // Without a connection these are dropped, since the next broker is told all that we hold.
        let untold = std::mem::take(&mut state.spares.untold);
        let Some(connection) = &mut state.connection else { return false };
        let mut send = |message: &ToBroker| connection.send(message, &[], Delivery::Reliable);
        let sent = cm::batches(&untold).try_for_each(|it| send(&it)).and_then(|()| send(message));
        if sent.and_then(|()| connection.watch(&self.poller, 0)).is_err() {
            let _ = rustix::net::shutdown(&*connection, rustix::net::Shutdown::Both);
            return false;
        }
        true
    }

    /// Gives another broker that is on its way out the time to free the RoCEv2 port, once.
    pub(super) fn call_for_port(&self, call: impl Fn() -> Call) -> Result<Reply> {
        loop {
            match self.ask(&call) {
                Err(Error::Refused(Refusal::PortLocked))
                    if self.port_locked_since.get_or_init(Instant::now).elapsed() < HANDOVER =>
                {
                    rendezvous::sleep(None, HANDOVER_LOOK)?
                }
                outcome => return outcome,
            }
        }
    }

    /// Makes a call, whether or not there is a reader yet.
    pub(super) fn ask(&self, call: impl Fn() -> Call) -> Result<Reply> {
        let mut state = self.lock();
        if state.attachment.is_none() {
            return Ok(self.call_as_reader(&mut state, call, &[])?.message);
        }
        drop(state);
        self.call(call)
    }

    /// Makes a call and waits for the reader to bring its reply. If the broker goes first, what
    /// it did has gone with it, so the next one is asked.
    pub(super) fn call(&self, call: impl Fn() -> Call) -> Result<Reply> {
        let mut timeout = Timeout::new();
        let mut state = self.lock();
        let id = state.next_call();
        loop {
            let asked = match state.calls.remove(&id) {
                Some(Some(Err(Error::Lost))) | None => false,
                Some(Some(outcome)) => return outcome,
                Some(None) => true,
            };
            timeout.spend()?;
            if state.connection.is_some() {
                if !asked {
                    self.post(&mut state, &ToBroker::Call(id, call()));
                }
                state.calls.insert(id, None);
            }
            let woken = self.changed.wait_timeout(state, Timeout::SLICE);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Makes a call before there is a reader, when the next message can only be its reply.
    pub(super) fn call_as_reader(
        &self,
        state: &mut State,
        call: impl Fn() -> Call,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Envelope<Reply>> {
        let mut timeout = Timeout::new();
        let id = state.next_call();
        loop {
            let answer = state.connection.as_mut().ok_or(Error::Lost).and_then(|connection| {
                let message = ToBroker::Call(id, call());
                connection.send(&message, fds, Delivery::Reliable).map_err(lost_or_io)?;
                rendezvous::next_message(connection, &mut state.buffer, &mut timeout)
            });
            match answer {
                Ok(Envelope { message: FromBroker::Reply(to, reply), fds }) if to == id => {
                    return Ok(Envelope { message: reply?, fds });
                }
                Ok(Envelope { message: FromBroker::Dismissed(why), .. }) => return Err(why.into()),
                Ok(_) => return Err(Error::Unexpected),
                Err(Error::Lost) => {
                    timeout.spend()?;
                    self.resume(state, meet(&self.settings)?)?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl State {
    fn next_call(&mut self) -> CallId {
        self.last_call.0 += 1;
        self.last_call
    }
}
