//! `ibv_wr_*`: requests that are built call by call, and posted together or not at all.

use std::ffi::{c_int, c_void};

use device::{Draft, Error, Qp, Result};
use queue::{
    Atomic, Command, Flush, ImmOrInv, Key, Local, Operation, QpType, Remote, SendFlags, Sge,
};
use sys::*;
use wire::Qpn;

use super::{object, post, window};
use crate::edge::{hot_call_on, input};
use crate::held::Held;

/// What stands behind every `ibv_qp`.
#[derive(Default)]
#[repr(C)]
pub struct WholeQp {
    pub public: ibv_qp_ex,
    draft: Held<Draft>,
}

impl WholeQp {
    /// Refuses operations that a QP of this type cannot do, and makes the builders usable.
    pub fn extend(&mut self, qp_type: QpType, operations: u64) -> Result<()> {
        const UD: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        const UC: u64 = UD
            | IBV_QP_EX_WITH_SEND_WITH_INV
            | IBV_QP_EX_WITH_RDMA_WRITE
            | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | IBV_QP_EX_WITH_LOCAL_INV
            | IBV_QP_EX_WITH_BIND_MW;
        const RC: u64 = UC
            | IBV_QP_EX_WITH_RDMA_READ
            | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
            | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
            | IBV_QP_EX_WITH_FLUSH
            | IBV_QP_EX_WITH_ATOMIC_WRITE;
        let possible = match qp_type {
            QpType::Ud => UD,
            QpType::Uc => UC,
            _ => RC,
        };
        if operations & !possible != 0 {
            return Err(Error::Unsupported("one of the send_ops_flags on this type of QP"));
        }
        self.public = ibv_qp_ex {
            wr_atomic_cmp_swp: Some(compare_swap),
            wr_atomic_fetch_add: Some(fetch_add),
            wr_bind_mw: Some(bind),
            wr_local_inv: Some(invalidate),
            wr_rdma_read: Some(read),
            wr_rdma_write: Some(write),
            wr_rdma_write_imm: Some(write_immediate),
            wr_send: Some(send),
            wr_send_imm: Some(send_immediate),
            wr_send_inv: Some(send_invalidate),
            wr_set_ud_addr: Some(set_destination),
            wr_set_xrc_srqn: Some(set_srq),
            wr_set_inline_data: Some(set_inline),
            wr_set_inline_data_list: Some(set_inline_list),
            wr_set_sge: Some(set_sge),
            wr_set_sge_list: Some(set_sge_list),
            wr_start: Some(start),
            wr_complete: Some(complete),
            wr_abort: Some(abort),
            wr_atomic_write: Some(atomic_write),
            wr_flush: Some(flush),
            ..self.public
        };
        Ok(())
    }
}

/// Null unless the QP was created with `send_ops_flags`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    let extended = qp.cast::<ibv_qp_ex>();
    // SAFETY: see the module's comment. Every QP of ours has room for the extended struct.
    let is_extended = !qp.is_null() && unsafe { (*extended).wr_start }.is_some();
    if is_extended { extended } else { std::ptr::null_mut() }
}

/// # Safety
/// `qp` is live. The header has read our function's address from it, so it is not null.
#[inline(always)]
unsafe fn draft<'a>(qp: *mut ibv_qp_ex) -> &'a Held<Draft> {
    // SAFETY: the caller's promise.
    unsafe { &(*qp.cast::<WholeQp>()).draft }
}

/// Edits the draft. An error is kept for `ibv_wr_complete` to return.
///
/// # Safety
/// `qp` is live, and no other thread is between its start and its completion.
#[inline(always)]
unsafe fn edit(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut Draft, &Qp) -> Result<()>) {
    if let (Some(draft), Some(inner)) =
        // SAFETY: see the module's comment.
        unsafe { (draft(qp).get(), object::usable::<ibv_qp>(qp.cast())) }
        && let Err(error) = change(draft, inner)
    {
        draft.set_error(error);
    }
}

/// Begins a request.
///
/// # Safety
/// As for [`edit`].
#[inline(always)]
unsafe fn begin(qp: *mut ibv_qp_ex, operation: impl FnOnce() -> Result<Operation>) {
    // SAFETY: the caller's promise.
    unsafe {
        let (wr_id, flags) = ((*qp).wr_id, SendFlags::from_bits_truncate((*qp).wr_flags as u8));
        edit(qp, |draft, qp| draft.begin(qp, wr_id, flags, operation()?));
    }
}

/// Declares entry points that begin a request, or that edit the latest.
macro_rules! builders {
    ($($how:ident fn $name:ident($($argument:ident: $type:ty),*) $body:expr;)+) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: see the module's comment.
            unsafe { $how(qp, $body) }
        }
    )+};
}

