//! The objects behind the pointers that C holds.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use device::{Cookie, Error, Labelled, Result};
use os::fork::Generation;
use sys::ibv_context;

use super::context::{self, Open};
use crate::quarantine::Quarantine;

/// A C struct that stands for one of the device's objects.
pub trait Handle: Sized + 'static {
    /// The C struct with all that follows it in memory.
    type Whole;
    type Inner: Labelled + Send + Sync;
    /// The name of the argument, for errors.
    const NAME: &'static str;
}

/// The C struct comes first, so a pointer to it is a pointer to the whole.
#[repr(C)]
struct Object<H: Handle> {
    /// The application reads this and writes some of it.
    public: UnsafeCell<H::Whole>,
    /// That of the process that made it, or `None` once `inner` has been dropped.
    generation: Cell<Option<Generation>>,
    inner: ManuallyDrop<H::Inner>,
    context: *mut ibv_context,
    serial: u64,
}

impl<H: Handle> Object<H> {
    #[inline(always)]
    fn is_usable(&self) -> bool {
        self.generation.get().is_some_and(|generation| !generation.is_inherited())
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        self.generation.get().map_or(Error::Destroyed(H::NAME), |_| Error::Inherited)
    }
}

/// Owns an [`Object`] for its context, which drops what is left when it is closed.
struct Owner<H: Handle>(*mut Object<H>);

// SAFETY: the inner object is `Send`, and the rest is plain data.
unsafe impl<H: Handle> Send for Owner<H> {}

impl<H: Handle> Drop for Owner<H> {
    fn drop(&mut self) {
        static DESTROYED: Quarantine = Quarantine::new();

        // SAFETY: `create` made this from a box that only we own. Without a generation, nothing
        // looks at `inner` again.
        unsafe {
            (*self.0).generation.set(None);
            ManuallyDrop::drop(&mut (*self.0).inner);
            DESTROYED.keep(self.0);
        }
    }
}

/// Makes an object in `context`. Its cookie is its address.
///
/// # Safety
/// `context` is null or open.
pub unsafe fn create<H: Handle>(
    context: *mut ibv_context,
    make: impl FnOnce(&Open, Cookie) -> Result<(H::Whole, H::Inner)>,
) -> Result<*mut H> {
    // SAFETY: the caller's promise.
    let open = unsafe { context::get(context) }?;
    let place = Box::<Object<H>>::new_uninit();
    let (public, inner) = make(open, Cookie(place.as_ptr().addr()))?;
    let (generation, serial) = (Cell::new(Some(Generation::current())), open.next_serial());
    let inner = ManuallyDrop::new(inner);
    let object = Object { public: UnsafeCell::new(public), generation, inner, context, serial };
    let object = Box::into_raw(Box::write(place, object));
    object.expose_provenance();
    open.adopt(serial, Box::new(Owner(object)));
    Ok(object.cast())
}

/// The object whose cookie came with an event. It lives until that is acknowledged.
pub fn from_cookie<H: Handle>(cookie: Cookie) -> *mut H {
    std::ptr::with_exposed_provenance_mut(cookie.0)
}

/// # Safety
/// `handle` is null, or came from [`create`] and outlives the result.
#[inline]
unsafe fn whole<'a, H: Handle>(handle: *mut H) -> Result<&'a Object<H>> {
    // SAFETY: the caller's promise.
    let object = unsafe { crate::edge::input(handle.cast::<Object<H>>(), H::NAME) }?;
    if object.is_usable() { Ok(object) } else { Err(object.why_unusable()) }
}

/// # Safety
/// `handle` is null, or came from [`create`] and outlives the result.
#[inline]
pub unsafe fn get<'a, H: Handle>(handle: *mut H) -> Result<&'a H::Inner> {
    // SAFETY: the caller's promise.
    unsafe { whole(handle) }.map(|object| &*object.inner)
}

/// Like [`get`], for a caller that leaves the explaining to another.
///
/// # Safety
/// As for [`get`].
#[inline(always)]
pub unsafe fn usable<'a, H: Handle>(handle: *mut H) -> Option<&'a H::Inner> {
    // SAFETY: the caller's promise.
    let object = unsafe { handle.cast::<Object<H>>().as_ref() }?;
    object.is_usable().then(|| &*object.inner)
}

/// Like [`get`], for an argument that may be left out.
///
/// # Safety
/// As for [`get`].
pub unsafe fn optional<'a, H: Handle>(handle: *mut H) -> Result<Option<&'a H::Inner>> {
    // SAFETY: the caller's promise.
    (!handle.is_null()).then(|| unsafe { get(handle) }).transpose()
}

/// Like [`get`], with the object's context.
///
/// # Safety
/// As for [`get`].
pub unsafe fn with_context<'a, H: Handle>(
    handle: *mut H,
) -> Result<(&'a H::Inner, *mut ibv_context)> {
    // SAFETY: the caller's promise.
    unsafe { whole(handle) }.map(|object| (&*object.inner, object.context))
}

/// Runs the entry point `name`, which frees an object if `retire` agrees.
///
/// # Safety
/// `handle` is null, or came from [`create`] and is not used after this succeeds.
pub unsafe fn destroy<H: Handle>(
    name: &str,
    handle: *mut H,
    retire: impl FnOnce(&H::Inner) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise. Closing the context would have freed the object.
    let retired = unsafe {
        crate::edge::call_on(name, handle, |inner| {
            retire(inner)?;
            let object = whole(handle)?;
            Ok((context::get(object.context)?, object.serial))
        })
    };
    let release = |(open, serial): (&Open, u64)| {
        crate::edge::call(name, || {
            open.release(serial);
            Ok(())
        })
    };
    retired.0.map_or_else(|errno| errno, |retired| release(retired).errno())
}
