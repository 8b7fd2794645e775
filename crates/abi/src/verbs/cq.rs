//! Completion queues and channels.

use std::ffi::{c_int, c_uint, c_void};

use device::{Channel, Cq, Error};
use queue::{Arm, Completion};

use super::object::{self, Handle};
use crate::edge::{Output, call, hot_call, take_token, unsigned};
use crate::sys::*;

/// All vectors behave alike. There are several for programs that spread their CQs.
pub const VECTORS: c_int = 16;

/// On RoCE, `wc.sl` tells the kind of packet that a datagram came in.
const PACKET_IPV6: u8 = 1;
const PACKET_IPV4: u8 = 2;

impl Handle for ibv_comp_channel {
    type Inner = Channel;
    const NAME: &str = "channel";
}

impl Handle for ibv_cq {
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
    call("ibv_destroy_comp_channel", || unsafe { object::destroy(channel, Channel::retire) })
        .errno()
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
        object::create(context, |open, cookie| {
            if !(0..VECTORS).contains(&vector) {
                return Err(Error::invalid("comp_vector", vector));
            }
            let cq =
                Cq::new(&open.context, unsigned(cqe, "cqe")?, object::optional(channel)?, cookie)?;
            let (handle, cqe) = (cq.id(), cq.capacity() as c_int);
            Ok((ibv_cq { context, channel, cq_context, handle, cqe, ..Default::default() }, cq))
        })
    })
    .pointer()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_destroy_cq", || unsafe { object::destroy(cq, Cq::retire) }).errno()
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, wc: *mut ibv_wc) -> c_int {
    let polled = hot_call("ibv_poll_cq", || {
        // SAFETY: see the module's comment.
        let (cq, most) = (unsafe { object::get(cq) }?, unsigned(most, "num_entries")?);
        if wc.is_null() && most > 0 {
            return Err(Error::Null("wc"));
        }
        // SAFETY: the caller's array has `most` entries.
        Ok(cq.poll(most as usize, |at, completion| unsafe { wc.add(at).write(to_wc(completion)) }))
    });
    polled.0.map_or_else(|errno| -errno, |count| count as c_int)
}

#[inline]
fn to_wc(completion: &Completion) -> ibv_wc {
    let Completion { wr_id, qpn, status, opcode, len, immediate, origin } = *completion;
    ibv_wc {
        wr_id,
        status: status as u32,
        opcode: opcode as u32,
        byte_len: len,
        imm_data: immediate.unwrap_or(0),
        qp_num: qpn.get(),
        src_qp: origin.map_or(0, |origin| origin.qpn.get()),
        wc_flags: immediate.map_or(0, |_| IBV_WC_WITH_IMM) | origin.map_or(0, |_| IBV_WC_GRH),
        sl: origin.map_or(0, |origin| if origin.over_ipv4 { PACKET_IPV4 } else { PACKET_IPV6 }),
        ..Default::default()
    }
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
        unsafe { object::get(cq) }?.acknowledge(events);
        Ok(())
    });
}
