//! Posting work requests.

use std::ffi::c_int;
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};

use device::{Error, Qp, Result};
use queue::{
    Atomic, Destination, ExpressRequest, ImmOrInv, Key, Local, Operation, QpType, Remote,
    SendFlags, SendRequest, Sge,
};
use sys::*;
use wire::Qpn;

use super::object::{self, Handle};
use super::window;
use crate::edge::{hot_call_on, unsigned};

const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, len) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

/// Runs `post` with a cursor at the list's first request. If it fails, `bad` gets the cursor.
///
/// # Safety
/// `queue` is null or live, and `bad` is null or writable.
#[inline]
unsafe fn post_list<H: Handle, W>(
    name: &str,
    queue: *mut H,
    mut cursor: *mut W,
    bad: *mut *mut W,
    post: impl FnOnce(&H::Inner, &mut *mut W) -> Result<()>,
) -> c_int {
    let post = |queue: &_| device::admit_post(name).and_then(|()| post(queue, &mut cursor));
    // SAFETY: the caller's promise.
    let errno = unsafe { hot_call_on(name, queue, post) }.errno();
    if errno != 0 && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(cursor) };
    }
    errno
}

/// # Safety
/// `list` is null or has `count` entries, unless that is more than any queue takes.
#[inline(always)]
pub(super) unsafe fn sges<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    /// Stands for a list that is too long, which we must not look at.
    static TOO_MANY: [Sge; queue::limits::MAX_SGE as usize + 1] =
        [Sge { iova: 0, len: 0, key: Key(0) }; _];
    match unsigned(count, "num_sge")? as usize {
        0 => Ok(&[]),
        count if count > TOO_MANY.len() => Ok(&TOO_MANY),
        _ if list.is_null() => Err(Error::Null("sg_list")),
        // SAFETY: the caller's promise, and the two structs have the same layout.
        count => Ok(unsafe { std::slice::from_raw_parts(list.cast(), count) }),
    }
}

#[inline(always)]
fn remote(wr: &ibv_send_wr) -> Remote {
    // SAFETY: the member is plain integers.
    let rdma = unsafe { &wr.wr.rdma };
    Remote { iova: rdma.remote_addr, key: Key(rdma.rkey) }
}

/// # Safety
/// The objects that a bind names are null or live.
#[inline]
unsafe fn operation(wr: &ibv_send_wr) -> Result<Operation> {
    // SAFETY: the member is plain integers.
    let atomic = unsafe { &wr.wr.atomic };
    let remote = || remote(wr);
    let on_word = |operation| Operation::Atomic {
        remote: Remote { iova: atomic.remote_addr, key: Key(atomic.rkey) },
        atomic: operation,
    };
    Ok(match wr.opcode {
        IBV_WR_SEND => Operation::Send { imm_or_inv: ImmOrInv::None },
        IBV_WR_SEND_WITH_IMM => Operation::Send { imm_or_inv: ImmOrInv::Immediate(wr.imm_data) },
        IBV_WR_SEND_WITH_INV => Operation::Send { imm_or_inv: ImmOrInv::Invalidate(wr.imm_data) },
        IBV_WR_RDMA_WRITE => Operation::Write { remote: remote(), immediate: None },
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Operation::Write { remote: remote(), immediate: Some(wr.imm_data) }
        }
        IBV_WR_RDMA_READ => Operation::Read { remote: remote() },
        IBV_WR_ATOMIC_FETCH_AND_ADD => on_word(Atomic::FetchAdd(atomic.compare_add)),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            on_word(Atomic::CompareSwap { expected: atomic.compare_add, new: atomic.swap })
        }
        IBV_WR_LOCAL_INV => Operation::Local(Local::Invalidate(Key(wr.imm_data))),
        IBV_WR_BIND_MW => {
            let ibv_send_wr_bind { mw, rkey, bind_info } = &wr.bind_mw;
            // SAFETY: the caller's promise.
            unsafe { window::bind_by_request(*mw, *rkey, bind_info) }?
        }
        IBV_WR_TSO | IBV_WR_DRIVER1 | IBV_WR_FLUSH | IBV_WR_ATOMIC_WRITE => {
            return Err(Error::Unsupported("this opcode in ibv_post_send"));
        }
        other => return Err(Error::invalid("opcode", other)),
    })
}

/// # Safety
/// `wr` is a SEND on a UD QP, so its address handle is null or live.
unsafe fn destination(wr: &ibv_send_wr) -> Result<Option<Destination>> {
    // SAFETY: the caller's promise.
    let (ud, ah) = unsafe { (wr.wr.ud, object::optional(wr.wr.ud.ah)?) };
    Ok(ah.map(|ah| ah.destination(Qpn::new(ud.remote_qpn), ud.remote_qkey)))
}

