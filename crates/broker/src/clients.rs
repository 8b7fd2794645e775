//! The connections that the broker serves, and the processes behind them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use control::connection::{Connection, Delivery};
use control::protocol::{CallId, FromBroker, Identity, MAX_PEER_INFO_FDS, Reach, Refusal, Reply};
use control::{MemberKey, Owner, RunId};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::FallocateFlags;
use serde::Serialize;
use wire::Slot;

use crate::group::refusal;
use crate::other_users::OtherUser;

/// Never reused, so a late event for a client that has gone finds nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(u64);

impl From<ClientId> for MemberKey {
    fn from(ClientId(id): ClientId) -> Self {
        Self(id)
    }
}

impl From<MemberKey> for ClientId {
    fn from(MemberKey(id): MemberKey) -> Self {
        Self(id)
    }
}

/// What the poller reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener,
    Netlink,
    Qp1,
    Socket(ClientId),
    /// The client's pidfd.
    Exit(ClientId),
}

impl Source {
    pub fn token(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Netlink => 1,
            Self::Qp1 => u64::MAX,
            Self::Socket(ClientId(id)) => 2 * id,
            Self::Exit(ClientId(id)) => 2 * id + 1,
        }
    }

    pub fn from_token(token: u64) -> Self {
        match token {
            0 => Self::Listener,
            1 => Self::Netlink,
            u64::MAX => Self::Qp1,
            _ if token.is_multiple_of(2) => Self::Socket(ClientId(token / 2)),
            _ => Self::Exit(ClientId(token / 2)),
        }
    }

    pub fn watch(self, poller: &OwnedFd, fd: impl std::os::fd::AsFd) -> io::Result<()> {
        Ok(epoll::add(poller, fd, EventData::new_u64(self.token()), EventFlags::IN)?)
    }
}

pub struct Client {
    pub connection: Connection,
    /// Whether versions have been exchanged.
    pub greeted: bool,
    pub slot: Option<Slot>,
    pub other_user: Option<OtherUser>,
}

/// A client that is a process with a slot, or the monitor of a run.
pub struct Member {
    pub owner: Owner,
    pub run: Option<RunId>,
    pub outer_runs: Vec<RunId>,
    /// A monitor has none.
    pub record_file: Option<OwnedFd>,
    pub pidfd: Option<OwnedFd>,
}

impl Member {
    /// Its own run, then those that enclose it.
    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        self.run.iter().chain(&self.outer_runs).copied()
    }
}

pub struct PeerInfo {
    pub bytes: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

/// A client that holds a slot.
pub struct Process {
    pub client: ClientId,
    pub peer_info: Rc<PeerInfo>,
    pub reach: Reach,
    /// Those to whom it has been introduced.
    pub peers: HashSet<Slot>,
}

pub struct Clients {
    pub poller: OwnedFd,
    last_id: u64,
    by_id: HashMap<ClientId, Client>,
    pub processes: HashMap<Slot, Process>,
    pub members: BTreeMap<ClientId, Rc<Member>>,
    /// Those whose connection has failed, to be removed after the current batch of events.
    pub failed: Vec<ClientId>,
}

impl Clients {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            poller: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            last_id: 0,
            by_id: HashMap::new(),
            processes: HashMap::new(),
            members: BTreeMap::new(),
            failed: Vec::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&mut self, id: ClientId) -> Option<&mut Client> {
        self.by_id.get_mut(&id)
    }

    pub fn other_user(&self, id: ClientId) -> Option<OtherUser> {
        self.by_id.get(&id)?.other_user
    }

    /// `None` unless the client is a process.
    pub fn record_file(&self, id: ClientId) -> Option<&OwnedFd> {
        self.members.get(&id)?.record_file.as_ref()
    }

    /// Starts to serve a connection, unless it is another user's or cannot be watched.
    pub fn admit(&mut self, socket: OwnedFd) {
        let user = rustix::process::geteuid().as_raw();
        if os::unix::peer_uid(&socket).ok() != Some(user) {
            return;
        }
        self.last_id += 1;
        let id = ClientId(self.last_id);
        let mut connection = Connection::new(socket);
        if connection.watch(&self.poller, Source::Socket(id).token()).is_ok() {
            self.by_id
                .insert(id, Client { connection, greeted: false, slot: None, other_user: None });
        }
    }

