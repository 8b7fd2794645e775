//! A process's connection to the broker.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use os::fork::Private;
use os::parking::Parking;
use rustix::event::epoll;
use rustix::io::Errno;
use wire::Slot;
use wire::cm::Datagram;

use crate::cm::{self, Holdings};
use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::multicast::Rosters;
use crate::patience::Patience;
use crate::protocol::{
    Call, CallId, FromBroker, Identity, MAX_CARD_FDS, PortStatus, Reach, Refusal, Reply, ToBroker,
};
use crate::records::Ledger;
use crate::rendezvous::{self, lost_or_io};
use crate::survey::{Counters, Form, Survey, Totals};
use crate::{
    CmAction, Effect, Error, FaultSpec, Finding, Host, Injection, Member, MemberKey, Members,
    MulticastGroup, Name, Owner, PortClaim, PortHolder, Profile, Result, Role, Scope, Settings,
    Standing, owner,
};

/// How long a process leaves it to its run to start a broker. The run may have ended.
const DEFERENCE_TO_RUN: Duration = Duration::from_millis(500);
/// How long the RoCEv2 port's last holder gets to let go of it. A broker lingers for 100 ms.
const HANDOVER: Duration = Duration::from_millis(400);
const HANDOVER_LOOK: Duration = Duration::from_millis(10);
/// The most messages in one `receive`, so that a flood cannot starve the caller's other work.
const RECEIVE_BATCH: usize = 64;
/// The most findings in one message.
const FINDINGS_BATCH: usize = 16;

/// What a process shows its peers. The broker only keeps it and hands it on.
#[derive(Debug, Default)]
pub struct Card {
    pub bytes: Vec<u8>,
    /// At most [`MAX_CARD_FDS`].
    pub fds: Vec<OwnedFd>,
}

pub struct Welcome {
    pub slot: Slot,
    pub host: Host,
    pub owner: Owner,
    pub ledger: Arc<Ledger>,
    /// Those of the process's run.
    pub faults: Standing,
    /// The process's place in its run, from 1.
    pub ordinal: u32,
    /// Whether the run wants [`Client::report`] to be called.
    pub audited: bool,
}

/// What the broker tells a process unasked.
#[derive(Debug)]
pub enum Notice {
    /// The interfaces or their GID tables may have changed.
    Host(Host),
    /// An introduction to the process in `slot`. `first` is true on exactly one of the two sides.
    ///
    /// A pair is introduced once by each broker, and only when one of the two asks.
    Peer {
        slot: Slot,
        first: bool,
        card: Card,
        socket: OwnedFd,
        shared: OwnedFd,
    },
    /// An introduction was lost, because this process is at its limit on descriptors.
    MissedPeer {
        slot: Slot,
    },
    /// The socket on which the packets for this process's QPs arrive.
    Wire(OwnedFd),
    /// A CM message. If it is a request, `listener` holds the port that it asks for.
    Cm {
        datagram: Box<Datagram>,
        listener: Option<PortHolder>,
    },
    /// The slots that outlived the earlier broker. The wills of any others were lost with it.
    Survivors(Vec<Slot>),
    /// Whoever asked for it is told that it has taken effect once this notice has been handled.
    Fault(Injection),
    Survey(Form),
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
    rosters: Rosters,
    last_call: CallId,
    /// The calls that somebody waits for, each with its outcome once that is known.
    calls: HashMap<CallId, Option<Result<Reply>>>,
}

/// What the next broker must be told.
struct Attachment {
    slot: Slot,
    /// Keeps the sockets on the RoCEv2 port open. It goes before the lease, which a new broker
    /// waits for.
    parking: Option<Parking>,
    _lease: Private<OwnedFd>,
    identity: Identity,
    identity_fds: Vec<Private<OwnedFd>>,
    host: Host,
}

