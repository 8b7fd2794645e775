//! Endpoints: synchronous ids that come with their QP.

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;

use device::Result;
use device::cm::Refusal;
use sys::*;

use super::id::CmId;
use super::sockaddr;
use crate::edge::{Output, call, input};

/// # Safety
/// As for `rdma_create_ep`.
unsafe fn set_up(
    id: &CmId,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    init: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let qp_type = id.qp_type().get();
    if info.ai_flags & RAI_PASSIVE != 0 {
        // SAFETY: the caller's promise.
        id.bind(unsafe { sockaddr::required(info.ai_src_addr, "ai_src_addr") }?)?;
        if !pd.is_null() {
            id.pd().set(pd);
        }
        id.request_qp.set(init.map(|init| ibv_qp_init_attr { qp_type, ..*init }));
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let (source, destination) = unsafe {
        (
            sockaddr::optional(info.ai_src_addr)?,
            sockaddr::required(info.ai_dst_addr, "ai_dst_addr")?,
        )
    };
    // Neither wait blocks, as both events are queued within the call before.
    id.inner.resolve_addr(source, destination)?;
    id.await_event().map_err(io::Error::from_raw_os_error)?;
    id.inner.resolve_route()?;
    id.await_event().map_err(io::Error::from_raw_os_error)?;
    let Some(init) = init else { return Ok(()) };
    init.qp_type = qp_type;
    // SAFETY: the caller's promise.
    unsafe { id.create_qp(pd, init) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    id: *mut *mut rdma_cm_id,
    info: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    call("rdma_create_ep", || {
        // SAFETY: see the module's comment.
        let (output, info, init) =
            unsafe { (Output::new(id, "id")?, input(info, "res")?, init.as_mut()) };
        let qp_type = Some(info.ai_qp_type as u32).filter(|code| *code != 0);
        // SAFETY: a null channel is allowed.
        let id =
            unsafe { CmId::create(null_mut(), null_mut(), info.ai_port_space as u32, qp_type) }?;
        // SAFETY: see the module's comment. Nobody else has seen the id.
        unsafe {
            set_up(id, info, pd, init).or_else(|error| destroy(id.as_ptr()).and(Err(error)))
        }?;
        output.set(id.as_ptr());
        Ok(())
    })
    .minus_one()
}

/// # Safety
/// `id` is null, or is one of ours that is not used again.
unsafe fn destroy(id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { CmId::get(id) }?;
    endpoint.destroy_qp();
    endpoint.destroy_srq();
    // SAFETY: the caller's promise.
    unsafe { CmId::destroy(id) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: see the module's comment.
    let _ = call("rdma_destroy_ep", || unsafe { destroy(id) });
}

/// Passes the event that a listener has just waited for to its new id, and gives that its QP.
fn hand_over(listener: &CmId) -> Result<*mut rdma_cm_id> {
    // SAFETY: it was just fetched.
    if unsafe { (*listener.event().get()).event } != RDMA_CM_EVENT_CONNECT_REQUEST {
        return Err(Refusal::NotARequest.into());
    }
    let event = listener.event().replace(null_mut());
    // SAFETY: a request has a live id.
    let id = unsafe { CmId::get((*event).id) }?;
    id.event().set(event);
    if let Some(mut init) = listener.request_qp.get() {
        // SAFETY: these were given to `rdma_create_ep`, and nobody else has seen the id.
        unsafe {
            id.create_qp(listener.pd().get(), &mut init)
                .or_else(|error| destroy(id.as_ptr()).and(Err(error)))
        }?;
    }
    Ok(id.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    const NAME: &str = "rdma_get_request";
    let checked = call(NAME, || {
        // SAFETY: see the module's comment.
        let (listener, output) = unsafe { (CmId::get(listener)?, Output::new(id, "id")?) };
        if !listener.is_synchronous() {
            return Err(Refusal::Synchronous(false).into());
        }
        listener.inner.require_listening().map(|()| (listener, output))
    });
    match checked.0 {
        Ok((listener, output)) if listener.await_event().is_ok() => {
            call(NAME, || hand_over(listener).map(|id| output.set(id))).minus_one()
        }
        _ => -1,
    }
}