/// The one entry of a list, if it has exactly one.
///
/// # Safety
/// `list` is null or has `count` entries.
#[inline(always)]
unsafe fn only_sge(list: *const ibv_sge, count: c_int) -> Option<Sge> {
    // The application has just stored the fields one by one. A load that spans two stores waits
    // for all earlier ones, which may be to a ring, so keep the compiler from merging them.
    // SAFETY: the caller's promise.
    (count == 1 && !list.is_null()).then(|| unsafe {
        let iova = (&raw const (*list).addr).read_volatile();
        let len = (&raw const (*list).length).read_volatile();
        Sge { iova, len, key: Key((&raw const (*list).lkey).read_volatile()) }
    })
}

/// Runs an attempt at the express lane. What that leaves, or dies of, the general way reports.
#[inline(always)]
fn express(attempt: impl FnOnce() -> Option<bool>) -> bool {
    matches!(catch_unwind(AssertUnwindSafe(attempt)), Ok(Some(true)))
}

fn send_flags(wr: &ibv_send_wr) -> SendFlags {
    SendFlags::from_bits_truncate(wr.send_flags as u8)
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        let posted = express(|| {
            send_express(qp, first.as_ref().filter(|wr| wr.opcode == IBV_WR_SEND)?, None)
        });
        if posted { 0 } else { post_write_or_any(qp, first, bad) }
    }
}

/// # Safety
/// `qp` is null or live, and `wr` is valid.
#[inline(always)]
unsafe fn send_express(qp: *mut ibv_qp, wr: &ibv_send_wr, target: Option<Remote>) -> Option<bool> {
    if !wr.next.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    let (qp, sge) = unsafe { (object::usable(qp)?, only_sge(wr.sg_list, wr.num_sge)?) };
    Some(qp.send_express(ExpressRequest { wr_id: wr.wr_id, target, flags: send_flags(wr), sge }))
}

/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
unsafe fn post_write_or_any(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let posted = express(|| {
            let wr = first.as_ref().filter(|wr| wr.opcode == IBV_WR_RDMA_WRITE)?;
            send_express(qp, wr, Some(remote(wr)))
        });
        if posted { 0 } else { post_any_sends(qp, first, bad) }
    }
}

/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
unsafe fn post_any_sends(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let post = |qp: &Qp, cursor: &mut *mut ibv_send_wr| {
        let (mut batch, is_datagram) = (qp.sends(), qp.config().qp_type == QpType::Ud);
        // SAFETY: each request of the list is valid.
        while let Some(wr) = unsafe { cursor.as_ref() } {
            // SAFETY: as above.
            let operation = unsafe { operation(wr) }?;
            let has_handle = is_datagram && matches!(operation, Operation::Send { .. });
            // SAFETY: as above.
            let destination = if has_handle { unsafe { destination(wr) }? } else { None };
            let count = if matches!(operation, Operation::Local(_)) { 0 } else { wr.num_sge };
            // SAFETY: as above.
            let (sges, srq) = (unsafe { sges(wr.sg_list, count) }?, Some(wr.qp_type));
            let (wr_id, flags, destination) = (wr.wr_id, send_flags(wr), destination.as_ref());
            batch.post(&SendRequest { wr_id, operation, flags, sges, destination, srq })?;
            *cursor = wr.next;
        }
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { post_list("ibv_post_send", qp, first, bad, post) }
}

/// # Safety
/// The cursor is at a valid list.
#[inline]
unsafe fn post_receives(
    cursor: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { cursor.as_ref() } {
        // SAFETY: the caller's promise.
        post(wr.wr_id, unsafe { sges(wr.sg_list, wr.num_sge) }?)?;
        *cursor = wr.next;
    }
    Ok(())
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        let posted = express(|| {
            let wr = first.as_ref().filter(|wr| wr.next.is_null())?;
            Some(object::usable(qp)?.receive_express(wr.wr_id, only_sge(wr.sg_list, wr.num_sge)?))
        });
        if posted { 0 } else { post_any_receives(qp, first, bad) }
    }
}

/// # Safety
/// As for `ibv_post_recv`.
#[inline(never)]
unsafe fn post_any_receives(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        post_list("ibv_post_recv", qp, first, bad, |qp, cursor| {
            let mut batch = qp.receives();
            post_receives(cursor, |wr_id, sges| batch.post(wr_id, sges))
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        post_list("ibv_post_srq_recv", srq, first, bad, |srq, cursor| {
            post_receives(cursor, |wr_id, sges| srq.post(wr_id, sges))
        })
    }
}
