//! Device memory.

use std::ffi::{c_int, c_uint, c_void};

use device::{Dm, Error, Mr};
use sys::*;

use super::memory;
use super::object::{self, Handle};
use crate::edge::{call, call_on, input};

impl Handle for ibv_dm {
    type Whole = Self;
    type Inner = Dm;
    const NAME: &str = "dm";
}

pub unsafe extern "C" fn alloc(
    context: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    // SAFETY: see the module's comment.
    call("ibv_alloc_dm", || unsafe {
        let ibv_alloc_dm_attr { length, log_align_req, comp_mask } = *input(attr, "attr")?;
        if comp_mask != 0 {
            return Err(Error::invalid("comp_mask", comp_mask));
        }
        object::create(context, |open, _| {
            let dm = Dm::new(&open.context, length as u64, log_align_req)?;
            let public = ibv_dm {
                context,
                memcpy_to_dm: Some(copy_in),
                memcpy_from_dm: Some(copy_out),
                comp_mask: IBV_DM_MASK_HANDLE,
                handle: dm.id(),
            };
            Ok((public, dm))
        })
    })
    .pointer()
}

pub unsafe extern "C" fn free(dm: *mut ibv_dm) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_free_dm", dm, Dm::retire) }
}

unsafe extern "C" fn copy_in(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    let from = queue::Address(from.expose_provenance() as u64);
    // SAFETY: see the module's comment.
    unsafe { call_on("ibv_memcpy_to_dm", dm, |dm| dm.write(offset, from, len as u64)) }.errno()
}

unsafe extern "C" fn copy_out(to: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int {
    // SAFETY: the application asks for them to be filled.
    let to = unsafe { memory::span(to, len) };
    // SAFETY: see the module's comment.
    unsafe { call_on("ibv_memcpy_from_dm", dm, |dm| dm.read(offset, to)) }.errno()
}

pub unsafe extern "C" fn register(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: see the module's comment.
    unsafe {
        memory::create("ibv_reg_dm_mr", pd, std::ptr::null_mut(), length, |pd| {
            Mr::in_device_memory(
                pd,
                object::get(dm)?,
                offset,
                length as u64,
                memory::access(access)?,
            )
        })
    }
}
