//! Extended CQs, which are polled one completion at a time and can give timestamps.

use std::ffi::c_int;

use device::{Cq, CqSetup, Error, Result};
use sys::*;

use super::{context, cq, object, wc};
use crate::edge::{call, hot_call_on, input};
use crate::held::Held;

/// What stands behind every `ibv_cq`.
#[derive(Default)]
#[repr(C)]
pub struct WholeCq {
    pub public: ibv_cq_ex,
    /// The completion that is being read, and its timestamp.
    current: Held<(ibv_wc, u64)>,
}

pub unsafe extern "C" fn create(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    const STAMPS: u64 =
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    // SAFETY: see the module's comment. A field is read only if the mask says that it exists.
    call("ibv_create_cq_ex", || unsafe {
        input(attr.cast::<u8>(), "cq_attr")?;
        let (mask, wc_flags) = ((*attr).comp_mask, (*attr).wc_flags);
        if mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) != 0 {
            return Err(Error::invalid("comp_mask", mask));
        }
        let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*attr).flags } else { 0 };
        if flags & !(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0
            || wc_flags & !(IBV_WC_STANDARD_FLAGS | STAMPS) != 0
        {
            return Err(Error::Unsupported("one of the flags"));
        }
        let has_parent = mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
        let setup = CqSetup {
            entries: (*attr).cqe,
            channel: object::optional((*attr).channel)?,
            parent: has_parent.then(|| object::get((*attr).parent_domain)).transpose()?,
            timestamps: wc_flags & STAMPS != 0,
            ignores_overrun: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
            is_single_threaded: flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0,
        };
        let (channel, cq_context) = ((*attr).channel, (*attr).cq_context);
        let public = ibv_cq_ex { context, channel, cq_context, ..readers() };
        Ok(cq::create(public, (*attr).comp_vector.into(), setup)?.cast())
    })
    .pointer()
}

/// # Safety
/// `cq` is live. The header has read our function's address from it, so it is not null.
#[inline(always)]
unsafe fn current<'a>(cq: *mut ibv_cq_ex) -> &'a Held<(ibv_wc, u64)> {
    // SAFETY: the caller's promise.
    unsafe { &(*cq.cast::<WholeCq>()).current }
}

fn readers() -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, $pattern:pat => $value:expr) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: see the module's comment. The caller is the thread that polls.
                unsafe { current(cq).get() }.map_or(0, |&mut $pattern| $value)
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(u32, (wc, _) => wc.opcode),
        read_vendor_err: reader!(u32, (wc, _) => wc.vendor_err),
        read_byte_len: reader!(u32, (wc, _) => wc.byte_len),
        read_imm_data: reader!(be32, (wc, _) => wc.imm_data),
        read_qp_num: reader!(u32, (wc, _) => wc.qp_num),
        read_src_qp: reader!(u32, (wc, _) => wc.src_qp),
        read_wc_flags: reader!(u32, (wc, _) => wc.wc_flags),
        read_slid: reader!(u32, (wc, _) => wc.slid.into()),
        read_sl: reader!(u8, (wc, _) => wc.sl),
        read_dlid_path_bits: reader!(u8, (wc, _) => wc.dlid_path_bits),
        read_completion_ts: reader!(u64, (_, stamp) => stamp),
        read_completion_wallclock_ns: reader!(u64, (_, stamp) => os::clock::to_wall_clock(stamp)),
        ..Default::default()
    }
}

/// Only success must be followed by `ibv_end_poll`.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // In a forked child the lock may be held for good, by a thread that the child lacks.
    let enter = |inner: &Cq| {
        inner.enter();
        Ok(())
    };
    // SAFETY: see the module's comment.
    if let Err(errno) = unsafe { hot_call_on("ibv_start_poll", cq.cast::<ibv_cq>(), enter) }.0 {
        return errno;
    }
    // SAFETY: see the module's comment. A CQ never moves.
    unsafe {
        current(cq).acquire();
        let errno = poll(cq, "ibv_start_poll", attr.as_ref().map_or(0, |attr| attr.comp_mask));
        if errno != 0 {
            end_poll(cq);
        }
        errno
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { poll(cq, "ibv_next_poll", 0) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: see the module's comment.
    unsafe {
        current(cq).release();
        object::usable(cq.cast::<ibv_cq>()).inspect(|inner| inner.leave());
    }
}

/// # Safety
/// `cq` is live, and no other thread is polling it.
unsafe fn poll(cq: *mut ibv_cq_ex, name: &str, mask: u32) -> c_int {
    // SAFETY: the caller's promise.
    let polled = unsafe {
        hot_call_on(name, cq.cast::<ibv_cq>(), |inner| {
            let place = current(cq).get().ok_or(Error::NotStarted("ibv_start_poll"))?;
            if mask != 0 {
                return Err(Error::invalid("comp_mask", mask));
            }
            Ok(inner.poll(1, |_, completion, stamp| {
                wc::write(&raw mut place.0, completion, inner.1);
                place.1 = stamp;
                ((*cq).wr_id, (*cq).status) = (place.0.wr_id, place.0.status);
            }))
        })
    };
    polled.0.map_or_else(|errno| errno, |count| if count == 0 { libc::ENOENT } else { 0 })
}

/// The clock of completion timestamps, which ticks once a nanosecond.
pub unsafe extern "C" fn query_clock(
    context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    call("ibv_query_rt_values_ex", || -> Result<()> {
        // SAFETY: see the module's comment.
        let (open, values) = unsafe { (context::get(context)?, values.as_mut()) };
        open.context.check_present()?;
        let values = values.ok_or(Error::Null("values"))?;
        values.comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
        // As on mlx5, the count of ticks is all in `tv_nsec`.
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: os::clock::timestamp() as i64 };
        Ok(())
    })
    .errno()
}
