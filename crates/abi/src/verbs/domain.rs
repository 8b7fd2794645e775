//! Protection, parent, thread and XRC domains.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use device::{Error, Pd, Td, Xrcd};
use rustix::fs::OFlags;
use sys::*;

use super::object::{self, Handle};
use crate::edge::{call, input};

impl Handle for ibv_pd {
    type Whole = Self;
    type Inner = Pd;
    const NAME: &str = "pd";
}

impl Handle for ibv_td {
    type Whole = Self;
    type Inner = Td;
    const NAME: &str = "td";
}

impl Handle for ibv_xrcd {
    type Whole = Self;
    type Inner = Xrcd;
    const NAME: &str = "xrcd";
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
    unsafe { object::destroy("ibv_dealloc_pd", pd, Pd::retire) }
}

/// Allocators are for the buffers that a provider shares with its NIC. We have none.
pub unsafe extern "C" fn alloc_parent(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    const KNOWN: u32 = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
        | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
        | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
    // SAFETY: see the module's comment. Older callers' structs end after the mask.
    call("ibv_alloc_parent_domain", || unsafe {
        input(attr.cast::<u8>(), "attr")?;
        if (*attr).comp_mask & !KNOWN != 0 {
            return Err(Error::invalid("comp_mask", (*attr).comp_mask));
        }
        let (pd, td) = (object::get((*attr).pd)?, object::optional((*attr).td)?);
        object::create(context, |open, _| {
            let parent = Pd::parent(&open.context, pd, td)?;
            Ok((ibv_pd { context, handle: parent.id().0 }, parent))
        })
    })
    .pointer()
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: see the module's comment.
    call("ibv_alloc_td", || unsafe {
        match input(attr, "init_attr")?.comp_mask {
            0 => {
                object::create(context, |open, _| Ok((ibv_td { context }, Td::new(&open.context)?)))
            }
            mask => Err(Error::invalid("comp_mask", mask)),
        }
    })
    .pointer()
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_dealloc_td", td, Td::retire) }
}

pub unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    // SAFETY: see the module's comment. The descriptor is only examined, during this call.
    call("ibv_open_xrcd", || unsafe {
        let ibv_xrcd_init_attr { comp_mask, fd, oflags } = *input(attr, "xrcd_init_attr")?;
        if comp_mask != IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS {
            return Err(Error::invalid("comp_mask", comp_mask));
        }
        let file = (fd != -1).then(|| BorrowedFd::borrow_raw(fd));
        let flags = OFlags::from_bits_retain(oflags as u32);
        object::create(context, |open, _| {
            Ok((ibv_xrcd { context }, Xrcd::open(&open.context, file, flags)?))
        })
    })
    .pointer()
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_close_xrcd", xrcd, Xrcd::retire) }
}
