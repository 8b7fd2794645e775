//! Attaching QPs to multicast groups. A LID means nothing on RoCE.

use std::ffi::c_int;

use device::Result;
use sys::*;
use wire::Gid;

use super::object;
use crate::edge::{call, input};

/// # Safety
/// `gid` is null or valid.
unsafe fn group(gid: *const ibv_gid) -> Result<Gid> {
    // SAFETY: the caller's promise. Programs also cast byte arrays, so it may be unaligned.
    unsafe { input(gid.cast::<[u8; 16]>(), "gid") }.map(|raw| Gid(*raw))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_attach_mcast", || unsafe { object::get(qp)?.attach(group(gid)?) }).errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_detach_mcast", || unsafe { object::get(qp)?.detach(group(gid)?) }).errno()
}
