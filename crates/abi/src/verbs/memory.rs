//! Memory regions.

use std::ffi::{c_int, c_uint, c_void};

use device::{Advice, Error, Extent, Mr, Pd, Result};
use queue::{Access, Address, Key, Span};
use sys::*;

use super::object::{self, Handle};
use super::post;
use crate::edge::call_on;

impl Handle for ibv_mr {
    type Whole = Self;
    type Inner = Mr;
    const NAME: &str = "mr";
}

pub(super) fn access(flags: u32) -> Result<Access> {
    const HINTS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    let known =
        Access::from_bits(flags & !HINTS).filter(|it| !it.contains(Access::RELAXED_ORDERING));
    let mut access = known.ok_or(Error::invalid("access", flags))?;
    access.set(Access::RELAXED_ORDERING, flags & IBV_ACCESS_RELAXED_ORDERING != 0);
    Ok(access)
}

/// # Safety
/// The application has passed these bytes to a call that lets the device write them.
pub(super) unsafe fn span(addr: *mut c_void, length: usize) -> Span {
    // SAFETY: the caller's promise.
    unsafe { Span::new(Address(addr.expose_provenance() as u64), length as u64) }
}

/// Runs the entry point `name`, which makes a region.
///
/// # Safety
/// `pd` is null or live.
pub(super) unsafe fn create(
    name: &str,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    make: impl FnOnce(&Pd) -> Result<Mr>,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise, and the context of a live object is open.
    unsafe {
        call_on(name, pd, |domain| {
            let (mr, context) = (make(domain)?, object::with_context(pd)?.1);
            let (handle, lkey) = (mr.id(), mr.key().0);
            let rkey = if mr.key() == Key::NULL { 0 } else { lkey };
            let public = ibv_mr { context, pd, addr, length, handle, lkey, rkey };
            object::create(context, |_, _| Ok((public, mr)))
        })
    }
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the application is registering them.
    let memory = unsafe { span(addr, length) };
    let make = |pd: &Pd| Mr::new(pd, Extent { memory, iova }, access(flags)?);
    // SAFETY: see the module's comment.
    unsafe { create("ibv_reg_mr", pd, addr, length, make) }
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

pub unsafe extern "C" fn alloc_null(pd: *mut ibv_pd) -> *mut ibv_mr {
    // SAFETY: see the module's comment.
    unsafe { create("ibv_alloc_null_mr", pd, std::ptr::null_mut(), usize::MAX, Mr::null) }
}

/// The mistakes that libibverbs finds by itself, before it asks the device.
fn check_change(region: &Mr, flags: c_int, extent: Extent, access: c_int) -> Result<()> {
    let changes = |bit| flags & bit != 0;
    let moves = changes(IBV_REREG_MR_CHANGE_TRANSLATION);
    match () {
        () if region.key() == Key::NULL => Err(Error::NotHostMemory),
        () if changes(!IBV_REREG_MR_FLAGS_SUPPORTED) => Err(Error::invalid("flags", flags)),
        () if moves && extent.memory.start().0 == 0 => Err(Error::Null("addr")),
        () if moves && extent.memory.size() == 0 => Err(Error::invalid("length", 0)),
        () if access != 0 && !changes(IBV_REREG_MR_CHANGE_ACCESS) => {
            Err(Error::invalid("access, without IBV_REREG_MR_CHANGE_ACCESS,", access))
        }
        () => Ok(()),
    }
}

/// The keys stay the same, and after a failure so does the region. Only `ERR_INPUT` promises that.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    new_access: c_int,
) -> c_int {
    let changes = |bit| flags & bit != 0;
    // SAFETY: they are used only if the application is registering them.
    let extent = Extent { memory: unsafe { span(addr, length) }, iova: addr.addr() as u64 };
    let mut failure = IBV_REREG_MR_ERR_CMD;
    // SAFETY: see the module's comment.
    let changed = unsafe {
        call_on("ibv_rereg_mr", mr, |region| {
            check_change(region, flags, extent, new_access)
                .inspect_err(|_| failure = IBV_REREG_MR_ERR_INPUT)?;
            if flags == 0 {
                return Err(Error::invalid("flags", flags));
            }
            let moves = changes(IBV_REREG_MR_CHANGE_TRANSLATION);
            region.change(
                changes(IBV_REREG_MR_CHANGE_PD).then(|| object::get(pd)).transpose()?,
                moves.then_some(extent),
                changes(IBV_REREG_MR_CHANGE_ACCESS)
                    .then(|| access(new_access as u32))
                    .transpose()?,
            )?;
            if changes(IBV_REREG_MR_CHANGE_PD) {
                (*mr).pd = pd;
            }
            if moves {
                ((*mr).addr, (*mr).length) = (addr, length);
            }
            Ok(())
        })
    };
    changed.0.map_or(failure, |()| 0)
}

/// Pages are always brought in before this returns, whether or not the flags ask for that.
pub unsafe extern "C" fn advise(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    list: *mut ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        call_on("ibv_advise_mr", pd, |pd| {
            let advice = match advice {
                IBV_ADVISE_MR_ADVICE_PREFETCH => Advice::Read,
                IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => Advice::Write,
                IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Advice::NoFault,
                _ => return Err(Error::Unsupported("this advice")),
            };
            if flags & !IBV_ADVISE_MR_FLAG_FLUSH != 0 {
                return Err(Error::invalid("flags", flags));
            }
            (0..count as usize)
                .try_for_each(|at| pd.advise(post::sges(list.wrapping_add(at), 1)?[0], advice))
        })
    }
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_dereg_mr", mr, Mr::retire) }
}
