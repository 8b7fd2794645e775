//! A process's connection to the broker.

mod calls;
mod inspection;
mod reader;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use os::fork::Private;
use os::in_flight::InFlightFds;
use rustix::event::epoll;
use rustix::io::Errno;
use wire::Slot;

pub use self::reader::Notice;
use crate::cm::{self, Holdings};
use crate::connection::{Buffer, Connection};
use crate::multicast::KnownGroups;
use crate::protocol::{
    Call, CallId, Identity, MAX_PEER_INFO_FDS, PortStatus, Reach, Reply, ToBroker,
};
use crate::records::RecordFile;
use crate::spares::Spares;
use crate::{
    ActiveFaults, CmAction, Error, Finding, Host, Members, MulticastGroup, Owner, PortClaim,
    PortHolder, Result, Settings, owner, rendezvous,
};

/// How long a process leaves it to its run to start a broker. The run may have ended.
const DEFERENCE_TO_RUN: Duration = Duration::from_millis(500);
/// The most findings in one message.
const FINDINGS_BATCH: usize = 16;

/// What a process shows its peers. The broker only keeps it and hands it on.
#[derive(Debug, Default)]
pub struct PeerInfo {
    pub bytes: Vec<u8>,
    /// At most [`MAX_PEER_INFO_FDS`]. When the process ends, the second half of the first file is zeroed.
    pub fds: Vec<OwnedFd>,
}

pub struct Welcome {
    pub slot: Slot,
    pub host: Host,
    pub owner: Owner,
    pub record_file: Arc<RecordFile>,
    /// Those of the process's run.
    pub faults: ActiveFaults,
    /// The process's place in its run, from 1.
    pub ordinal: u32,
    /// Whether the run wants [`Client::report`] to be called.
    pub audited: bool,
}

/// A connection to the broker.
///
/// After [`attach`](Self::attach), one thread is the reader. It polls [`as_fd`](Self::as_fd) and
/// calls [`receive`](Self::receive) and [`reconnect`](Self::reconnect), but makes no call that waits
/// for a reply. Other threads may. No send ever blocks, and no wait exceeds a few seconds.
pub struct Client {
    settings: Settings,
    /// Watches whichever connection is current, for reading and for room to flush.
    poller: Private<OwnedFd>,
    state: Mutex<State>,
    /// Signalled for each reply, and when the connection is lost or made again.
    changed: Condvar,
    /// When this process first found the RoCEv2 port in the hands of another softverbs.
    port_locked_since: OnceLock<Instant>,
}

struct State {
    /// `None` from the loss of one broker until `reconnect` finds the next.
    connection: Option<Connection>,
    buffer: Buffer,
    attachment: Option<Attachment>,
    holdings: Holdings,
    spares: Spares,
    known_groups: KnownGroups,
    last_call: CallId,
    /// The calls that somebody waits for, each with its outcome once that is known.
    calls: HashMap<CallId, Option<Result<Reply>>>,
}

/// What the next broker must be told.
struct Attachment {
    slot: Slot,
    /// Keeps the sockets on the RoCEv2 port open. It goes before the lease, which a new broker
    /// waits for.
    in_flight: Option<InFlightFds>,
    _lease: Private<OwnedFd>,
    identity: Identity,
    identity_fds: Vec<Private<OwnedFd>>,
    host: Host,
}

impl Client {
    /// Connects to this user's broker, which is started if there is none.
    pub fn connect(settings: &Settings) -> Result<Self> {
        let (client, mut connection) = (Self::without_broker(settings)?, meet(settings)?);
        connection.watch(&client.poller, 0)?;
        client.lock().connection = Some(connection);
        Ok(client)
    }

    /// It is as if its broker had just gone.
    pub fn without_broker(settings: &Settings) -> Result<Self> {
        let poller = Private::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let state = Mutex::new(State {
            connection: None,
            buffer: Buffer::default(),
            attachment: None,
            holdings: Holdings::default(),
            spares: Spares::default(),
            known_groups: KnownGroups::default(),
            last_call: CallId::default(),
            calls: HashMap::new(),
        });
        Ok(Self {
            settings: settings.clone(),
            poller,
            state,
            changed: Condvar::new(),
            port_locked_since: OnceLock::new(),
        })
    }

    /// The interfaces and GID tables as they are now.
    pub fn host(&self) -> Result<Host> {
        let Reply::Host(host) = self.ask(|| Call::Host)? else { return Err(Error::Unexpected) };
        Ok(host)
    }

    /// Whether the RoCEv2 port is open or could be. Asking does not open it.
    pub fn port_status(&self) -> Result<PortStatus> {
        match self.call_for_port(|| Call::PortStatus)? {
            Reply::PortStatus(status) => Ok(status),
            _ => Err(Error::Unexpected),
        }
    }

