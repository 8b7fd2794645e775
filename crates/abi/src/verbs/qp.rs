//! Creating, changing and destroying queue pairs.

use std::ffi::c_int;

use device::{Error, Qp, QpSetup, Result};
use queue::{Access, Attributes, Capacity, Mask, QpState, QpType};
use wire::{Mtu, Psn, Qpn};

use super::object::{self, Handle};
use crate::edge::{Output, call, input};
use crate::sys::*;

impl Handle for ibv_qp {
    type Inner = Qp;
    const NAME: &str = "qp";
}

impl From<ibv_qp_cap> for Capacity {
    fn from(cap: ibv_qp_cap) -> Self {
        Self {
            send_wr: cap.max_send_wr,
            recv_wr: cap.max_recv_wr,
            send_sge: cap.max_send_sge,
            recv_sge: cap.max_recv_sge,
            inline: cap.max_inline_data,
        }
    }
}

impl From<Capacity> for ibv_qp_cap {
    fn from(capacity: Capacity) -> Self {
        Self {
            max_send_wr: capacity.send_wr,
            max_recv_wr: capacity.recv_wr,
            max_send_sge: capacity.send_sge,
            max_recv_sge: capacity.recv_sge,
            max_inline_data: capacity.inline,
        }
    }
}

impl From<&Attributes> for ibv_qp_attr {
    fn from(attributes: &Attributes) -> Self {
        Self {
            qp_state: attributes.state as u32,
            cur_qp_state: attributes.current_state as u32,
            path_mtu: attributes.mtu.code().into(),
            qkey: attributes.qkey,
            rq_psn: attributes.rq_psn.get(),
            sq_psn: attributes.sq_psn.get(),
            dest_qp_num: attributes.destination.get(),
            qp_access_flags: attributes.access.bits(),
            ah_attr: (&attributes.vector).into(),
            pkey_index: attributes.pkey_index,
            max_rd_atomic: attributes.max_rd_atomic,
            max_dest_rd_atomic: attributes.max_dest_rd_atomic,
            min_rnr_timer: attributes.min_rnr_timer,
            port_num: attributes.port,
            timeout: attributes.timeout,
            retry_cnt: attributes.retry_count,
            rnr_retry: attributes.rnr_retry,
            ..Self::default()
        }
    }
}

/// Fields that the mask does not name may hold anything.
fn to_attributes(attr: &ibv_qp_attr, mask: Mask) -> Result<Attributes> {
    fn named<T: Default>(
        is_named: bool,
        name: &'static str,
        code: u32,
        decode: fn(u32) -> Option<T>,
    ) -> Result<T> {
        if is_named { decode(code).ok_or(Error::invalid(name, code)) } else { Ok(T::default()) }
    }
    let state = |code| QpState::ALL.get(code as usize).copied();
    Ok(Attributes {
        state: named(mask.contains(Mask::STATE), "qp_state", attr.qp_state, state)?,
        current_state: named(
            mask.contains(Mask::CUR_STATE),
            "cur_qp_state",
            attr.cur_qp_state,
            state,
        )?,
        mtu: named(mask.contains(Mask::PATH_MTU), "path_mtu", attr.path_mtu, Mtu::from_code)?,
        access: Access::from_bits_truncate(attr.qp_access_flags),
        pkey_index: attr.pkey_index,
        port: attr.port_num,
        qkey: attr.qkey,
        vector: (&attr.ah_attr).into(),
        timeout: attr.timeout,
        retry_count: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        rq_psn: Psn::new(attr.rq_psn),
        sq_psn: Psn::new(attr.sq_psn),
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        destination: Qpn::new(attr.dest_qp_num),
    })
}

fn to_qp_type(code: u32) -> Result<QpType> {
    match code {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UC => Ok(QpType::Uc),
        IBV_QPT_UD => Ok(QpType::Ud),
        IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => {
            Err(Error::Unsupported("this type of QP"))
        }
        _ => Err(Error::invalid("qp_type", code)),
    }
}

/// # Safety
/// As for `ibv_create_qp`.
pub unsafe fn create(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let ((domain, context), asked) =
        unsafe { (object::with_context(pd)?, *input(init, "qp_init_attr")?) };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = asked;
    let (kind, capacity, signal_all) = (to_qp_type(qp_type)?, cap.into(), sq_sig_all != 0);
    // SAFETY: the caller's promise.
    let queues = unsafe { (object::get(send_cq)?, object::get(recv_cq)?, object::optional(srq)?) };
    let make = |_: &_, cookie| {
        let qp = {
            let (send_cq, recv_cq, srq) = queues;
            Qp::new(
                domain,
                QpSetup { qp_type: kind, capacity, signal_all, send_cq, recv_cq, srq, cookie },
            )?
        };
        // SAFETY: `init` was read above, and is also for results.
        unsafe { (*init).cap = qp.config().capacity.into() };
        let qp_num = qp.qpn().get();
        let public = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle: qp_num,
            qp_num,
            qp_type,
            ..Default::default()
        };
        Ok((public, qp))
    };
    // SAFETY: the context of a live object is open.
    unsafe { object::create(context, make) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: see the module's comment.
    call("ibv_create_qp", || unsafe { create(pd, init) }).pointer()
}

/// Modifies the QP, and keeps its `state` field in step.
///
/// # Safety
/// `qp` is null or live.
pub unsafe fn modify(qp: *mut ibv_qp, mask: Mask, change: &Attributes) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { object::get(qp) }?.modify(mask, change)?;
    if mask.contains(Mask::STATE) {
        // SAFETY: it is live.
        unsafe { (*qp).state = change.state as u32 };
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    let mask = Mask::from_bits_retain(mask as u32);
    // SAFETY: see the module's comment.
    call("ibv_modify_qp", || unsafe {
        modify(qp, mask, &to_attributes(input(attr, "attr")?, mask)?)
    })
    .errno()
}

/// Fills in everything, whatever the mask asks for.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    call("ibv_query_qp", || {
        // SAFETY: see the module's comment.
        let (inner, attr, init) = unsafe {
            (object::get(qp)?, Output::new(attr, "attr")?, Output::new(init, "init_attr")?)
        };
        let (attributes, config) = (inner.query()?, inner.config());
        // SAFETY: it is live.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *qp };
        let (cap, sq_sig_all) = (config.capacity.into(), config.signal_all.into());
        attr.set(ibv_qp_attr { cap, ..(&attributes).into() });
        init.set(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
        if mask as u32 & IBV_QP_STATE != 0 {
            // SAFETY: it is live.
            unsafe { (*qp).state = attributes.state as u32 };
        }
        Ok(())
    })
    .errno()
}

/// Only the last byte of a message is sure to land after the others, which is less than either
/// kind of order that this call can promise.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _opcode: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    let retire = |qp: &Qp| {
        qp.check_detached()?;
        qp.retire();
        Ok(())
    };
    // SAFETY: see the module's comment.
    call("ibv_destroy_qp", || unsafe { object::destroy(qp, retire) }).errno()
}
