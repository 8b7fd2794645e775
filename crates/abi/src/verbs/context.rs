//! Opening a device, and its asynchronous events.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex};

use device::{AsyncEvent, Context, Cookie, Error, Result, lock};
use os::fork::Generation;
use queue::Event;

use super::device_list::Listed;
use super::{
    cq, cq_ex, device_memory, domain, memory, object, post, qp_create, query, srq, window,
};
use crate::edge::{Output, call, input, set_errno, take_token};
use crate::sys::*;

#[repr(C)]
struct Whole {
    /// Ends with the `ibv_context` that C holds.
    public: UnsafeCell<verbs_context>,
    /// A box. A forked child replaces it, and leaves its parent's alone.
    open: AtomicPtr<Open>,
    device: Arc<Listed>,
    /// Callers expect `cmd_fd` to be a descriptor, although no command goes through it.
    _command_file: OwnedFd,
}

/// A context as one process uses it.
pub struct Open {
    pub context: Context,
    generation: Generation,
    /// By order of creation, which puts each object after those that it uses.
    objects: Mutex<BTreeMap<u64, Box<dyn Send>>>,
    serials: AtomicU64,
}

impl Open {
    fn new(device: &Listed) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            context: Context::open(&device.device)?,
            generation: Generation::current(),
            objects: Mutex::default(),
            serials: AtomicU64::new(0),
        }))
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.serials.fetch_add(1, Relaxed)
    }

    pub(super) fn adopt(&self, serial: u64, object: Box<dyn Send>) {
        lock(&self.objects).insert(serial, object);
    }

    pub(super) fn release(&self, serial: u64) {
        // Dropped after the lock is released, since that may wait for a peer's copy.
        let _object = lock(&self.objects).remove(&serial);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let objects = std::mem::take(&mut *lock(&self.objects));
        if !objects.is_empty() {
            self.context.report_leaks();
        }
        objects.into_values().rev().for_each(drop);
    }
}

fn whole(context: *mut ibv_context) -> Result<*mut Whole> {
    if context.is_null() {
        return Err(Error::Null("context"));
    }
    Ok(context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast())
}

/// In a forked child, the first call attaches the context afresh.
///
/// # Safety
/// `context` is null, or open for as long as the result is used.
pub unsafe fn get<'a>(context: *mut ibv_context) -> Result<&'a Open> {
    // SAFETY: the caller's promise.
    let whole = unsafe { &*whole(context)? };
    loop {
        let current = whole.open.load(Acquire);
        // SAFETY: only closing frees what is in there.
        let open = unsafe { &*current };
        if !open.generation.is_inherited() {
            return Ok(open);
        }
        let fresh = Box::into_raw(Open::new(&whole.device)?);
        // SAFETY: the context is open. `fresh` is ours alone if another thread was quicker.
        unsafe {
            match whole.open.compare_exchange(current, fresh, AcqRel, Acquire) {
                Ok(_) => (*context).async_fd = (*fresh).context.event_fd(),
                Err(_) => drop(Box::from_raw(fresh)),
            }
        }
    }
}

pub fn open(device: Arc<Listed>) -> Result<*mut ibv_context> {
    let open = Open::new(&device)?;
    let command_file = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
    let public = verbs_context {
        query_port: Some(query::query_port),
        query_device_ex: Some(query::query_device_ex),
        advise_mr: Some(memory::advise),
        alloc_null_mr: Some(memory::alloc_null),
        alloc_dm: Some(device_memory::alloc),
        free_dm: Some(device_memory::free),
        reg_dm_mr: Some(device_memory::register),
        alloc_parent_domain: Some(domain::alloc_parent),
        alloc_td: Some(domain::alloc_td),
        dealloc_td: Some(domain::dealloc_td),
        open_xrcd: Some(domain::open_xrcd),
        close_xrcd: Some(domain::close_xrcd),
        create_cq_ex: Some(cq_ex::create),
        query_rt_values: Some(cq_ex::query_clock),
        create_qp_ex: Some(qp_create::create_extended),
        create_srq_ex: Some(srq::create_extended),
        get_srq_num: Some(srq::number),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: Arc::as_ptr(&device).cast_mut().cast(),
            ops: ibv_context_ops {
                _compat_query_device: Some(query::ibv_query_device),
                _compat_query_port: Some(query::ibv_query_port),
                alloc_mw: Some(window::alloc),
                bind_mw: Some(window::bind),
                dealloc_mw: Some(window::dealloc),
                poll_cq: Some(cq::poll_cq),
                req_notify_cq: Some(cq::req_notify_cq),
                post_send: Some(post::post_send),
                post_recv: Some(post::post_recv),
                post_srq_recv: Some(post::post_srq_recv),
                ..Default::default()
            },
            cmd_fd: command_file.as_raw_fd(),
            async_fd: open.context.event_fd(),
            num_comp_vectors: cq::VECTORS,
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..Default::default()
        },
        ..Default::default()
    };
    let (public, open) = (UnsafeCell::new(public), AtomicPtr::new(Box::into_raw(open)));
    let whole =
        Box::into_raw(Box::new(Whole { public, open, device, _command_file: command_file }));
    Ok(whole.wrapping_byte_add(offset_of!(verbs_context, context)).cast())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: see the module's comment.
    call("ibv_open_device", || open(unsafe { Listed::get(device) }?)).pointer()
}

