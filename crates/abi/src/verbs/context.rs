//! Opening and closing a device.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::{ManuallyDrop, offset_of};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use device::{Context, Error, Result, lock};
use os::fork::{Generation, PerProcess, Private};
use os::tokens::Tokens;
use rustix::event::{EventfdFlags, eventfd};
use sys::*;

use super::device_list::Listed;
use super::{cq, cq_ex, device_memory, domain, memory, post, qp_create, query, srq, window};
use crate::edge::call;
use crate::quarantine::Quarantine;

#[repr(C)]
struct Whole {
    /// Ends with the `ibv_context` that C holds.
    public: UnsafeCell<verbs_context>,
    /// A box, or null once it is closed. A forked child replaces it, and leaves its parent's alone.
    open: AtomicPtr<Open>,
    device: &'static Listed,
    /// Callers expect `cmd_fd` to be a descriptor, although no command goes through it.
    command_file: ManuallyDrop<Private<OwnedFd>>,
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
    fn new(device: &Listed, tokens: Tokens) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            context: Context::open(&device.identity, tokens)?,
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
    // SAFETY: only closing frees what is in there.
    let current =
        || unsafe { whole.open.load(Acquire).as_ref() }.ok_or(Error::Destroyed("context"));
    if current()?.generation.is_inherited() {
        static ATTACHING: PerProcess<Mutex<()>> = PerProcess::new();

        let _alone = lock(ATTACHING.get());
        if current()?.generation.is_inherited() {
            // SAFETY: the context is open, and the lock keeps other threads out.
            unsafe { attach_afresh(whole, &raw mut (*context).async_fd) }?;
        }
    }
    current()
}

/// # Safety
/// `async_fd` is the field of `whole`, which is inherited. No other thread is in here.
unsafe fn attach_afresh(whole: &Whole, async_fd: *mut c_int) -> Result<()> {
    // SAFETY: the parent's `Open` is never dropped, and after this the field never has its number
    // again, except as that of the new one.
    let tokens = unsafe { Tokens::inherit(async_fd.read()) };
    let fresh = tokens.map_err(Error::from).and_then(|tokens| Open::new(whole.device, tokens));
    // SAFETY: the caller's promise.
    unsafe { async_fd.write(fresh.as_ref().map_or(-1, |open| open.context.event_fd())) };
    whole.open.store(Box::into_raw(fresh?), Release);
    Ok(())
}

pub fn open(device: &'static Listed) -> Result<*mut ibv_context> {
    let open = Open::new(device, Tokens::new()?)?;
    let command_file = Private::new(eventfd(0, EventfdFlags::CLOEXEC)?);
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
            device: device.as_ptr(),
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
    let command_file = ManuallyDrop::new(command_file);
    let whole = Box::into_raw(Box::new(Whole { public, open, device, command_file }));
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
    static CLOSED: Quarantine = Quarantine::new();

    call("ibv_close_device", || {
        let whole = whole(context)?;
        // SAFETY: see the module's comment.
        let open = unsafe { &(*whole).open }.swap(std::ptr::null_mut(), AcqRel);
        if open.is_null() {
            return Err(Error::Destroyed("context"));
        }
        // SAFETY: `open` made both boxes, and only one call gets this far.
        let open = unsafe {
            ManuallyDrop::drop(&mut (*whole).command_file);
            CLOSED.keep(whole);
            Box::from_raw(open)
        };
        if open.generation.is_inherited() {
            std::mem::forget(open);
        }
        Ok(())
    })
    .minus_one()
}
