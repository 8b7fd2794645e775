//! The object behind an `rdma_cm_id`: making it, moving it and destroying it.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cm::QpType;
use device::cm::{Handle, Id, Refusal};
use device::{Error, Result};
use sys::*;
use wire::cm::PortSpace;

use super::{channel, event, lookup, poison};
use crate::edge::{Output, call, input};
use crate::quarantine::Quarantine;

/// The C struct comes first, so a pointer to it is a pointer to the whole.
#[repr(C)]
pub struct CmId {
    public: UnsafeCell<rdma_cm_id>,
    /// Dropped when `destroyed` is set.
    pub inner: ManuallyDrop<Id>,
    destroyed: AtomicBool,
    /// What `route.path_rec` points to.
    pub path: Cell<ibv_sa_path_rec>,
    /// For a listening endpoint, the QP that each of its requests is to get.
    pub request_qp: Cell<Option<ibv_qp_init_attr>>,
    pub found: lookup::Found,
    /// Whether the channel is the id's own, on which its calls wait for their events.
    synchronous: AtomicBool,
}

/// The application reads and writes the C struct, so each field is reached by itself.
macro_rules! fields {
    ($($name:ident: $type:ty,)+) => {
        impl CmId {$(
            pub fn $name(&self) -> &Cell<$type> {
                // SAFETY: a `Cell` has its content's layout. As with librdmacm, the application
                // does not use a field while a call that sets it is under way.
                unsafe { &*(&raw mut (*self.public.get()).$name).cast::<Cell<$type>>() }
            }
        )+}
    };
}

fields! {
    verbs: *mut ibv_context,
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    qp: *mut ibv_qp,
    route: rdma_route,
    ps: u32,
    port_num: u8,
    event: *mut rdma_cm_event,
    send_cq_channel: *mut ibv_comp_channel,
    send_cq: *mut ibv_cq,
    recv_cq_channel: *mut ibv_comp_channel,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    pd: *mut ibv_pd,
    qp_type: u32,
}

