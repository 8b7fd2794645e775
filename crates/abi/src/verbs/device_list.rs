//! Listing devices.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use device::{Device, Result};

use crate::edge::{call, input};
use crate::sys::*;

/// Shared by the list and by the contexts that were opened from it.
#[repr(C)]
pub struct Listed {
    pub public: ibv_device,
    /// Vendor libraries recognise their devices by a pointer here.
    vendor: [usize; 16],
    pub device: Device,
}

impl Listed {
    pub fn new(device: Device, position: usize) -> Arc<Self> {
        let mut public = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            ..Default::default()
        };
        let name = device.name();
        copy_text(&mut public.name, name);
        copy_text(&mut public.dev_name, &format!("uverbs{position}"));
        copy_text(&mut public.dev_path, &format!("/sys/class/infiniband_verbs/uverbs{position}"));
        copy_text(&mut public.ibdev_path, &format!("/sys/class/infiniband/{name}"));
        Arc::new(Self { public, vendor: [0; _], device })
    }

    /// # Safety
    /// `device` is null, or is in a list or a context of ours.
    pub unsafe fn get(device: *mut ibv_device) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise; such a pointer points into an `Arc`, which we share.
        unsafe {
            input(device, "device")?;
            Arc::increment_strong_count(device.cast::<Self>());
            Ok(Arc::from_raw(device.cast()))
        }
    }
}

/// Fills a zeroed C array, leaving its last byte.
pub fn copy_text(array: &mut [c_char], text: &str) {
    let room = array.len() - 1;
    array[..room].iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from as c_char);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let set_count = |len: usize| {
        if !count.is_null() {
            // SAFETY: see the module's comment.
            unsafe { count.write(len as c_int) };
        }
    };
    set_count(0);
    call("ibv_get_device_list", || {
        let devices = Device::list()?;
        set_count(devices.len());
        let listed = devices.into_iter().enumerate().map(|(at, device)| Listed::new(device, at));
        let pointers = listed.map(|listed| Arc::into_raw(listed).cast_mut().cast());
        into_c_list(pointers.collect())
    })
    .pointer()
}

/// A null-terminated array from `malloc`, since callers may reorder or shorten it.
pub fn into_c_list<T>(items: Vec<*mut T>) -> Result<*mut *mut T> {
    // SAFETY: the array has room for the items and a null, which `calloc` wrote.
    unsafe {
        let list = libc::calloc(items.len() + 1, size_of::<*mut T>()).cast::<*mut T>();
        if list.is_null() {
            return Err(queue::Error::OutOfMemory.into());
        }
        list.copy_from_nonoverlapping(items.as_ptr(), items.len());
        Ok(list)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    let _ = call("ibv_free_device_list", || {
        if !list.is_null() {
            // SAFETY: the list ends with a null, and owns a reference to each device.
            unsafe {
                let devices = (0..).map(|at| *list.add(at)).take_while(|device| !device.is_null());
                devices.for_each(|device| drop(Arc::<Listed>::from_raw(device.cast())));
                libc::free(list.cast());
            }
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: see the module's comment.
    call("ibv_get_device_name", || Ok(unsafe { input(device, "device") }?.name.as_ptr().cast_mut()))
        .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> be64 {
    // SAFETY: see the module's comment.
    let guid = call("ibv_get_device_guid", || Ok(unsafe { Listed::get(device) }?.device.guid()));
    guid.0.unwrap_or(0).to_be()
}

/// The kernel does not know our devices, and -1 tells callers not to ask it about them.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}
