//! Typed messages over a socket, with a queue so that sending never blocks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use os::fork::Private;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Fits in a socket's default send buffer, and holds a host with thousands of interfaces.
const MAX_MESSAGE_LEN: usize = 192 * 1024;
/// With this many messages queued, [`Delivery::Lossy`] ones are dropped.
const LOSSY_BACKLOG: usize = 1 << 16;
/// With this many, the other side is given up.
const MAX_BACKLOG: usize = 1 << 18;

/// What may become of a message while the other side is not reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Reliable,
    /// It may be dropped, as a packet may.
    Lossy,
    /// It replaces any queued message that was also sent this way.
    Latest,
}

/// Room to receive any message. One serves many connections.
pub struct Buffer(Box<[u8]>);

impl Default for Buffer {
    fn default() -> Self {
        Self(vec![0; MAX_MESSAGE_LEN].into())
    }
}

/// A message and its descriptors, which are `None` if this process had no room for them.
pub struct Envelope<T> {
    pub message: T,
    pub fds: Option<Vec<OwnedFd>>,
}

struct Queued {
    bytes: Vec<u8>,
    fds: Vec<Private<OwnedFd>>,
    delivery: Delivery,
}

/// One end of the socket between a process and the broker. After an error it is of no more use.
pub struct Connection {
    socket: Private<OwnedFd>,
    backlog: VecDeque<Queued>,
    watched: Option<EventFlags>,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: Private::new(socket), backlog: VecDeque::new(), watched: None }
    }

    /// Sends a message or queues it. Call [`Self::watch`] afterwards.
    pub fn send(
        &mut self,
        message: &impl Serialize,
        fds: &[BorrowedFd<'_>],
        delivery: Delivery,
    ) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        if self.backlog.is_empty() && os::unix::send(&self.socket, &bytes, fds)? {
            return Ok(());
        }
        match delivery {
            Delivery::Lossy if self.backlog.len() >= LOSSY_BACKLOG => return Ok(()),
            Delivery::Latest => self.backlog.retain(|queued| queued.delivery != Delivery::Latest),
            _ if self.backlog.len() >= MAX_BACKLOG => {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            _ => {}
        }
        let fds = fds.iter().map(|fd| fd.try_clone_to_owned().map(Private::new));
        self.backlog.push_back(Queued { bytes, fds: fds.collect::<io::Result<_>>()?, delivery });
        Ok(())
    }

    /// Sends what now fits of the queue. Call [`Self::watch`] afterwards.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(Queued { bytes, fds, .. }) = self.backlog.front() {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            if !os::unix::send(&self.socket, bytes, &fds)? {
                break;
            }
            self.backlog.pop_front();
        }
        Ok(())
    }

    /// Has `poller` report `token` whenever there is something to receive or to flush.
    pub fn watch(&mut self, poller: impl AsFd, token: u64) -> io::Result<()> {
        let mut wanted = EventFlags::IN;
        wanted.set(EventFlags::OUT, !self.backlog.is_empty());
        match self.watched.replace(wanted) {
            None => epoll::add(poller, &self.socket, EventData::new_u64(token), wanted)?,
            Some(watched) if watched == wanted => {}
            Some(_) => epoll::modify(poller, &self.socket, EventData::new_u64(token), wanted)?,
        }
        Ok(())
    }

    /// Closes the connection, even if a child that has yet to `exec` shares the socket.
    pub fn close(self, poller: impl AsFd) {
        // Neither can fail in a way that matters to a socket which is about to go.
        let _ = epoll::delete(poller, &self.socket);
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }

    /// Whether it is open, and no message is waiting.
    pub fn is_read(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(0)
    }

    /// The next message, if one is waiting.
    pub fn receive<T: DeserializeOwned>(
        &self,
        buffer: &mut Buffer,
    ) -> io::Result<Option<Envelope<T>>> {
        let Some(received) = os::unix::receive(&self.socket, &mut buffer.0)? else {
            return Ok(None);
        };
        let message = postcard::from_bytes(&buffer.0[..received.len])
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        Ok(Some(Envelope { message, fds: received.fds }))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `messages` to a reader that only starts once the socket is full, and returns what
    /// it gets of them.
    fn past_a_full_socket(messages: impl Iterator<Item = (u32, Delivery)>) -> Vec<u32> {
        let (near, far) = os::unix::pair().unwrap();
        let (mut near, far) = (Connection::new(near), Connection::new(far));
        while near.backlog.is_empty() {
            near.send(&0u32, &[], Delivery::Reliable).unwrap();
        }
        messages.for_each(|(number, delivery)| near.send(&number, &[], delivery).unwrap());

        let (mut buffer, mut received) = (Buffer::default(), Vec::new());
        while let Some(Envelope { message, .. }) = far.receive::<u32>(&mut buffer).unwrap() {
            received.extend((message != 0).then_some(message));
            near.flush().unwrap();
        }
        received
    }

    #[test]
    fn only_the_latest_state_waits_for_a_stopped_reader() {
        let messages = [(1, Delivery::Latest), (2, Delivery::Reliable), (3, Delivery::Latest)];
        assert_eq!(past_a_full_socket(messages.into_iter()), [2, 3]);
    }

    #[test]
    fn a_flood_of_packets_is_cut_short_and_spares_the_rest() {
        let flood = std::iter::repeat_n((1, Delivery::Lossy), MAX_BACKLOG);
        let received = past_a_full_socket(flood.chain([(2, Delivery::Reliable)]));
        assert_eq!((received.len(), received.last()), (LOSSY_BACKLOG, Some(&2)));
    }
}