fn remote(rkey: u32, iova: u64) -> Remote {
    Remote { iova, key: Key(rkey) }
}

builders! {
    begin fn send() || Ok(Operation::Send { imm_or_inv: ImmOrInv::None });
    begin fn send_immediate(data: be32) || Ok(Operation::Send { imm_or_inv: ImmOrInv::Immediate(data) });
    begin fn send_invalidate(rkey: u32) || Ok(Operation::Send { imm_or_inv: ImmOrInv::Invalidate(rkey) });
    begin fn read(rkey: u32, at: u64) || Ok(Operation::Read { remote: remote(rkey, at) });
    begin fn write(rkey: u32, at: u64)
        || Ok(Operation::Write { remote: remote(rkey, at), immediate: None });
    begin fn write_immediate(rkey: u32, at: u64, data: be32)
        || Ok(Operation::Write { remote: remote(rkey, at), immediate: Some(data) });
    begin fn fetch_add(rkey: u32, at: u64, amount: u64)
        || Ok(Operation::Atomic { remote: remote(rkey, at), atomic: Atomic::FetchAdd(amount) });
    begin fn compare_swap(rkey: u32, at: u64, expected: u64, new: u64) || {
        let atomic = Atomic::CompareSwap { expected, new };
        Ok(Operation::Atomic { remote: remote(rkey, at), atomic })
    };
    begin fn atomic_write(rkey: u32, at: u64, bytes: *const c_void) || {
        let command = Command::AtomicWrite(*input(bytes.cast(), "atomic_wr")?);
        Ok(Operation::Command { remote: remote(rkey, at), command })
    };
    begin fn flush(rkey: u32, at: u64, len: usize, placement: u8, level: u8) || {
        let command = Command::Flush(Flush::new(len as u64, placement, level)?);
        Ok(Operation::Command { remote: remote(rkey, at), command })
    };
    begin fn invalidate(rkey: u32) || Ok(Operation::Local(Local::Invalidate(Key(rkey))));
    begin fn bind(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info)
        || window::bind_by_request(mw, rkey, input(info, "bind_info")?);

    edit fn set_destination(ah: *mut ibv_ah, qpn: u32, qkey: u32)
        |draft, _| draft.set_destination(object::get(ah)?.destination(Qpn::new(qpn), qkey));
    edit fn set_srq(number: u32) |draft, _| draft.set_srq(number);
    edit fn set_sge(lkey: u32, iova: u64, len: u32)
        |draft, qp| draft.set_sges(qp, &[Sge { iova, len, key: Key(lkey) }]);
    edit fn set_sge_list(count: usize, list: *const ibv_sge)
        |draft, qp| draft.set_sges(qp, post::sges(list, count.try_into().unwrap_or(c_int::MAX))?);
    edit fn set_inline(start: *mut c_void, len: usize)
        |draft, qp| draft.add_inline(qp, start.expose_provenance() as u64, len);
    edit fn set_inline_list(count: usize, list: *const ibv_data_buf) |draft, qp| {
        (0..count).try_for_each(|at| {
            let ibv_data_buf { addr, length } = *input(list.wrapping_add(at), "buf_list")?;
            draft.add_inline(qp, addr.expose_provenance() as u64, length)
        })
    };
}

/// In a forked child the draft's lock may be held for good, by a thread that the child lacks. So it
/// is left alone there, and `ibv_wr_complete` gives the error.
///
/// # Safety
/// As for [`draft`].
#[inline(always)]
unsafe fn usable_draft<'a>(qp: *mut ibv_qp_ex) -> Option<(&'a Qp, &'a Held<Draft>)> {
    // SAFETY: the caller's promise.
    unsafe { object::usable::<ibv_qp>(qp.cast()).map(|inner| (inner, draft(qp))) }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: see the module's comment.
    if let Some((inner, draft)) = unsafe { usable_draft(qp) } {
        inner.enter();
        // SAFETY: a QP never moves.
        unsafe { draft.acquire() }.clear();
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: see the module's comment.
    if let Some((inner, draft)) = unsafe { usable_draft(qp) } {
        // SAFETY: the caller is the thread that started.
        unsafe { draft.release() };
        inner.leave();
    }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        let posted = hot_call_on("ibv_wr_complete", qp.cast::<ibv_qp>(), |inner| {
            device::admit_post("ibv_wr_complete")?;
            draft(qp).get().ok_or(Error::NotStarted("ibv_wr_start"))?.post(inner)
        });
        abort(qp);
        posted.errno()
    }
}
