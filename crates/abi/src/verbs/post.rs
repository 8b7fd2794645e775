//! Posting work requests.

use std::ffi::c_int;
use std::mem::offset_of;

use device::{Error, Result, SendBatch};
use queue::{Atomic, Destination, Key, Operation, QpType, Remote, SendFlags, SendRequest, Sge};
use wire::Qpn;

use super::object;
use crate::edge::{hot_call, unsigned};
use crate::sys::*;

const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, len) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

/// Runs `post` with a cursor at the list's first request. If it fails, `bad` gets the cursor.
///
/// # Safety
/// `bad` is null or writable.
#[inline]
unsafe fn post_list<W>(
    name: &str,
    mut cursor: *mut W,
    bad: *mut *mut W,
    post: impl FnOnce(&mut *mut W) -> Result<()>,
) -> c_int {
    let errno = hot_call(name, || post(&mut cursor)).errno();
    if errno != 0 && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(cursor) };
    }
    errno
}

/// # Safety
/// `list` is null or has `count` entries, unless that is more than any queue takes.
#[inline(always)]
unsafe fn sges<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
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

#[inline]
fn operation(wr: &ibv_send_wr) -> Result<Operation> {
    // SAFETY: both members are plain integers.
    let (rdma, atomic) = unsafe { (&wr.wr.rdma, &wr.wr.atomic) };
    let remote = || Remote { iova: rdma.remote_addr, key: Key(rdma.rkey) };
    let on_word = |operation| Operation::Atomic {
        remote: Remote { iova: atomic.remote_addr, key: Key(atomic.rkey) },
        atomic: operation,
    };
    Ok(match wr.opcode {
        IBV_WR_SEND => Operation::Send { immediate: None },
        IBV_WR_SEND_WITH_IMM => Operation::Send { immediate: Some(wr.imm_data) },
        IBV_WR_RDMA_WRITE => Operation::Write { remote: remote(), immediate: None },
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Operation::Write { remote: remote(), immediate: Some(wr.imm_data) }
        }
        IBV_WR_RDMA_READ => Operation::Read { remote: remote() },
        IBV_WR_ATOMIC_FETCH_AND_ADD => on_word(Atomic::FetchAdd(atomic.compare_add)),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            on_word(Atomic::CompareSwap { expected: atomic.compare_add, new: atomic.swap })
        }
        IBV_WR_LOCAL_INV..=IBV_WR_DRIVER1 | IBV_WR_FLUSH | IBV_WR_ATOMIC_WRITE => {
            return Err(Error::Unsupported("this opcode"));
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

/// # Safety
/// `wr` is a valid request.
#[inline(always)]
unsafe fn post_one(
    batch: &mut SendBatch,
    wr: &ibv_send_wr,
    operation: Operation,
    destination: Option<&Destination>,
) -> Result<()> {
    let flags = SendFlags::from_bits_truncate(wr.send_flags as u8);
    // SAFETY: the caller's promise.
    let sges = unsafe { sges(wr.sg_list, wr.num_sge) }?;
    batch.post(&SendRequest { wr_id: wr.wr_id, operation, flags, sges, destination })
}

/// # Safety
/// `wr` is a valid request, for a UD QP if `is_datagram`.
#[inline(never)]
unsafe fn post_any(batch: &mut SendBatch, wr: &ibv_send_wr, is_datagram: bool) -> Result<()> {
    let operation = operation(wr)?;
    let has_handle = is_datagram && matches!(operation, Operation::Send { .. });
    // SAFETY: the caller's promise.
    unsafe {
        let destination = if has_handle { destination(wr)? } else { None };
        post_one(batch, wr, operation, destination.as_ref())
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let post = |cursor: &mut *mut ibv_send_wr| {
        // SAFETY: see the module's comment.
        let qp = unsafe { object::get(qp) }?;
        let mut batch = qp.sends();
        // SAFETY: each request of the list is valid.
        while let Some(wr) = unsafe { cursor.as_ref() } {
            let is_datagram = qp.config().qp_type == QpType::Ud;
            // The same code twice, so that the compiler makes a short copy for the commonest request.
            // SAFETY: see the module's comment.
            unsafe {
                if wr.opcode == IBV_WR_SEND && !is_datagram {
                    post_one(&mut batch, wr, Operation::Send { immediate: None }, None)?;
                } else {
                    post_any(&mut batch, wr, is_datagram)?;
                }
            }
            *cursor = wr.next;
        }
        Ok(())
    };
    // SAFETY: see the module's comment.
    unsafe { post_list("ibv_post_send", first, bad, post) }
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
        post_list("ibv_post_recv", first, bad, |cursor| {
            let mut batch = object::get(qp)?.receives();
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
        post_list("ibv_post_srq_recv", first, bad, |cursor| {
            let srq = object::get(srq)?;
            post_receives(cursor, |wr_id, sges| srq.post(wr_id, sges))
        })
    }
}
