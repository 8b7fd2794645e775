//! `rdma_getaddrinfo` in the background, with an event at its end.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Arc, Mutex};

use device::cm::Refusal;
use device::{Error, lock};
use sys::*;

use super::addrinfo::{Addrinfo, check_request};
use super::event::finish;
use super::id::CmId;
use crate::edge::{Output, call};

/// The result of an id's last look-up. The resolver's thread shares it, and may outlive the id.
pub type Found = Arc<Mutex<Option<Addrinfo>>>;

/// # Safety
/// `text` is null or a string.
unsafe fn copy(text: *const c_char) -> Option<CString> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_owned())
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    finish(call("rdma_resolve_addrinfo", || {
        // SAFETY: see the module's comment.
        let (id, node, service, hints) = unsafe {
            let hints = Addrinfo::from_hints(&check_request(node, service, hints)?)?;
            (CmId::get(id)?, copy(node), copy(service), hints)
        };
        id.after(|inner| {
            let (lookup, found) = (inner.begin_lookup()?, id.found.clone());
            let resolve = move || {
                let pointer = |text: &Option<CString>| text.as_deref().map_or(0 as _, CStr::as_ptr);
                // SAFETY: each is null or a string.
                let result = unsafe { hints.resolve(pointer(&node), pointer(&service)) };
                let result = result.unwrap_or(Err(libc::EAI_MEMORY));
                let outcome = result.as_ref().map(drop).map_err(|status| *status);
                *lock(&found) = result.ok();
                lookup.finish(outcome);
            };
            os::thread::spawn("softverbs-dns", resolve).map(drop).map_err(Error::from)
        })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_query_addrinfo(
    id: *mut rdma_cm_id,
    info: *mut *mut rdma_addrinfo,
) -> c_int {
    call("rdma_query_addrinfo", || {
        // SAFETY: see the module's comment.
        let (id, output) = unsafe { (CmId::get(id)?, Output::new(info, "info")?) };
        output.set(lock(&id.found).as_ref().ok_or(Refusal::NoAddrinfo)?.duplicate()?.into_raw());
        Ok(())
    })
    .minus_one()
}