impl Client {
    /// Connects to this user's broker, which is started if there is none.
    pub fn connect(settings: &Settings) -> Result<Self> {
        let poller = Private::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let mut connection = meet(settings)?;
        connection.watch(&poller, 0)?;
        let state = Mutex::new(State {
            connection: Some(connection),
            buffer: Buffer::default(),
            attachment: None,
            holdings: Holdings::default(),
            rosters: Rosters::default(),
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

    /// Leases a slot, and makes this process known to others by `card`. Call it once.
    pub fn attach(&self, card: Card) -> Result<Welcome> {
        assert!(card.fds.len() <= MAX_CARD_FDS);
        let reach = Reach { link: self.settings.link, local: self.settings.local };
        let (owner, ledger) = (Owner::this_process(), Ledger::new()?);
        let mut identity = Identity {
            card: card.bytes,
            card_fds: card.fds.len(),
            reach,
            owner: owner.clone(),
            run: self.settings.run,
            faults: Standing::default(),
        };
        // Without a pidfd, the closing of the socket is the only sign of our death.
        let own_fds = [ledger.as_fd().try_clone_to_owned()?].into_iter().chain(owner::own_pidfd());
        let identity_fds: Vec<_> = card.fds.into_iter().chain(own_fds).map(Private::new).collect();

        let mut state = self.lock();
        let attach = || Call::Attach(identity.clone());
        let reply = self.call_as_reader(&mut state, attach, &borrowed(&identity_fds))?;
        let Reply::Attached { slot, host, faults, audited, ordinal } = reply.message else {
            return Err(Error::Unexpected);
        };
        let _lease = Private::new(reply.fds.and_then(|mut fds| fds.pop()).ok_or(Errno::MFILE)?);
        identity.faults.merge(&faults);
        state.attachment = Some(Attachment {
            slot,
            parking: None,
            _lease,
            identity,
            identity_fds,
            host: host.clone(),
        });
        Ok(Welcome { slot, host, owner, ledger, faults, audited, ordinal })
    }

    /// Shows `visit` each process and run that the broker knows. Not for an attached process.
    pub fn for_each_member<E: From<Error>>(
        &self,
        mut visit: impl FnMut(Member) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut last = MemberKey::default();
        loop {
            let reply = self.call_as_reader(&mut self.lock(), || Call::MemberAfter(last), &[])?;
            let Reply::Member(found) = reply.message else { return Err(Error::Unexpected.into()) };
            let Some(profile) = found else { return Ok(()) };
            last = profile.key;
            visit(Member::new(profile, reply.fds.ok_or(Error::from(Errno::MFILE))?))?;
        }
    }

    /// Returns once each process in `scope` has taken the fault, has ended or is late.
    pub fn inject(&self, scope: Scope, spec: FaultSpec, seed: u64) -> Result<Effect> {
        match self.ask(|| Call::Inject(scope, spec, seed))? {
            Reply::Injected(effect) => Ok(effect),
            _ => Err(Error::Unexpected),
        }
    }

    /// Asks a process for what its records lack. `None` if it has ended or does not answer.
    pub fn survey(&self, process: MemberKey) -> Result<Option<Survey>> {
        let [ours, theirs] = Form::pair()?;
        let mut state = self.lock();
        let connection = state.connection.as_mut().ok_or(Error::Lost)?;
        let sent = connection.send(&ToBroker::Survey(process), &theirs.fds(), Delivery::Reliable);
        drop((state, theirs));
        Ok(if sent.is_ok() { ours.collect()? } else { None })
    }

    /// Adds a destroyed QP's counters to its port's.
    pub fn bequeath(&self, device: Name, counters: Counters) {
        self.post(&mut self.lock(), &ToBroker::Bequeath(device, counters));
    }

    /// Each device's counters, for an unattached client. For the whole host they include the QPs
    /// that processes which have ended had destroyed. A process that cannot answer is `left_out`.
    pub fn counters(&self, scope: Scope, mut left_out: impl FnMut(&Member)) -> Result<Totals> {
        let mut totals = match (scope, self.ask(|| Call::Bequests)?) {
            (Scope::All, Reply::Bequests(bequests)) => bequests,
            _ => Totals::new(),
        };
        self.for_each_member(|member| -> Result<()> {
            let Profile { key, run, role, .. } = member.profile;
            if role == Role::Process && scope.includes(key, run) {
                let Some(survey) =
                    (!member.is_stopped()).then(|| self.survey(key)).transpose()?.flatten()
                else {
                    left_out(&member);
                    return Ok(());
                };
                let own = if scope == Scope::All { survey.living } else { survey.totals };
                own.into_iter().for_each(|(device, it)| *totals.entry(device).or_default() += it);
            }
            Ok(())
        })?;
        Ok(totals)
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
        match self.call(|| Call::Claim(holder, claim))? {
            Reply::Claimed(_, claim) => Ok(claim),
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
        state.rosters.is_current(group)
            && state.connection.as_ref().is_some_and(Connection::is_read)
    }

    /// The last answer to [`Self::ask_for_members`].
    pub fn members(&self, group: MulticastGroup) -> Option<Members> {
        self.lock().rosters.members(group)
    }

    /// Has the broker carry out `actions`, in order. Any thread may call this.
    pub fn submit(&self, actions: &[CmAction]) {
        let mut state = self.lock();
        let reachable = cm::batches(actions).all(|batch| self.post(&mut state, &batch));
        actions.iter().for_each(|action| state.holdings.record(action, reachable));
    }

    /// Hands waiting notices to `handle` and replies to their callers, in order, without blocking.
    /// Some may be left for the next call, so poll level-triggered. No lock is held in `handle`.
    ///
    /// An error means that the broker is gone, and it is time to [`reconnect`](Self::reconnect).
    pub fn receive(&self, mut handle: impl FnMut(Notice)) -> Result<()> {
        for _ in 0..RECEIVE_BATCH {
            let mut state = self.lock();
            let notice = match self.read(&mut state) {
                Ok(Some(envelope)) => self.interpret(&mut state, envelope),
                Ok(None) => break,
                Err(error) => {
                    self.disconnect(&mut state);
                    return Err(error);
                }
            };
            drop(state);
            match notice {
                Some(Notice::Fault(injection)) => {
                    handle(Notice::Fault(injection));
                    self.post(&mut self.lock(), &ToBroker::FaultTaken(injection.at));
                }
                notice => notice.into_iter().for_each(&mut handle),
            }
        }
        Ok(())
    }

    /// Finds or starts another broker, and tells it what this process holds. A [`Notice::Host`]
    /// follows. After an error it may be called again.
    pub fn reconnect(&self) -> Result<()> {
        let connection = meet(&self.settings)?;
        let mut state = self.lock();
        self.resume(&mut state, connection)
    }

    fn resume(&self, state: &mut State, mut connection: Connection) -> Result<()> {
        if let Some(Attachment { slot, parking, identity, identity_fds, host, .. }) =
            &state.attachment
        {
            let resume =
                ToBroker::Resume { slot: *slot, identity: identity.clone(), host: host.clone() };
            connection.send(&resume, &borrowed(identity_fds), Delivery::Reliable)?;
            if let Some(parking) = parking {
                connection.send(&ToBroker::Parked, &parking.fds(), Delivery::Reliable)?;
            }
            let (held, unsent) = (state.holdings.restoration(), state.holdings.take_unsent());
            for message in cm::batches(&held).chain([ToBroker::Resumed]).chain(cm::batches(&unsent))
            {
                connection.send(&message, &[], Delivery::Reliable)?;
            }
        }
        connection.watch(&self.poller, 0)?;
        self.disconnect(state);
        state.connection = Some(connection);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn disconnect(&self, state: &mut State) {
        if let Some(connection) = state.connection.take() {
            connection.close(&self.poller);
        }
        state.rosters.outdate();
        for outcome in state.calls.values_mut() {
            outcome.get_or_insert(Err(Error::Lost));
        }
        self.changed.notify_all();
    }

    fn read(&self, state: &mut State) -> Result<Option<Envelope<FromBroker>>> {
        let connection = state.connection.as_mut().ok_or(Error::Lost)?;
        connection.flush().map_err(lost_or_io)?;
        connection.watch(&self.poller, 0)?;
        connection.receive(&mut state.buffer).map_err(lost_or_io)
    }

    fn interpret(&self, state: &mut State, envelope: Envelope<FromBroker>) -> Option<Notice> {
        match envelope.message {
            FromBroker::Reply(call, reply) => {
                let outcome = state.calls.get_mut(&call)?;
                // Noted here and not by the caller, so that a reconnect cannot come between.
                if let Ok(Reply::Claimed(holder, claim)) = reply {
                    state.holdings.record(&CmAction::Port(holder, Some(claim)), true);
                }
                if let Ok(Reply::Members(group, members)) = &reply {
                    state.rosters.learn(*group, members[..].into());
                }
                *outcome = Some(reply.map_err(Error::from));
                self.changed.notify_all();
                None
            }
            FromBroker::Host(host) => {
                state.attachment.as_mut()?.host.clone_from(&host);
                Some(Notice::Host(host))
            }
            FromBroker::Cm { datagram, listener } => Some(Notice::Cm { datagram, listener }),
            FromBroker::Wire => {
                let [socket, parking @ ..] = <[_; 3]>::try_from(envelope.fds?).ok()?;
                state.attachment.as_mut()?.parking = Some(Parking::from_fds(parking));
                Some(Notice::Wire(socket))
            }
            FromBroker::GroupsChanged => {
                state.rosters.outdate();
                None
            }
            FromBroker::Survivors(slots) => Some(Notice::Survivors(slots)),
            FromBroker::Fault(injection) => {
                if injection.run_wide {
                    state.attachment.as_mut()?.identity.faults.add(injection);
                }
                Some(Notice::Fault(injection))
            }
            FromBroker::Survey => Form::from_fds(envelope.fds?).map(Notice::Survey),
            FromBroker::Findings(_) | FromBroker::Departed(_) => None,
            FromBroker::Peer { slot, first, card } => {
                let mut fds = envelope.fds.unwrap_or_default().into_iter();
                let (Some(socket), Some(shared)) = (fds.next(), fds.next()) else {
                    self.post(state, &ToBroker::Forget(slot));
                    return Some(Notice::MissedPeer { slot });
                };
                let card = Card { bytes: card, fds: fds.collect() };
                Some(Notice::Peer { slot, first, card, socket, shared })
            }
        }
    }

    /// Sends a message, and says whether it could. A failure is the reader's to find and repair.
    fn post(&self, state: &mut State, message: &ToBroker) -> bool {
        let Some(connection) = &mut state.connection else { return false };
        let sent = connection.send(message, &[], Delivery::Reliable);
        if sent.and_then(|()| connection.watch(&self.poller, 0)).is_err() {
            let _ = rustix::net::shutdown(&*connection, rustix::net::Shutdown::Both);
            return false;
        }
        true
    }

    /// Gives another broker that is on its way out the time to free the RoCEv2 port, once.
    fn call_for_port(&self, call: impl Fn() -> Call) -> Result<Reply> {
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
    fn ask(&self, call: impl Fn() -> Call) -> Result<Reply> {
        let mut state = self.lock();
        if state.attachment.is_none() {
            return Ok(self.call_as_reader(&mut state, call, &[])?.message);
        }
        drop(state);
        self.call(call)
    }

    /// Makes a call and waits for the reader to bring its reply. If the broker goes first, what
    /// it did has gone with it, so the next one is asked.
    fn call(&self, call: impl Fn() -> Call) -> Result<Reply> {
        let mut patience = Patience::new();
        let mut state = self.lock();
        let id = state.next_call();
        loop {
            let asked = match state.calls.remove(&id) {
                Some(Some(Err(Error::Lost))) | None => false,
                Some(Some(outcome)) => return outcome,
                Some(None) => true,
            };
            patience.spend()?;
            if state.connection.is_some() {
                if !asked {
                    self.post(&mut state, &ToBroker::Call(id, call()));
                }
                state.calls.insert(id, None);
            }
            let woken = self.changed.wait_timeout(state, Patience::SLICE);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Makes a call before there is a reader, when the next message can only be its reply.
    fn call_as_reader(
        &self,
        state: &mut State,
        call: impl Fn() -> Call,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Envelope<Reply>> {
        let mut patience = Patience::new();
        let id = state.next_call();
        loop {
            let answer = state.connection.as_mut().ok_or(Error::Lost).and_then(|connection| {
                let message = ToBroker::Call(id, call());
                connection.send(&message, fds, Delivery::Reliable).map_err(lost_or_io)?;
                rendezvous::next_message(connection, &mut state.buffer, &mut patience)
            });
            match answer {
                Ok(Envelope { message: FromBroker::Reply(to, reply), fds }) if to == id => {
                    return Ok(Envelope { message: reply?, fds });
                }
                Ok(_) => return Err(Error::Unexpected),
                Err(Error::Lost) => {
                    patience.spend()?;
                    self.resume(state, meet(&self.settings)?)?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Polls readable when [`Client::receive`] has work. It stays the same when the broker changes.
impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl State {
    fn next_call(&mut self) -> CallId {
        self.last_call.0 += 1;
        self.last_call
    }
}

fn meet(settings: &Settings) -> Result<Connection> {
    let deference = if settings.run.is_some() { DEFERENCE_TO_RUN } else { Duration::ZERO };
    rendezvous::meet(settings, deference)
}

fn borrowed(fds: &[Private<OwnedFd>]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}
