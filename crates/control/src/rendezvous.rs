//! Finding the broker, or starting one.
//!
//! Whoever binds the broker's name first starts it, and hands it the listening socket. So any
//! number of programs can start at once, and their connections wait in the backlog meanwhile.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use os::fork::Private;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::protocol::Version;
use crate::timeout::Timeout;
use crate::{Error, Result, Settings, agent, settings};

/// How often to look while somebody else is about to start the broker.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);
/// A broker that we start may be killed at once, but not time after time.
const MAX_STARTS: u32 = 3;

/// Connects to the broker and checks its user and version. If there is none after `deference`,
/// starts one.
pub(crate) fn meet(settings: &Settings, deference: Duration) -> Result<Connection> {
    let cluster = settings.cluster.as_deref().filter(|_| settings.is_other_node);
    if let Some(folder) = cluster.or(settings.as_other_user()) {
        return agent::enter(folder, settings.node);
    }
    let name = settings.broker_socket();
    let mut timeout = Timeout::new();
    let mut starts = 0;
    loop {
        let waited = timeout.spend()?;
        let mut socket = os::unix::connect(&name)?;
        if socket.is_none()
            && waited >= deference
            && let Some(listener) = os::unix::listen(&name)?.map(Private::new)
        {
            if starts == MAX_STARTS {
                return Err(Error::BrokerFails);
            }
            starts += 1;
            // Connected first, so that the broker never finds itself without a client.
            socket = os::unix::connect(&name)?;
            start(settings, &listener)?;
        }
        match socket.map(|socket| greet(socket, &name, &mut timeout)) {
            // A broker that has just seen its last client leave resets those who came too late.
            Some(Err(Error::Lost)) | None => sleep(None, LOOK_INTERVAL)?,
            Some(result) => return result,
        }
    }
}

fn start(settings: &Settings, listener: &impl AsFd) -> Result<()> {
    let executable = settings.executable.as_ref().ok_or(Error::NoExecutable)?;
    let instance = settings.instance.as_deref().map(|instance| (settings::INSTANCE, instance));
    os::daemon::spawn(executable, &["broker"], instance.as_slice(), listener.as_fd())
        .map_err(|cause| Error::Spawn { executable: executable.clone(), cause })
}

fn greet(socket: OwnedFd, name: &str, timeout: &mut Timeout) -> Result<Connection> {
    let owner = os::unix::peer_uid(&socket)?;
    if owner != rustix::process::geteuid().as_raw() {
        return Err(Error::ForeignBroker { socket: name.to_owned(), owner });
    }
    let mut connection = Connection::new(socket);
    let ours = Version::ours();
    connection.send(&ours, &[], Delivery::Reliable).map_err(lost_or_io)?;
    let theirs: Version = next_message(&connection, &mut Buffer::default(), timeout)?.message;
    if theirs != ours {
        return Err(Error::Version { ours, theirs });
    }
    Ok(connection)
}

/// Waits for a message on a connection that has no other reader.
pub(crate) fn next_message<T: DeserializeOwned>(
    connection: &Connection,
    buffer: &mut Buffer,
    timeout: &mut Timeout,
) -> Result<Envelope<T>> {
    loop {
        if let Some(envelope) = connection.receive(buffer).map_err(lost_or_io)? {
            return Ok(envelope);
        }
        timeout.spend()?;
        sleep(Some(connection), Timeout::SLICE)?;
    }
}

/// Sleeps until there is a message or a signal, for at most `limit`.
pub(crate) fn sleep(connection: Option<&Connection>, limit: Duration) -> Result<()> {
    let mut watched = connection.map(|connection| PollFd::new(connection, PollFlags::IN));
    match rustix::event::poll(watched.as_mut_slice(), Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub(crate) fn lost_or_io(error: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => Error::Lost,
        _ if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) => Error::DescriptorsInFlight,
        _ => Error::Io(error),
    }
}
