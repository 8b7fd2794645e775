//! Fetching events, for the application and for the calls of synchronous ids.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null_mut, with_exposed_provenance};
use std::sync::Mutex;

use cm::{AddrFailure, EventKind, PeerOffer, UnreachableCause};
use device::cm::{Acknowledgement, Delivery, Fetched, Id};
use device::{Error, Result, lock, say};
use sys::*;
use wire::Qpn;

use super::id::CmId;
use super::{channel, poison};
use crate::edge::{Ended, Output, call, errno, input, set_errno, take_token};
use crate::quarantine::Quarantine;
use crate::verbs::ah::ah_attr_of;

const NAME: &str = "rdma_get_cm_event";

/// The C struct comes first, so a pointer to it is a pointer to the whole.
#[repr(C)]
struct Whole {
    public: rdma_cm_event,
    private_data: Vec<u8>,
    /// `None` once it is acknowledged.
    acknowledgement: Mutex<Option<Acknowledgement>>,
}

/// # Safety
/// `event` is null, or came from [`next`] and was not acknowledged long ago.
pub unsafe fn acknowledge(event: *mut rdma_cm_event) -> Result<()> {
    static ACKNOWLEDGED: Quarantine = Quarantine::new();

    let whole = event.cast::<Whole>();
    // SAFETY: the caller's promise.
    let acknowledgement = lock(&unsafe { input(whole, "event") }?.acknowledgement).take();
    let acknowledgement = acknowledgement.ok_or(Error::Acknowledged)?;
    // SAFETY: only the first to acknowledge it gets here.
    unsafe { poison::spoil(event, (*whole).private_data.as_mut_slice()) };
    drop(acknowledgement);
    // SAFETY: `present` made it from a box, and each event gets here once.
    unsafe { ACKNOWLEDGED.keep(whole) };
    Ok(())
}

unsafe extern "C-unwind" {
    /// Declared here because cancellation unwinds out of it.
    safe fn pause() -> c_int;
}

/// Waits for an event, as the application set the channel's descriptor up to. `None` comes with
/// `errno`. The thread may be cancelled in here, so no frame up to the entry point owns anything.
///
/// # Safety
/// As for [`channel::get`].
pub unsafe fn next(channel: *mut rdma_event_channel) -> Option<*mut rdma_cm_event> {
    // SAFETY: the caller's promise.
    let open = || unsafe { channel::get(channel) };
    while let Some(fd) = call(NAME, || Ok(open()?.map(|channel| channel.fd()))).0.ok()? {
        if !take_token(fd) {
            let errno = errno();
            if errno == libc::EBADF && call(NAME, || Ok(open()?.is_none())).0 == Ok(true) {
                break;
            }
            set_errno(errno);
            return None;
        }
        let fetch = || match open()?.map(|channel| channel.fetch()).transpose()?.flatten() {
            Some(fetched) => present(fetched, channel),
            None => Ok(None),
        };
        if let Some(event) = call(NAME, fetch).0.ok()? {
            return Some(event);
        }
    }
    // The channel is destroyed. Had this call come a moment sooner, it would now wait for ever.
    pause();
    None
}

/// Makes the C struct for an event, unless it turns out to be of no concern to the application.
fn present(
    fetched: Fetched,
    channel: *mut rdma_event_channel,
) -> Result<Option<*mut rdma_cm_event>> {
    let Fetched { event, handle, request, acknowledgement } = fetched;
    // SAFETY: `acknowledgement` lives throughout.
    let owner = unsafe { CmId::from_handle(handle) };
    let (id, listen_id) = match request.map(|request| admit(request, owner, channel)) {
        None => (owner, null_mut()),
        Some(Ok(id)) => (id, owner.as_ptr()),
        Some(Err(error)) => {
            say(format_args!("{NAME}: a request is rejected: {error}"));
            return Ok(None);
        }
    };
    let mut public = rdma_cm_event { id: id.as_ptr(), listen_id, ..Default::default() };
    let described = match id.with_qp(|qp| id.inner.deliver(event.kind, qp))? {
        Delivery::Nothing => return Ok(None),
        Delivery::ConnectError(error) => Err(error),
        Delivery::JoinError(membership, error) => {
            public.param.ud.private_data = with_exposed_provenance(membership.context);
            Err(error)
        }
        Delivery::Connected(offer) => {
            public.param.conn = conn_param_of(offer);
            Ok((RDMA_CM_EVENT_ESTABLISHED, 0))
        }
        Delivery::Event(kind) => describe(kind, id, &mut public.param),
    };
    (public.event, public.status) = match described {
        Ok(described) => described,
        // Had the destroy come a moment sooner, it would have dropped the event.
        Err(_) if id.inner.is_gone() => return Ok(None),
        Err(error) => {
            say(format_args!("{NAME}: {error}"));
            (error_type(event.kind), -error.errno())
        }
    };
    let private_data = event.private_data;
    if !private_data.is_empty() {
        // Both members of the union begin with these two.
        public.param.conn.private_data = private_data.as_ptr().cast();
        public.param.conn.private_data_len = private_data.len() as u8;
    }
    let acknowledgement = Mutex::new(Some(acknowledgement));
    let whole = Whole { public, private_data, acknowledgement };
    Ok(Some(Box::into_raw(Box::new(whole)).cast()))
}