impl CmId {
    /// A null `channel` makes the id synchronous. The result lives until [`Self::destroy`].
    ///
    /// # Safety
    /// `channel` is null or live.
    pub unsafe fn create<'a>(
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        ps: u32,
        qp_type: Option<u32>,
    ) -> Result<&'a Self> {
        let space = PortSpace::from_code(ps.into()).ok_or(Error::invalid("the port space", ps))?;
        let (qp_type, kind) = match qp_type.unwrap_or(usual_qp_type(ps)) {
            IBV_QPT_RC => (IBV_QPT_RC, QpType::Rc),
            IBV_QPT_UD => (IBV_QPT_UD, QpType::Ud),
            _ => return Err(Error::Unsupported("connecting this type of QP")),
        };
        let make = |on: *mut rdma_event_channel| {
            // SAFETY: the channel is live.
            let inner = Id::new(&*unsafe { channel::live(on) }?, space, kind)?;
            let public = rdma_cm_id { channel: on, context, ps, qp_type, ..Default::default() };
            Self::wrap(public, inner).inspect(|id| id.synchronous.store(channel.is_null(), Relaxed))
        };
        // SAFETY: the caller's promise.
        unsafe { on_channel(channel, make) }
    }

    /// The result lives until [`Self::destroy`].
    pub fn wrap<'a>(public: rdma_cm_id, inner: Id) -> Result<&'a Self> {
        inner.check()?;
        let id = Box::into_raw(Box::new(Self {
            public: UnsafeCell::new(public),
            inner: ManuallyDrop::new(inner),
            destroyed: AtomicBool::new(false),
            path: Cell::default(),
            request_qp: Cell::default(),
            found: Default::default(),
            synchronous: AtomicBool::new(false),
        }));
        let handle = Handle(id.expose_provenance());
        // SAFETY: it was just made.
        let id = unsafe { &*id };
        id.inner.set_handle(handle).map(|()| id)
    }

    /// # Safety
    /// `id` is null, or is one of ours that outlives the result.
    pub unsafe fn get<'a>(id: *mut rdma_cm_id) -> Result<&'a Self> {
        if id == poison::id_of_acknowledged() {
            return Err(Error::IdOfAcknowledged);
        }
        // SAFETY: the caller's promise.
        let id = unsafe { input(id.cast::<Self>(), "id") }?;
        if id.destroyed.load(Relaxed) {
            return Err(Error::Destroyed("id"));
        }
        id.inner.check().map(|()| id)
    }

    /// # Safety
    /// The result is not used after the event that `handle` came with is acknowledged.
    pub unsafe fn from_handle<'a>(handle: Handle) -> &'a Self {
        // SAFETY: a destroy waits for that acknowledgement.
        unsafe { &*ptr::with_exposed_provenance(handle.0) }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        ptr::with_exposed_provenance_mut(ptr::from_ref(self).addr())
    }

    pub fn is_synchronous(&self) -> bool {
        self.synchronous.load(Relaxed)
    }

    /// Acknowledges the event that a synchronous call left in `event`.
    pub fn drop_parked_event(&self) {
        let event = self.event().replace(null_mut());
        if !event.is_null() {
            // SAFETY: only we put events there. The application may have acknowledged this one.
            let _ = unsafe { event::acknowledge(event) };
        }
    }

    /// A null `to` makes the id synchronous.
    ///
    /// # Safety
    /// `to` is null or live.
    pub unsafe fn migrate(&self, to: *mut rdma_event_channel) -> Result<()> {
        let (was_synchronous, from) = (self.is_synchronous(), self.channel().get());
        if was_synchronous && (to.is_null() || to == from) {
            return Err(Refusal::Synchronous(true).into());
        }
        let go = |on: *mut rdma_event_channel| {
            // SAFETY: the channel is live.
            let target = unsafe { channel::live(on) }?;
            self.drop_parked_event();
            self.inner.migrate(&target, || {
                self.channel().set(on);
                self.synchronous.store(to.is_null(), Relaxed);
            })
        };
        // SAFETY: the caller's promise.
        unsafe { on_channel(to, go) }?;
        // SAFETY: it was the id's own.
        if was_synchronous { unsafe { channel::destroy(from) } } else { Ok(()) }
    }

    /// # Safety
    /// `id` is null, or is one of ours that is not used again.
    pub unsafe fn destroy(id: *mut rdma_cm_id) -> Result<()> {
        static DESTROYED: Quarantine = Quarantine::new();

        // SAFETY: the caller's promise.
        let this = unsafe { Self::get(id) }?;
        this.drop_parked_event();
        this.inner.destroy();
        let own_channel = this.is_synchronous().then(|| this.channel().get());
        if this.destroyed.swap(true, Relaxed) {
            return Err(Error::Destroyed("id"));
        }
        let id = id.cast::<Self>();
        // SAFETY: `wrap` made it from a box, no event refers to it any more, and `get` now
        // refuses it before it looks at `inner`.
        unsafe {
            ManuallyDrop::drop(&mut (*id).inner);
            DESTROYED.keep(id);
        }
        // SAFETY: it was the id's own.
        own_channel.map_or(Ok(()), |channel| unsafe { channel::destroy(channel) })
    }
}

pub fn usual_qp_type(ps: u32) -> u32 {
    if matches!(ps, RDMA_PS_UDP | RDMA_PS_IPOIB) { IBV_QPT_UD } else { IBV_QPT_RC }
}

/// Calls `place` with `channel`, or if that is null with a new one, which is kept only on success.
///
/// # Safety
/// `channel` is null or live.
unsafe fn on_channel<T>(
    channel: *mut rdma_event_channel,
    place: impl FnOnce(*mut rdma_event_channel) -> Result<T>,
) -> Result<T> {
    if !channel.is_null() {
        return place(channel);
    }
    let own = device::for_library(channel::create)?;
    // SAFETY: it was just made, and nothing has come to use it.
    place(own).inspect_err(|_| _ = unsafe { channel::destroy(own) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_create_id", || unsafe {
        Output::new(id, "id")?.set(CmId::create(channel, context, ps, None)?.as_ptr());
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_migrate_id", || unsafe { CmId::get(id)?.migrate(channel) }).minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_destroy_id", || unsafe { CmId::destroy(id) }).minus_one()
}
