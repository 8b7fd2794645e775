//! Event channels.

use std::sync::{Arc, Mutex};

use device::cm::Channel;
use device::{Result, lock};
use os::fork::Generation;
use sys::*;

use crate::edge::{call, input};
use crate::quarantine::Quarantine;

/// Programs such as rping destroy a channel while a thread of theirs is on its way back into
/// `rdma_get_cm_event`. So destroyed channels keep their memory for a while.
static DESTROYED: Quarantine = Quarantine::new();

#[repr(C)]
struct Whole {
    public: rdma_event_channel,
    generation: Generation,
    /// `None` once it is destroyed.
    inner: Mutex<Option<Arc<Channel>>>,
}

pub fn create() -> Result<*mut rdma_event_channel> {
    let channel = Channel::new()?;
    let public = rdma_event_channel { fd: channel.fd() };
    let whole = Whole {
        public,
        generation: Generation::current(),
        inner: Mutex::new(Some(channel.into())),
    };
    Ok(Box::into_raw(Box::new(whole)).cast())
}

/// # Safety
/// `channel` is null, or came from [`create`] and was not destroyed long ago.
unsafe fn whole<'a>(channel: *mut rdma_event_channel) -> Result<&'a Whole> {
    // SAFETY: the caller's promise.
    let whole = unsafe { input(channel.cast::<Whole>(), "channel") }?;
    if whole.generation.is_inherited() { Err(device::Error::Inherited) } else { Ok(whole) }
}

/// `None` if the channel has been destroyed.
///
/// # Safety
/// `channel` is null, or came from [`create`] and was not destroyed long ago.
pub unsafe fn get(channel: *mut rdma_event_channel) -> Result<Option<Arc<Channel>>> {
    // SAFETY: the caller's promise.
    Ok(lock(&unsafe { whole(channel) }?.inner).clone())
}

/// # Safety
/// As for [`get`].
pub unsafe fn live(channel: *mut rdma_event_channel) -> Result<Arc<Channel>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { get(channel) }?.ok_or(cm::Error::NoSuchChannel)?)
}

/// # Safety
/// As for [`get`].
pub unsafe fn destroy(channel: *mut rdma_event_channel) -> Result<()> {
    // SAFETY: the caller's promise.
    let inner = lock(&unsafe { whole(channel) }?.inner).take();
    drop(inner.ok_or(cm::Error::NoSuchChannel)?);
    // SAFETY: `create` made it from a box, and each channel gets here once.
    unsafe { DESTROYED.keep(channel.cast::<Whole>()) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call("rdma_create_event_channel", create).pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: see the module's comment.
    let _ = call("rdma_destroy_event_channel", || unsafe { destroy(channel) });
}