    /// Leases a slot, and makes this process known to others by `peer_info`. Call it once.
    pub fn attach(&self, peer_info: PeerInfo) -> Result<Welcome> {
        assert!(peer_info.fds.len() <= MAX_PEER_INFO_FDS);
        let Settings { link, local, ref devices, .. } = self.settings;
        let reach = Reach { link, local, default_devices: devices.is_empty() };
        let (owner, record_file) = (Owner::this_process(self.settings.node), RecordFile::new()?);
        let mut identity = Identity {
            peer_info: peer_info.bytes,
            peer_info_fds: peer_info.fds.len(),
            reach,
            owner: owner.clone(),
            run: self.settings.run,
            outer_runs: self.settings.outer_runs.clone(),
            faults: ActiveFaults::default(),
        };
        // Without a pidfd, the closing of the socket is the only sign of our death.
        let own_fds =
            [record_file.as_fd().try_clone_to_owned()?].into_iter().chain(owner::own_pidfd());
        let identity_fds: Vec<_> =
            peer_info.fds.into_iter().chain(own_fds).map(Private::new).collect();

        let mut state = self.lock();
        let attach = || Call::Attach(identity.clone());
        let reply = self.call_as_reader(&mut state, attach, &borrowed(&identity_fds))?;
        let Reply::Attached { slot, host, faults, ordinal } = reply.message else {
            return Err(Error::Unexpected);
        };
        let _lease = Private::new(reply.fds.and_then(|mut fds| fds.pop()).ok_or(Errno::MFILE)?);
        identity.faults.merge(&faults);
        state.attachment = Some(Attachment {
            slot,
            in_flight: None,
            _lease,
            identity,
            identity_fds,
            host: host.clone(),
        });
        Ok(Welcome {
            slot,
            host,
            owner,
            record_file,
            faults,
            audited: self.settings.audited,
            ordinal,
        })
    }

    /// Like [`Self::report`], without waiting.
    pub fn mention(&self, finding: Finding) {
        self.post(&mut self.lock(), &ToBroker::Mention(finding));
    }

    /// Passes findings to this process's run. They are with the broker when this returns.
    pub fn report(&self, findings: &[Finding]) -> Result<()> {
        let mut batches = findings.chunks(FINDINGS_BATCH);
        batches.try_for_each(|batch| self.call(|| Call::Report(batch.to_vec())).map(drop))
    }

    /// Has the broker send [`Notice::Peer`] to this process and the one in `slot`, unless it has
    /// already. The reader has handled ours when this returns. `false`: no other process is there.
    pub fn introduce(&self, slot: Slot, shared_len: usize) -> Result<bool> {
        match self.call(|| Call::Introduce { slot, shared_len: shared_len as u64 })? {
            Reply::Introduced(found) => Ok(found),
            _ => Err(Error::Unexpected),
        }
    }

    /// For a [`Notice::Peer`] that could not be used, so that the two can be introduced again.
    pub fn forget_introduction(&self, slot: Slot) {
        self.post(&mut self.lock(), &ToBroker::Forget(slot));
    }

    /// Has the broker send [`Notice::Wire`]. The reader has handled that when this returns.
    pub fn open_wire(&self) -> Result<()> {
        match self.call_for_port(|| Call::OpenWire)? {
            Reply::WireOpened => Ok(()),
            _ => Err(Error::Unexpected),
        }
    }

    /// Obtains a port for `holder`, in place of any claim that it has, and returns the claim with
    /// its port number. Release it with [`CmAction::Port`], also after an error.
    pub fn claim_port(&self, holder: PortHolder, claim: PortClaim) -> Result<PortClaim> {
        let mut state = self.lock();
        if let Some(spare) = state.spares.take(&claim) {
            let release = CmAction::Port(PortHolder::of_spare(&spare), None);
            for action in [CmAction::Port(holder, Some(spare)), release] {
                state.holdings.record(&action, true);
                state.spares.untold.push(action);
            }
            return Ok(spare);
        }
        let spares = state.spares.order(&claim);
        drop(state);
        match self.call(|| Call::Claim { holder, claim, spares })? {
            Reply::Claimed { claim, .. } => Ok(claim),
            _ => Err(Error::Unexpected),
        }
    }

    /// Asks who is in a group. The broker has then carried out all that was submitted before.
    pub fn ask_for_members(&self, group: MulticastGroup) -> Result<()> {
        self.call(|| Call::Members(group)).map(drop)
    }

    /// Whether [`Self::members`] has every process whose joining is complete. The broker announces
    /// a change before it confirms it, so an unread message is the only way to have missed one.
    pub fn knows_members(&self, group: MulticastGroup) -> bool {
        let state = self.lock();
        state.known_groups.is_current(group)
            && state.connection.as_ref().is_some_and(Connection::is_read)
    }

    /// The last answer to [`Self::ask_for_members`].
    pub fn members(&self, group: MulticastGroup) -> Option<Members> {
        self.lock().known_groups.members(group)
    }

    /// Has the broker carry out `actions`, in order. Any thread may call this.
    pub fn submit(&self, actions: &[CmAction]) {
        let mut state = self.lock();
        self.carry_out(&mut state, actions);
        if actions.iter().any(|action| matches!(action, CmAction::Port(_, None))) {
            let releases = state.spares.give_back();
            self.carry_out(&mut state, &releases);
        }
    }

    fn carry_out(&self, state: &mut State, actions: &[CmAction]) {
        let reachable = cm::batches(actions).all(|batch| self.post(state, &batch));
        actions.iter().for_each(|action| state.holdings.record(action, reachable));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Polls readable when [`Client::receive`] has work. It stays the same when the broker changes.
impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

fn meet(settings: &Settings) -> Result<Connection> {
    let deference = if settings.run.is_some() { DEFERENCE_TO_RUN } else { Duration::ZERO };
    rendezvous::meet(settings, deference)
}

fn borrowed(fds: &[Private<OwnedFd>]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}