    /// Makes a client the process in `slot`.
    pub fn attach(
        &mut self,
        id: ClientId,
        slot: Slot,
        identity: Identity,
        mut fds: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let client = self.by_id.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if self.members.contains_key(&id)
            || identity.peer_info_fds > fds.len().min(MAX_PEER_INFO_FDS)
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut own_fds = fds.split_off(identity.peer_info_fds).into_iter();
        let (record_file, pidfd) =
            (own_fds.next().ok_or(io::ErrorKind::InvalidData)?, own_fds.next());
        // Only a memfd has seals, and reading one never blocks.
        rustix::fs::fcntl_get_seals(&record_file)?;
        if let Some(pidfd) = &pidfd {
            Source::Exit(id).watch(&self.poller, pidfd)?;
        }
        let Identity { owner, run, outer_runs, .. } = identity;
        let member = Member { owner, run, outer_runs, record_file: Some(record_file), pidfd };
        self.members.insert(id, member.into());
        client.slot = Some(slot);
        let peer_info = Rc::new(PeerInfo { bytes: identity.peer_info, fds });
        self.processes.insert(
            slot,
            Process { client: id, peer_info, reach: identity.reach, peers: HashSet::new() },
        );
        Ok(())
    }

    /// Forgets a client, and returns the slot that it held and how far it reached.
    pub fn remove(&mut self, id: ClientId) -> Option<(Slot, Reach)> {
        let client = self.by_id.remove(&id)?;
        client.connection.close(&self.poller);
        if let Some(pidfd) = self.members.remove(&id).as_ref().and_then(|it| it.pidfd.as_ref()) {
            // Others may hold the same open file, which would keep it in the poller.
            let _ = epoll::delete(&self.poller, pidfd);
        }
        let slot = client.slot?;
        let process = self.processes.remove(&slot)?;
        process.peer_info.fds.first().map(zero_second_half);
        for peer in process.peers {
            let Some(Process { client, peers, .. }) = self.processes.get_mut(&peer) else {
                continue;
            };
            peers.remove(&slot);
            let client = *client;
            self.send(client, &FromBroker::PeerLeft(slot), &[], Delivery::Reliable);
        }
        Some((slot, process.reach))
    }

    pub fn send(
        &mut self,
        id: ClientId,
        message: &impl Serialize,
        fds: &[BorrowedFd<'_>],
        delivery: Delivery,
    ) {
        self.write(id, |connection| connection.send(message, fds, delivery));
    }

    pub fn reply(
        &mut self,
        id: ClientId,
        call: CallId,
        reply: Result<Reply, Refusal>,
        fds: &[BorrowedFd<'_>],
    ) {
        self.send(id, &FromBroker::Reply(call, reply), fds, Delivery::Reliable);
    }

    /// Sends to every process.
    pub fn broadcast(&mut self, message: &impl Serialize, delivery: Delivery) {
        for id in self.processes.values().map(|process| process.client).collect::<Vec<_>>() {
            self.send(id, message, &[], delivery);
        }
    }

    pub fn flush(&mut self, id: ClientId) {
        self.write(id, Connection::flush);
    }

    fn write(&mut self, id: ClientId, write: impl FnOnce(&mut Connection) -> io::Result<()>) {
        let Some(Client { connection, .. }) = self.by_id.get_mut(&id) else { return };
        let token = Source::Socket(id).token();
        let Err(error) = write(connection).and_then(|()| connection.watch(&self.poller, token))
        else {
            return;
        };
        // A client that is told nothing would come back and ask again, until its timeout.
        let _ = connection.send(&FromBroker::Dismissed(refusal(error)), &[], Delivery::Reliable);
        self.failed.push(id);
    }
}

/// Calls off the direct copies that peers were about to make to a process that has ended. The second
/// half of its doorbell's file has their address ranges, which the kernel reads as it copies.
fn zero_second_half(file: &OwnedFd) -> io::Result<()> {
    let half = rustix::fs::fstat(file)?.st_size as u64 / 2;
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, flags, half, half)?)
}
