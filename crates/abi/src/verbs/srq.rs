//! Shared receive queues.

use std::ffi::c_int;

use device::{Error, Result, Srq, SrqSetup};
use sys::*;

use super::object::{self, Handle};
use crate::edge::{Output, call_on, input};

impl Handle for ibv_srq {
    type Whole = Self;
    type Inner = Srq;
    const NAME: &str = "srq";
}

/// Writes the real sizes back.
///
/// # Safety
/// As for `ibv_create_srq`. `xrc` has the domain and the CQ, each null or live.
unsafe fn create(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
    xrc: Option<(*mut ibv_xrcd, *mut ibv_cq)>,
) -> Result<*mut ibv_srq> {
    // SAFETY: the caller's promise.
    unsafe {
        let (domain, context) = object::with_context(pd)?;
        let ibv_srq_init_attr { srq_context, attr } = *input(init, "srq_init_attr")?;
        let xrc = xrc.map(|(xrcd, cq)| Ok::<_, Error>((object::get(xrcd)?, object::get(cq)?)));
        object::create(context, |_, cookie| {
            let (max_wr, max_sge, xrc) = (attr.max_wr, attr.max_sge, xrc.transpose()?);
            let srq = Srq::new(domain, SrqSetup { max_wr, max_sge, xrc, cookie })?;
            ((*init).attr.max_wr, (*init).attr.max_sge, _) = srq.query();
            Ok((ibv_srq { context, srq_context, pd, handle: srq.id(), ..Default::default() }, srq))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: see the module's comment.
    unsafe { call_on("ibv_create_srq", pd, |_| create(pd, init, None)) }.pointer()
}

pub unsafe extern "C" fn create_extended(
    _: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    const BASIC: u32 = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
    const XRC: u32 = BASIC | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: see the module's comment. The extended struct begins with the plain one's fields.
    crate::edge::call("ibv_create_srq_ex", || unsafe {
        input(init.cast::<u8>(), "srq_init_attr_ex")?;
        let mask = (*init).comp_mask;
        let kind =
            if mask & IBV_SRQ_INIT_ATTR_TYPE != 0 { (*init).srq_type } else { IBV_SRQT_BASIC };
        let xrc = match kind {
            IBV_SRQT_BASIC if mask & IBV_SRQ_INIT_ATTR_PD != 0 && mask & !XRC == 0 => None,
            IBV_SRQT_XRC if mask == XRC => Some(((*init).xrcd, (*init).cq)),
            IBV_SRQT_BASIC | IBV_SRQT_XRC => return Err(Error::invalid("comp_mask", mask)),
            _ => return Err(Error::Unsupported("this type of SRQ")),
        };
        create((*init).pd, init.cast(), xrc)
    })
    .pointer()
}

pub unsafe extern "C" fn number(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_get_srq_num", srq, |srq| {
            let value = srq.xrc_number().ok_or(Error::Unsupported("the number of a basic SRQ"))?;
            Output::new(number, "srq_num").map(|number| number.set(value))
        })
    }
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    let has = |bit| mask as u32 & bit != 0;
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_modify_srq", srq, |srq| {
            let attr = input(attr, "srq_attr")?;
            if has(!(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) {
                return Err(Error::invalid("srq_attr_mask", mask));
            }
            let (max_wr, limit) = (attr.max_wr, attr.srq_limit);
            srq.modify(has(IBV_SRQ_MAX_WR).then_some(max_wr), has(IBV_SRQ_LIMIT).then_some(limit))
        })
    }
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_query_srq", srq, |srq| {
            let (max_wr, max_sge, srq_limit) = srq.query();
            Output::new(attr, "srq_attr")?.set(ibv_srq_attr { max_wr, max_sge, srq_limit });
            Ok(())
        })
    }
    .errno()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_destroy_srq", srq, Srq::retire) }
}
