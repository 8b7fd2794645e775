//! Completion queues and channels.

use std::ffi::{c_int, c_uint, c_void};

use device::{Channel, Cq, CqSetup, Error, Result};
use queue::Arm;
use sys::*;

use super::cq_ex::WholeCq;
use super::object::{self, Handle};
use super::wc;
use crate::edge::{Output, call, call_on, count, hot_call, hot_call_on, take_token, unsigned};

/// All vectors behave alike. There are several for programs that spread their CQs.
pub const VECTORS: c_int = 16;

impl Handle for ibv_comp_channel {
    type Whole = Self;
    type Inner = Channel;
    const NAME: &str = "channel";
}

impl Handle for ibv_cq {
    type Whole = WholeCq;
    type Inner = Cq;
    const NAME: &str = "cq";
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    // SAFETY: see the module's comment.
    call("ibv_create_comp_channel", || unsafe {
        object::create(context, |open, _| {
            let channel = Channel::new(&open.context)?;
            Ok((ibv_comp_channel { context, fd: channel.fd(), refcnt: 0 }, channel))
        })
    })
    .pointer()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_destroy_comp_channel", channel, Channel::retire) }
}

/// # Safety
/// The context in `public` is null or open.
pub(super) unsafe fn create(public: ibv_cq_ex, vector: i64, setup: CqSetup) -> Result<*mut ibv_cq> {
    if !(0..VECTORS.into()).contains(&vector) {
        return Err(Error::invalid("comp_vector", vector));
    }
    // SAFETY: the caller's promise.
    unsafe {
        object::create(public.context, |open, cookie| {
            let (cq, mut whole) = (Cq::new(&open.context, setup, cookie)?, WholeCq::default());
            whole.public = ibv_cq_ex { handle: cq.id(), cqe: cq.capacity() as c_int, ..public };
            count_user(public.channel, 1);
            Ok((whole, cq))
        })
    }
}

/// # Safety
/// `channel` is null or live.
unsafe fn count_user(channel: *mut ibv_comp_channel, change: i32) {
    if !channel.is_null() {
        // SAFETY: the caller's promise.
        unsafe { count((&raw mut (*channel).refcnt).cast(), change) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: see the module's comment.
    call("ibv_create_cq", || unsafe {
        let (entries, inner) = (unsigned(cqe, "cqe")?, object::optional(channel)?);
        let public = ibv_cq_ex { context, channel, cq_context, ..Default::default() };
        create(public, vector.into(), CqSetup { entries, channel: inner, ..CqSetup::default() })
    })
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_resize_cq", cq, |inner| {
            inner.resize(unsigned(cqe, "cqe")?)?;
            (*cq).cqe = inner.capacity() as c_int;
            Ok(())
        })
    }
    .errno()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the CQ is still live, and keeps its channel so.
    let retire = |inner: &Cq| inner.retire().map(|()| unsafe { count_user((*cq).channel, -1) });
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_destroy_cq", cq, retire) }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, wc: *mut ibv_wc) -> c_int {
    let poll = |cq: &Cq| {
        let most = unsigned(most, "num_entries")? as usize;
        if wc.is_null() && most > 0 {
            return Err(Error::Null("wc"));
        }
        // SAFETY: the caller's array has `most` entries.
        Ok(cq.poll(
            most,
            #[inline(always)]
            |at, completion, _| unsafe { wc::write(wc.add(at), completion, cq.1) },
        ))
    };
    // SAFETY: see the module's comment.
    let polled = unsafe { hot_call_on("ibv_poll_cq", cq, poll) };
    polled.0.map_or_else(|errno| -errno, |count| count as c_int)
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    hot_call("ibv_req_notify_cq", || {
        // SAFETY: see the module's comment.
        unsafe { object::get(cq) }?.arm(if solicited_only == 0 {
            Arm::Any
        } else {
            Arm::Solicited
        });
        Ok(())
    })
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    const NAME: &str = "ibv_get_cq_event";
    // SAFETY: see the module's comment.
    let checked = hot_call(NAME, || unsafe {
        Ok((object::get(channel)?, Output::new(cq, "cq")?, Output::new(cq_context, "cq_context")?))
    });
    let Ok((channel, cq, cq_context)) = checked.0 else { return -1 };
    if let Ok(Some((deferral, is_interrupted))) = hot_call(NAME, || Ok(channel.await_briefly())).0 {
        deferral.end();
        if is_interrupted {
            crate::edge::set_errno(libc::EINTR);
            return -1;
        }
    }
    while take_token(channel.fd()) {
        if let Ok(Some(cookie)) = hot_call(NAME, || Ok(channel.fetch())).0 {
            let source: *mut ibv_cq = object::from_cookie(cookie);
            cq.set(source);
            // SAFETY: the CQ lives until this event is acknowledged.
            cq_context.set(unsafe { (*source).cq_context });
            return 0;
        }
    }
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: c_uint) {
    let _ = call("ibv_ack_cq_events", || {
        // SAFETY: see the module's comment.
        let inner = unsafe { object::get(cq) }?;
        // SAFETY: a destroy waits for the acknowledgement below.
        unsafe { count(&raw mut (*cq).comp_events_completed, events as i32) };
        inner.acknowledge(events);
        Ok(())
    });
}
