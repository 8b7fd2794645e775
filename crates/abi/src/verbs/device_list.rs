//! Listing devices.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use device::{Device, Identity, Result, lock};
use os::fork::PerProcess;
use sys::*;

use crate::edge::{call, input};

/// As in libibverbs, every list has the same struct for a device, and that is never freed.
#[repr(C)]
pub struct Listed {
    pub public: ibv_device,
    /// Vendor libraries recognise their devices by a pointer here.
    vendor: [usize; 16],
    pub identity: Identity,
}

// SAFETY: it never changes, and the pointers in the C struct are null.
unsafe impl Sync for Listed {}

/// By identity and position, since the position is part of a device's paths.
type Known = HashMap<(Identity, usize), &'static Listed>;
static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();

/// The devices of each list that has not been freed, by its address. They keep us attached.
static LISTS: PerProcess<Mutex<BTreeMap<usize, Vec<Device>>>> = PerProcess::new();

impl Listed {
    pub fn of(device: &Device, position: usize) -> &'static Self {
        let make = || &*Box::leak(Box::new(Self::new(device, position)));
        lock(KNOWN.get()).entry((device.identity(), position)).or_insert_with(make)
    }

    fn new(device: &Device, position: usize) -> Self {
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
        Self { public, vendor: [0; _], identity: device.identity() }
    }

    pub fn as_ptr(&self) -> *mut ibv_device {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// # Safety
    /// `device` is null, or came from a list or a context of ours.
    pub unsafe fn get(device: *mut ibv_device) -> Result<&'static Self> {
        // SAFETY: the caller's promise, and those are never freed.
        unsafe { input(device.cast(), "device") }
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
        let listed = devices.iter().enumerate().map(|(at, device)| Listed::of(device, at).as_ptr());
        let list = into_c_list(listed.collect())?;
        set_count(devices.len());
        // Dropped after the lock is released, since the last device waits for our thread to end.
        let _freed_by_other_means = lock(LISTS.get()).insert(list.addr(), devices);
        Ok(list)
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
        let _devices = lock(LISTS.get()).remove(&list.addr());
        // SAFETY: the list is null or from `calloc`, and does not own its devices.
        unsafe { libc::free(list.cast()) };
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
    let guid = call("ibv_get_device_guid", || Ok(unsafe { Listed::get(device) }?.identity.guid));
    guid.0.unwrap_or(0).to_be()
}

/// The kernel does not know our devices, and -1 tells callers not to ask it about them.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}
