//! Memory windows.

use std::ffi::c_int;

use device::{Error, Mw, Result};
use queue::{Access, Binding, Key, Local, Operation, SendFlags, SendRequest, WindowType};
use sys::*;

use super::object::{self, Handle};
use crate::edge::{call_on, input};

impl Handle for ibv_mw {
    type Whole = Self;
    type Inner = Mw;
    const NAME: &str = "mw";
}

pub unsafe extern "C" fn alloc(pd: *mut ibv_pd, r#type: u32) -> *mut ibv_mw {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_alloc_mw", pd, |domain| {
            let kind = match r#type {
                IBV_MW_TYPE_1 => WindowType::One,
                IBV_MW_TYPE_2 => WindowType::Two,
                other => return Err(Error::invalid("type", other)),
            };
            let (mw, context) = (Mw::new(domain, kind)?, object::with_context(pd)?.1);
            let public = ibv_mw { context, pd, rkey: mw.first_key().0, handle: mw.id(), r#type };
            object::create(context, |_, _| Ok((public, mw)))
        })
    }
    .pointer()
}

pub unsafe extern "C" fn dealloc(mw: *mut ibv_mw) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_dealloc_mw", mw, |_| Ok(())) }
}

/// Only the low byte of `rkey` counts.
///
/// # Safety
/// The window and the region are null or live.
unsafe fn operation(
    mw: *mut ibv_mw,
    kind: WindowType,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Operation> {
    // SAFETY: the caller's promise.
    let (window, region) = unsafe { (object::get(mw)?, object::optional(info.mr)?) };
    if window.kind() != kind {
        return Err(Error::WindowType);
    }
    let flags = info.mw_access_flags;
    Ok(Operation::Local(Local::Bind(Binding {
        key: window.first_key().with_low_byte(rkey as u8),
        region: region.map_or(Key(0), |region| region.key()),
        iova: info.addr,
        len: info.length,
        access: Access::from_bits(flags).ok_or(Error::invalid("mw_access_flags", flags))?,
    })))
}

/// # Safety
/// The window and the region are null or live.
#[cold]
pub(super) unsafe fn bind_by_request(
    mw: *mut ibv_mw,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Operation> {
    // SAFETY: the caller's promise.
    unsafe { operation(mw, WindowType::Two, rkey, info) }
}

/// The new key shows at once, although it works only once the request has completed.
pub unsafe extern "C" fn bind(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_bind_mw", qp, |qp| {
            let (bind, old) = (input(bind, "mw_bind")?, Key(input(mw, "mw")?.rkey));
            let new = old.with_low_byte((old.0 as u8).wrapping_add(1));
            qp.sends().post(&SendRequest {
                wr_id: bind.wr_id,
                operation: operation(mw, WindowType::One, new.0, &bind.bind_info)?,
                flags: SendFlags::from_bits_truncate(bind.send_flags as u8),
                ..SendRequest::default()
            })?;
            (*mw).rkey = new.0;
            Ok(())
        })
    }
    .errno()
}
