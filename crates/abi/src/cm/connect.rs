//! Connecting, answering and disconnecting.

use std::ffi::{c_int, c_void};

use device::cm::{Id, Parameters, Refusal};
use device::{Error, Result};
use sys::*;
use wire::Qpn;
use wire::cm::{Ece, RejectReason};

use super::event::finish;
use super::id::CmId;
use crate::edge::{Output, call, input};

/// As in librdmacm, a null pointer means no data whatever the length.
///
/// # Safety
/// `data` is null, or has `len` bytes for as long as the result is used.
unsafe fn private_data<'a>(data: *const c_void, len: u8) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(data.cast(), len.into()) }
}

/// # Safety
/// `param` is null, or valid with its private data for as long as the result is used.
unsafe fn parameters<'a>(param: *const rdma_conn_param) -> Parameters<'a> {
    // SAFETY: the caller's promise.
    let Some(param) = (unsafe { param.as_ref() }) else { return Parameters::default() };
    Parameters {
        // SAFETY: the caller's promise.
        private_data: unsafe { private_data(param.private_data, param.private_data_len) },
        responder_resources: Some(param.responder_resources)
            .filter(|depth| *depth != RDMA_MAX_RESP_RES),
        initiator_depth: Some(param.initiator_depth).filter(|depth| *depth != RDMA_MAX_INIT_DEPTH),
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry_count,
        own_qp: Some((Qpn::new(param.qp_num), param.srq != 0)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
) -> c_int {
    finish(call("rdma_connect", || {
        // SAFETY: see the module's comment.
        let (id, parameters) = unsafe { (CmId::get(id)?, parameters(param)) };
        id.after(|inner| id.with_qp(|qp| inner.connect(parameters, qp)))
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
    finish(call("rdma_accept", || {
        // SAFETY: see the module's comment.
        let (id, parameters) = unsafe { (CmId::get(id)?, parameters(param)) };
        // No event follows the answer to a look-up.
        let has_event = id.qp_type().get() == IBV_QPT_RC;
        let waiter = id.after(|inner| id.with_qp(|qp| inner.accept(parameters, qp)))?;
        if !has_event {
            // The request's event would keep its listener from being destroyed.
            waiter.inspect(|id| id.drop_parked_event());
        }
        Ok(waiter.filter(|_| has_event))
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_reject", || unsafe {
        CmId::get(id)?.inner.reject(RejectReason::CONSUMER, private_data(data, len))
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_reject_ece", || unsafe {
        CmId::get(id)?.inner.reject(RejectReason::VENDOR_OPTION, private_data(data, len))
    })
    .minus_one()
}

/// An id whose QP is the application's own business.
///
/// # Safety
/// As for [`CmId::get`].
unsafe fn without_qp<'a>(id: *mut rdma_cm_id) -> Result<&'a Id> {
    // SAFETY: the caller's promise.
    let id = unsafe { CmId::get(id) }?;
    if id.qp().get().is_null() { Ok(&id.inner) } else { Err(Refusal::AlreadyHas("a QP").into()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_establish", || unsafe { without_qp(id) }?.establish()).minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    const VENDOR_BITS: u32 = 0xff_ffff;
    call("rdma_set_local_ece", || {
        // SAFETY: see the module's comment.
        let (id, ece) = unsafe { (without_qp(id)?, input(ece, "ece")?) };
        match *ece {
            ibv_ece { vendor_id: 0, .. } => Err(Error::invalid("vendor_id", 0)),
            ibv_ece { vendor_id, options, comp_mask: 0 } => {
                id.set_ece(Ece { vendor: vendor_id & VENDOR_BITS, options })
            }
            ibv_ece { comp_mask, .. } => Err(Error::invalid("comp_mask", comp_mask)),
        }
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    call("rdma_get_remote_ece", || {
        // SAFETY: see the module's comment.
        let (id, output) = unsafe { (without_qp(id)?, Output::new(ece, "ece")?) };
        let Ece { vendor, options } = id.peer_ece()?;
        output.set(ibv_ece { vendor_id: vendor, options, comp_mask: 0 });
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    call("rdma_notify", || match event {
        // SAFETY: see the module's comment.
        IBV_EVENT_COMM_EST => unsafe { CmId::get(id) }?.inner.notify(),
        _ => Err(Error::invalid("event", event)),
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    finish(call("rdma_disconnect", || {
        // SAFETY: see the module's comment.
        let id = unsafe { CmId::get(id) }?;
        id.after(|inner| id.with_qp(|qp| inner.disconnect(qp)))
    }))
}
