//! `rdma_getaddrinfo`, on the C library's resolver.
//!
//! Every part of a result comes from `malloc`, because programs replace parts and then free it.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use device::{Error, Result};
use libc::{sockaddr, socklen_t};
use sys::*;

use super::devices::made;
use super::id::usual_qp_type;
use crate::edge::{Output, call};

/// Copies an address into the two fields for one, in place of theirs, unless there is none.
///
/// # Safety
/// `from` is null, or has `len` bytes. The address in `to` is null or from `malloc`.
unsafe fn copy_address(
    from: *const sockaddr,
    len: socklen_t,
    to: (&mut *mut sockaddr, &mut socklen_t),
) -> Result<()> {
    if !from.is_null() && len > 0 {
        // SAFETY: the caller's promise, and the copy goes into `len` new bytes.
        unsafe {
            let copy = made(libc::malloc(len as usize))?;
            copy.copy_from_nonoverlapping(from.cast(), len as usize);
            libc::free(to.0.cast());
            (*to.0, *to.1) = (copy.cast(), len);
        }
    }
    Ok(())
}

/// Fills in the first address that the resolver finds, as librdmacm does, and returns the
/// resolver's status.
///
/// # Safety
/// `node` and `service` are null or strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    info: &mut rdma_addrinfo,
) -> Result<c_int> {
    let flag = |ours, theirs| if info.ai_flags & ours != 0 { theirs } else { 0 };
    let hints = libc::addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: info.ai_family,
        ai_socktype: if info.ai_qp_type as u32 == IBV_QPT_UD {
            libc::SOCK_DGRAM
        } else {
            libc::SOCK_STREAM
        },
        // SAFETY: it holds only integers and pointers.
        ..unsafe { std::mem::zeroed() }
    };
    let mut list = null_mut();
    // SAFETY: the caller's promise.
    let status = unsafe { libc::getaddrinfo(node, service, &hints, &mut list) };
    if status != 0 {
        return Ok(status);
    }
    // A result that the resolver found keeps no other flag of the hints.
    info.ai_flags &= RAI_PASSIVE;
    let side = match info.ai_flags & RAI_PASSIVE {
        0 => (&mut info.ai_dst_addr, &mut info.ai_dst_len),
        _ => (&mut info.ai_src_addr, &mut info.ai_src_len),
    };
    // SAFETY: on success the list has an entry, and is ours to free.
    unsafe {
        info.ai_family = (*list).ai_family;
        let copied = copy_address((*list).ai_addr, (*list).ai_addrlen, side);
        libc::freeaddrinfo(list);
        copied.map(|()| 0)
    }
}

/// Owns one `rdma_addrinfo` and its parts.
pub struct Addrinfo(*mut rdma_addrinfo);

// SAFETY: it is plain memory from `malloc`, to which nothing else refers.
unsafe impl Send for Addrinfo {}

impl Addrinfo {
    /// A copy of what counts in `hints`, with the QP type and the port space filled in.
    ///
    /// # Safety
    /// Each address in `hints` is null or as long as they say.
    pub unsafe fn from_hints(hints: &rdma_addrinfo) -> Result<Self> {
        let (qp_type, space) = match (hints.ai_qp_type as u32, hints.ai_port_space as u32) {
            (0, 0) => (IBV_QPT_RC, RDMA_PS_TCP),
            (0, space) => (usual_qp_type(space), space),
            (IBV_QPT_UD, 0) => (IBV_QPT_UD, RDMA_PS_UDP),
            (qp_type, 0) => (qp_type, RDMA_PS_TCP),
            both => both,
        };
        // SAFETY: `calloc` has no conditions.
        let mut this = Self(made(unsafe { libc::calloc(1, size_of::<rdma_addrinfo>()) })?.cast());
        let info = this.fields();
        (info.ai_flags, info.ai_family) = (hints.ai_flags, hints.ai_family);
        (info.ai_qp_type, info.ai_port_space) = (qp_type as c_int, space as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            let source = (&mut info.ai_src_addr, &mut info.ai_src_len);
            copy_address(hints.ai_src_addr, hints.ai_src_len, source)?;
            let destination = (&mut info.ai_dst_addr, &mut info.ai_dst_len);
            copy_address(hints.ai_dst_addr, hints.ai_dst_len, destination)?;
        }
        Ok(this)
    }

    /// Looks up the address of one side. The inner error is the resolver's status.
    ///
    /// # Safety
    /// `node` and `service` are null or strings.
    pub unsafe fn resolve(
        mut self,
        node: *const c_char,
        service: *const c_char,
    ) -> Result<Result<Self, c_int>> {
        if node.is_null() && service.is_null() {
            return Ok(Ok(self));
        }
        // SAFETY: the caller's promise.
        let status = unsafe { look_up(node, service, self.fields()) }?;
        Ok(if status == 0 { Ok(self) } else { Err(status) })
    }

    pub fn duplicate(&self) -> Result<Self> {
        // SAFETY: we own it, and set its addresses with their lengths.
        unsafe { Self::from_hints(&*self.0) }
    }

    pub fn into_raw(self) -> *mut rdma_addrinfo {
        std::mem::ManuallyDrop::new(self).0
    }

    fn fields(&mut self) -> &mut rdma_addrinfo {
        // SAFETY: we own it, and all zeros is a valid `rdma_addrinfo`.
        unsafe { &mut *self.0 }
    }
}

impl Drop for Addrinfo {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { rdma_freeaddrinfo(self.0) };
    }
}

/// Refuses what cannot be looked up, and returns the hints, which are zeros if there are none.
///
/// # Safety
/// `hints` is null or valid.
pub unsafe fn check_request(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> Result<rdma_addrinfo> {
    // SAFETY: the caller's promise.
    match unsafe { hints.as_ref() } {
        None if node.is_null() && service.is_null() => {
            Err(Error::Null("each of node, service and hints"))
        }
        Some(hints) if hints.ai_flags & RAI_SA != 0 => {
            Err(Error::Unsupported("asking InfiniBand's subnet administrator"))
        }
        hints => Ok(hints.copied().unwrap_or_default()),
    }
}

/// Returns 0, the resolver's error code, or -1 with `errno`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    let ended = call("rdma_getaddrinfo", || {
        // SAFETY: see the module's comment.
        let (output, found) = unsafe {
            let hints = Addrinfo::from_hints(&check_request(node, service, hints)?)?;
            (Output::new(result, "res")?, hints.resolve(node, service)?)
        };
        Ok(found.map(|info| output.set(info.into_raw())).err().unwrap_or(0))
    });
    ended.0.unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: each entry, and each part of one, is null or from `malloc`.
    unsafe {
        while let Some(&info) = list.as_ref() {
            let addresses =
                [info.ai_src_addr.cast(), info.ai_dst_addr.cast(), info.ai_route, info.ai_connect];
            let names = [info.ai_src_canonname.cast(), info.ai_dst_canonname.cast()];
            addresses
                .into_iter()
                .chain(names)
                .chain([list.cast()])
                .for_each(|part| libc::free(part));
            list = info.ai_next;
        }
    }
}
