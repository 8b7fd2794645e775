//! Joining and leaving multicast groups.

use std::ffi::{c_int, c_void};

use device::{Error, Result};
use sys::*;

use super::event::finish;
use super::id::CmId;
use super::sockaddr;
use crate::edge::{call, input};

/// # Safety
/// As for `rdma_join_multicast`.
unsafe fn join<'a>(
    id: *mut rdma_cm_id,
    address: *mut libc::sockaddr,
    send_only: bool,
    context: *mut c_void,
) -> Result<Option<&'a CmId>> {
    // SAFETY: the caller's promise.
    let (id, group) = unsafe { (CmId::get(id)?, sockaddr::required(address, "addr")?) };
    id.after(|inner| inner.join(group.ip().into(), send_only, context.expose_provenance()))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *mut libc::sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the module's comment.
    finish(call("rdma_join_multicast", || unsafe { join(id, address, false, context) }))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    finish(call("rdma_join_multicast_ex", || {
        // SAFETY: see the module's comment.
        let attr = unsafe { input(attr, "mc_join_attr") }?;
        let send_only = match (attr.comp_mask, attr.join_flags) {
            (BOTH, RDMA_MC_JOIN_FLAG_FULLMEMBER) => false,
            (BOTH, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => true,
            (BOTH, flags) => return Err(Error::invalid("join_flags", flags)),
            (mask @ ..BOTH, _) => return Err(Error::invalid("comp_mask", mask)),
            _ => return Err(Error::Unsupported("this comp_mask")),
        };
        // SAFETY: see the module's comment.
        unsafe { join(id, attr.addr, send_only, context) }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    address: *mut libc::sockaddr,
) -> c_int {
    call("rdma_leave_multicast", || {
        // SAFETY: see the module's comment.
        let (id, group) = unsafe { (CmId::get(id)?, sockaddr::required(address, "addr")?) };
        // A synchronous id still holds the event of its join, for which this would wait for ever.
        id.drop_parked_event();
        id.with_qp(|qp| id.inner.leave(group.ip().into(), qp))
    })
    .minus_one()
}
