//! The context and the default PD that all ids on a device share. Both last as long as the process,
//! though once they have failed, new ids get others.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::sync::Mutex;

use device::{Device, Error, Result, for_library, lock};
use os::fork::PerProcess;
use sys::*;

use crate::edge::{Output, call};
use crate::verbs::context;
use crate::verbs::device_list::{Listed, into_c_list};
use crate::verbs::domain::ibv_alloc_pd;

#[derive(Clone, Copy)]
pub struct Shared {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
}

// SAFETY: any thread may use verbs objects.
unsafe impl Send for Shared {}

/// By name and interface, since an interface that is made again is another device.
static OPENED: PerProcess<Mutex<HashMap<(String, u32), Shared>>> = PerProcess::new();

/// Opens the device on first use.
pub fn shared(name: &str, interface: u32) -> Result<Shared> {
    let (mut opened, key) = (lock(OPENED.get()), (name.to_owned(), interface));
    if let Some(shared) = opened.get(&key)
        // SAFETY: the context is never closed.
        && unsafe { context::get(shared.context) }?.context.check_working().is_ok()
    {
        return Ok(*shared);
    }
    let mut devices = Device::list()?.into_iter().enumerate();
    let found =
        devices.find(|(_, device)| (device.name(), device.interface()) == (name, interface));
    let (position, device) = found.ok_or_else(|| Error::DeviceGone(name.to_owned()))?;
    let context = for_library(|| context::open(Listed::of(&device, position)))?;
    // SAFETY: the context is open.
    let pd = made(for_library(|| unsafe { ibv_alloc_pd(context) })).inspect_err(|_| {
        // SAFETY: nobody else has seen the context.
        unsafe { context::ibv_close_device(context) };
    })?;
    Ok(*opened.entry(key).insert_entry(Shared { context, pd }).get())
}

/// The result of an entry point that returns null and sets `errno` when it fails.
pub fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error().into()) } else { Ok(object) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: see the module's comment.
    let count = unsafe { Output::new(count, "num_devices") }.ok();
    let set_count = |len: usize| count.iter().for_each(|count| count.set(len as c_int));
    set_count(0);
    call("rdma_get_devices", || {
        let devices = Device::list()?;
        if devices.is_empty() {
            return Err(rustix::io::Errno::NODEV.into());
        }
        let contexts =
            devices.iter().map(|device| Ok(shared(device.name(), device.interface())?.context));
        into_c_list(contexts.collect::<Result<_>>()?).inspect(|_| set_count(devices.len()))
    })
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: the list is null or from `calloc`, and does not own its contexts.
    unsafe { libc::free(list.cast()) };
}
