//! Changing, querying and destroying queue pairs.

use std::ffi::c_int;

use device::{Error, Labelled, Qp, Result};
use queue::{Access, Attributes, Capacity, Mask, QpState};
use sys::*;
use wire::{Mtu, Psn, Qpn};

use super::ah::{ah_attr_of, vector_of};
use super::builders::WholeQp;
use super::object::{self, Handle};
use crate::edge::{Output, call_about, call_on, input};

impl Handle for ibv_qp {
    type Whole = WholeQp;
    type Inner = Qp;
    const NAME: &str = "qp";
}

pub fn capacity_of(cap: ibv_qp_cap) -> Capacity {
    Capacity {
        send_wr: cap.max_send_wr,
        recv_wr: cap.max_recv_wr,
        send_sge: cap.max_send_sge,
        recv_sge: cap.max_recv_sge,
        inline: cap.max_inline_data,
    }
}

pub fn cap_of(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_wr,
        max_recv_wr: capacity.recv_wr,
        max_send_sge: capacity.send_sge,
        max_recv_sge: capacity.recv_sge,
        max_inline_data: capacity.inline,
    }
}

pub fn qp_attr_of(attributes: &Attributes) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attributes.state as u32,
        cur_qp_state: attributes.current_state as u32,
        path_mtu: attributes.mtu.code().into(),
        qkey: attributes.qkey,
        rq_psn: attributes.rq_psn.get(),
        sq_psn: attributes.sq_psn.get(),
        dest_qp_num: attributes.destination.get(),
        qp_access_flags: attributes.access.bits(),
        ah_attr: ah_attr_of(&attributes.vector),
        pkey_index: attributes.pkey_index,
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
        min_rnr_timer: attributes.min_rnr_timer,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        en_sqd_async_notify: attributes.notify_drained.into(),
        sq_draining: attributes.draining.into(),
        ..ibv_qp_attr::default()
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
        access: Access::from_bits_truncate(attr.qp_access_flags) - Access::RELAXED_ORDERING,
        pkey_index: attr.pkey_index,
        port: attr.port_num,
        qkey: attr.qkey,
        vector: vector_of(&attr.ah_attr),
        timeout: attr.timeout,
        retry_count: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        rq_psn: Psn::new(attr.rq_psn),
        sq_psn: Psn::new(attr.sq_psn),
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        destination: Qpn::new(attr.dest_qp_num),
        notify_drained: attr.en_sqd_async_notify != 0,
        draining: false,
    })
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
    let subject =
        || {
            // SAFETY: see the module's comment.
            let (qp, attr) = unsafe { (object::usable(qp)?, attr.as_ref()?) };
            let from = qp.state();
            let to = if mask.contains(Mask::STATE) {
                QpState::ALL.get(attr.qp_state as usize)
            } else {
                Some(&from)
            };
            Some(to.map_or_else(
                || qp.label().to_string(),
                |to| format!("{}, {from} -> {to}", qp.label()),
            ))
        };
    // SAFETY: see the module's comment.
    call_about("ibv_modify_qp", subject, || unsafe {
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
    let query = |inner: &Qp| {
        // SAFETY: see the module's comment.
        let (attr, init) = unsafe { (Output::new(attr, "attr")?, Output::new(init, "init_attr")?) };
        let (attributes, config) = (inner.query()?, inner.config());
        // SAFETY: it is live.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *qp };
        let (cap, sq_sig_all) = (cap_of(config.capacity), config.signal_all.into());
        attr.set(ibv_qp_attr { cap, ..qp_attr_of(&attributes) });
        init.set(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
        if mask as u32 & IBV_QP_STATE != 0 {
            // SAFETY: it is live.
            unsafe { (*qp).state = attributes.state as u32 };
        }
        Ok(())
    };
    // SAFETY: see the module's comment.
    unsafe { call_on("ibv_query_qp", qp, query) }.errno()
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
    unsafe { object::destroy("ibv_destroy_qp", qp, retire) }
}