/// Gives a request's id its C struct, which starts from the listener's.
fn admit<'a>(request: Id, listener: &CmId, channel: *mut rdma_event_channel) -> Result<&'a CmId> {
    let (context, ps, qp_type) =
        (listener.context().get(), listener.ps().get(), listener.qp_type().get());
    let id =
        CmId::wrap(rdma_cm_id { channel, context, ps, qp_type, ..Default::default() }, request)?;
    let own_channel = || {
        if listener.is_synchronous() {
            // SAFETY: a null channel is allowed.
            unsafe { id.migrate(null_mut()) }
        } else {
            Ok(())
        }
    };
    match id.publish().and_then(|()| own_channel()) {
        Ok(()) => Ok(id),
        // SAFETY: nobody else has seen the id.
        Err(error) => unsafe { CmId::destroy(id.as_ptr()) }.and(Err(error)),
    }
}

/// Fills in the event's parameters and what it reveals of its id, and returns its type and status.
fn describe(kind: EventKind, id: &CmId, param: &mut rdma_cm_event_param) -> Result<(u32, c_int)> {
    Ok(match kind {
        EventKind::AddrResolved => id.publish().map(|()| (RDMA_CM_EVENT_ADDR_RESOLVED, 0))?,
        EventKind::AddrError(AddrFailure::NoDevice) => (RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
        EventKind::AddrError(AddrFailure::NoLink) => {
            (RDMA_CM_EVENT_ADDR_ERROR, -libc::EHOSTUNREACH)
        }
        EventKind::RouteResolved => id.publish().map(|()| (RDMA_CM_EVENT_ROUTE_RESOLVED, 0))?,
        EventKind::ConnectRequest(offer) => {
            param.conn = offer.map(conn_param_of).unwrap_or_default();
            (RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        EventKind::ConnectResponse(offer) => {
            param.conn = conn_param_of(offer);
            (RDMA_CM_EVENT_CONNECT_RESPONSE, 0)
        }
        EventKind::Established => (RDMA_CM_EVENT_ESTABLISHED, 0),
        EventKind::Found { qpn, qkey } => {
            let ah_attr = ah_attr_of(&id.inner.address_vector()?);
            param.ud = rdma_ud_param { ah_attr, qp_num: qpn.get(), qkey, ..Default::default() };
            (RDMA_CM_EVENT_ESTABLISHED, 0)
        }
        EventKind::Unreachable(UnreachableCause::TimedOut) => {
            (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT)
        }
        EventKind::Unreachable(UnreachableCause::Lookup(status)) => {
            (RDMA_CM_EVENT_UNREACHABLE, status.0.into())
        }
        EventKind::Rejected(reason) => (RDMA_CM_EVENT_REJECTED, reason.0.into()),
        EventKind::Disconnected { timed_out: false } => (RDMA_CM_EVENT_DISCONNECTED, 0),
        EventKind::Disconnected { timed_out: true } => {
            (RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT)
        }
        EventKind::DeviceRemoval => (RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
        EventKind::TimewaitExit => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        EventKind::Joined(membership) => {
            param.ud = rdma_ud_param {
                private_data: with_exposed_provenance(membership.context),
                private_data_len: 0,
                ah_attr: ah_attr_of(&id.inner.group_vector(membership.group)?),
                qp_num: Qpn::MULTICAST.get(),
                qkey: cm::UD_QKEY,
            };
            (RDMA_CM_EVENT_MULTICAST_JOIN, 0)
        }
        EventKind::Addrinfo(Ok(())) => (RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0),
        EventKind::Addrinfo(Err(status)) => (RDMA_CM_EVENT_ADDRINFO_ERROR, status),
        EventKind::User { status, argument } => {
            param.arg = argument;
            (RDMA_CM_EVENT_USER, status)
        }
    })
}

/// What an event becomes if it cannot be acted on or described.
fn error_type(kind: EventKind) -> u32 {
    match kind {
        EventKind::RouteResolved => RDMA_CM_EVENT_ROUTE_ERROR,
        EventKind::ConnectResponse(_) => RDMA_CM_EVENT_CONNECT_ERROR,
        EventKind::Joined(_) => RDMA_CM_EVENT_MULTICAST_ERROR,
        _ => RDMA_CM_EVENT_ADDR_ERROR,
    }
}

/// The depths are swapped, so that they are the ones to answer with.
fn conn_param_of(PeerOffer { offer, retry_count }: PeerOffer) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: offer.initiator_depth,
        initiator_depth: offer.responder_resources,
        flow_control: offer.flow_control.into(),
        retry_count,
        rnr_retry_count: offer.rnr_retry_count,
        srq: offer.srq.into(),
        qp_num: offer.qpn.get(),
        ..rdma_conn_param::default()
    }
}

impl CmId {
    /// Starts something that ends in an event, and returns the id if the call must wait for that.
    /// An id that need not is not touched again, since another thread may already be destroying it.
    pub fn after(&self, start: impl FnOnce(&Id) -> Result<()>) -> Result<Option<&Self>> {
        let waiter = self.is_synchronous().then_some(self);
        start(&self.inner).map(|()| waiter)
    }

    /// Waits for a synchronous id's next event, and leaves it in `event`. Its status becomes the
    /// errno. The thread may be cancelled in here.
    pub fn await_event(&self) -> Result<(), c_int> {
        let _ = call(NAME, || {
            self.drop_parked_event();
            Ok(())
        });
        // SAFETY: the channel is the id's own.
        let event = unsafe { next(self.channel().get()) }.ok_or_else(errno)?;
        self.event().set(event);
        // SAFETY: it was just fetched.
        match unsafe { ((*event).event, (*event).status) } {
            (_, 0) => Ok(()),
            (RDMA_CM_EVENT_REJECTED, _) => Err(set_errno(libc::ECONNREFUSED)),
            (_, status) => Err(set_errno(status.abs())),
        }
    }
}

/// Ends an entry point that began with [`CmId::after`].
pub fn finish(started: Ended<Option<&CmId>>) -> c_int {
    let pause = || {
        device::pause_after_cm_call();
        Ok(())
    };
    let end = |waiter: Option<&CmId>| match waiter {
        Some(id) => id.await_event(),
        None => call(NAME, pause).0,
    };
    Ended(started.0.and_then(end)).minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: see the module's comment.
    let Ok(output) = call(NAME, || unsafe { Output::new(event, "event") }).0 else { return -1 };
    // SAFETY: see the module's comment.
    let Some(event) = (unsafe { next(channel) }) else { return -1 };
    output.set(event);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_ack_cm_event", || unsafe { acknowledge(event) }).minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_write_cm_event(
    id: *mut rdma_cm_id,
    event: u32,
    status: c_int,
    argument: u64,
) -> c_int {
    call("rdma_write_cm_event", || match event {
        // SAFETY: see the module's comment.
        RDMA_CM_EVENT_USER => unsafe { CmId::get(id) }?.inner.write_event(status, argument),
        _ => Err(Error::invalid("event", event)),
    })
    .minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(event: u32) -> *const c_char {
    const NAMES: [&CStr; 20] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        c"RDMA_CM_EVENT_ADDRINFO_ERROR",
        c"RDMA_CM_EVENT_USER",
        c"RDMA_CM_EVENT_INTERNAL",
    ];
    NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
}
