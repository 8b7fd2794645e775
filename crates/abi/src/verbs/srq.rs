//! Shared receive queues.

use std::ffi::c_int;

use device::{Error, Srq};

use super::object::{self, Handle};
use crate::edge::{Output, call, input};
use crate::sys::*;

impl Handle for ibv_srq {
    type Inner = Srq;
    const NAME: &str = "srq";
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: see the module's comment.
    call("ibv_create_srq", || unsafe {
        let (domain, context) = object::with_context(pd)?;
        let ibv_srq_init_attr { srq_context, attr } = *input(init, "srq_init_attr")?;
        object::create(context, |_, cookie| {
            let srq = Srq::new(domain, attr.max_wr, attr.max_sge, cookie)?;
            ((*init).attr.max_wr, (*init).attr.max_sge, _) = srq.query();
            Ok((ibv_srq { context, srq_context, pd, handle: srq.id(), ..Default::default() }, srq))
        })
    })
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    call("ibv_modify_srq", || {
        // SAFETY: see the module's comment.
        let (srq, attr) = unsafe { (object::get(srq)?, input(attr, "srq_attr")?) };
        match mask as u32 {
            0 => Ok(()),
            IBV_SRQ_LIMIT => srq.set_limit(attr.srq_limit),
            // Resizing among them, as on mlx5.
            _ => Err(Error::invalid("srq_attr_mask", mask)),
        }
    })
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    call("ibv_query_srq", || {
        // SAFETY: see the module's comment.
        let (srq, attr) = unsafe { (object::get(srq)?, Output::new(attr, "srq_attr")?) };
        let (max_wr, max_sge, srq_limit) = srq.query();
        attr.set(ibv_srq_attr { max_wr, max_sge, srq_limit });
        Ok(())
    })
    .errno()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_destroy_srq", || unsafe { object::destroy(srq, Srq::retire) }).errno()
}
