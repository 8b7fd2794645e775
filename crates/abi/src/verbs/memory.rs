//! Protection domains and memory regions.

use std::ffi::{c_int, c_uint, c_void};

use device::{Error, Mr, Pd, Result};
use queue::{Access, Address};

use super::object::{self, Handle};
use crate::edge::call;
use crate::sys::*;

impl Handle for ibv_pd {
    type Inner = Pd;
    const NAME: &str = "pd";
}

impl Handle for ibv_mr {
    type Inner = Mr;
    const NAME: &str = "mr";
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: see the module's comment.
    call("ibv_alloc_pd", || unsafe {
        object::create(context, |open, _| {
            let pd = Pd::new(&open.context)?;
            Ok((ibv_pd { context, handle: pd.id().0 }, pd))
        })
    })
    .pointer()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_dealloc_pd", || unsafe { object::destroy(pd, Pd::retire) }).errno()
}

fn region_access(flags: u32) -> Result<Access> {
    const UNSUPPORTED: u32 = IBV_ACCESS_ZERO_BASED
        | IBV_ACCESS_ON_DEMAND
        | IBV_ACCESS_FLUSH_GLOBAL
        | IBV_ACCESS_FLUSH_PERSISTENT;
    const HINTS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    let access = Access::from_bits(flags & !(HINTS | UNSUPPORTED));
    match access.ok_or(Error::invalid("access", flags))? {
        _ if flags & UNSUPPORTED != 0 => Err(Error::Unsupported("this kind of region")),
        access => Ok(access),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    call("ibv_reg_mr", || {
        // SAFETY: see the module's comment.
        let (domain, context) = unsafe { object::with_context(pd) }?;
        let start = Address(addr.expose_provenance() as u64);
        let mr = Mr::new(domain, start, length as u64, iova, region_access(access)?)?;
        let (handle, key) = (mr.id(), mr.key().0);
        let public = ibv_mr { context, pd, addr, length, handle, lkey: key, rkey: key };
        // SAFETY: the context of a live object is open.
        unsafe { object::create(context, |_, _| Ok((public, mr))) }
    })
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the same contract.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access as c_uint) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the same contract.
    unsafe { ibv_reg_mr_iova(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_dereg_mr", || unsafe { object::destroy(mr, |_| Ok(())) }).errno()
}