/// Reports and then destroys what is left in the context, without waiting for acknowledgements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    call("ibv_close_device", || {
        // SAFETY: `open` made both boxes, and the caller gives them up.
        let (open, _whole) = unsafe {
            let whole = Box::from_raw(whole(context)?);
            (Box::from_raw(whole.open.load(Acquire)), whole)
        };
        if open.generation.is_inherited() {
            std::mem::forget(open);
        }
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    const NAME: &str = "ibv_get_async_event";
    // SAFETY: see the module's comment.
    let checked =
        call(NAME, || unsafe { Ok((&get(context)?.context, Output::new(event, "event")?)) });
    let Ok((context, event)) = checked.0 else { return -1 };
    while !context.events_have_ended() {
        if !take_token(context.event_fd()) {
            return -1;
        }
        if let Ok(Some((source, what))) = call(NAME, || Ok(context.fetch_event())).0 {
            // Each member of the union that names an object is a pointer.
            let mut element = ibv_async_event_element { qp: object::from_cookie(source) };
            if source == Cookie::NONE && what != AsyncEvent::DeviceFatal {
                element.port_num = queue::limits::PORT.into();
            }
            let known = EVENTS.iter().find(|(known, _)| *known == what);
            event.set(ibv_async_event { element, event_type: known.map_or(!0, |(_, code)| *code) });
            return 0;
        }
    }
    set_errno(libc::EIO);
    -1
}

const EVENTS: [(AsyncEvent, u32); 12] = [
    (AsyncEvent::CqOverrun, IBV_EVENT_CQ_ERR),
    (AsyncEvent::SrqLimitReached, IBV_EVENT_SRQ_LIMIT_REACHED),
    (AsyncEvent::Qp(Event::Fatal), IBV_EVENT_QP_FATAL),
    (AsyncEvent::Qp(Event::InvalidRequest), IBV_EVENT_QP_REQ_ERR),
    (AsyncEvent::Qp(Event::AccessViolation), IBV_EVENT_QP_ACCESS_ERR),
    (AsyncEvent::Qp(Event::CommunicationEstablished), IBV_EVENT_COMM_EST),
    (AsyncEvent::Qp(Event::LastReceiveReached), IBV_EVENT_QP_LAST_WQE_REACHED),
    (AsyncEvent::Qp(Event::SendQueueDrained), IBV_EVENT_SQ_DRAINED),
    (AsyncEvent::PortActive, IBV_EVENT_PORT_ACTIVE),
    (AsyncEvent::PortError, IBV_EVENT_PORT_ERR),
    (AsyncEvent::GidChange, IBV_EVENT_GID_CHANGE),
    (AsyncEvent::DeviceFatal, IBV_EVENT_DEVICE_FATAL),
];

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the event is one that we gave out, so its type says which member is set, and that
    // object waits for this acknowledgement before it goes.
    let _ = call("ibv_ack_async_event", || unsafe {
        let ibv_async_event { element, event_type } = *input(event, "event")?;
        let Some(&(what, _)) = EVENTS.iter().find(|(_, code)| *code == event_type) else {
            return Ok(());
        };
        let context = match what {
            AsyncEvent::CqOverrun => object::with_context(element.cq)?.1,
            AsyncEvent::SrqLimitReached => object::with_context(element.srq)?.1,
            AsyncEvent::Qp(_) => object::with_context(element.qp)?.1,
            _ => return Ok(()),
        };
        get(context)?.context.acknowledge_event(Cookie(element.qp.addr()), what);
        Ok(())
    });
}
