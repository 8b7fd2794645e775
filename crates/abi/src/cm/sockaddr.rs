//! Socket addresses, between C's form and Rust's.

use std::net::{SocketAddr, SocketAddrV6};

use device::{Error, Result};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rustix::net::SocketAddrAny;

/// `None` for a null pointer or `AF_UNSPEC`.
///
/// # Safety
/// `address` is null, or as long as its family says.
pub unsafe fn optional(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise. Programs keep addresses in byte arrays, so they may be unaligned.
    let family = unsafe { address.cast::<libc::sa_family_t>().read_unaligned() };
    match family.into() {
        libc::AF_UNSPEC => Ok(None),
        libc::AF_INET => {
            // SAFETY: as above.
            let v4 = unsafe { address.cast::<sockaddr_in>().read_unaligned() };
            Ok(Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()))
        }
        libc::AF_INET6 => {
            // SAFETY: as above.
            let v6 = unsafe { address.cast::<sockaddr_in6>().read_unaligned() };
            let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
            Ok(Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into()))
        }
        _ => Err(Error::invalid("the address family", family)),
    }
}

/// # Safety
/// As for [`optional`].
pub unsafe fn required(address: *const sockaddr, name: &'static str) -> Result<SocketAddr> {
    let missing = match address.is_null() {
        true => Error::Null(name),
        false => Error::invalid("the address family", libc::AF_UNSPEC),
    };
    // SAFETY: the caller's promise.
    unsafe { optional(address) }?.ok_or(missing)
}

/// All zeros for `None`.
pub fn store(address: Option<SocketAddr>) -> sockaddr_storage {
    // SAFETY: it holds only integers.
    let mut storage: sockaddr_storage = unsafe { std::mem::zeroed() };
    if let Some(address) = address.map(SocketAddrAny::from) {
        let (from, len) = (address.as_ptr().cast::<u8>(), address.addr_len() as usize);
        // SAFETY: the source has `len` bytes, and the storage has room for any address.
        unsafe { (&raw mut storage).cast::<u8>().copy_from_nonoverlapping(from, len) };
    }
    storage
}
