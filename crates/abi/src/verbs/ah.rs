//! Address handles.

use std::ffi::c_int;

use device::{Ah, Device, Error, Result};
use queue::AddressVector;
use sys::*;
use wire::{Gid, Grh};

use super::context;
use super::object::{self, Handle};
use crate::edge::{Output, call, input};

impl Handle for ibv_ah {
    type Whole = Self;
    type Inner = Ah;
    const NAME: &str = "ah";
}

pub fn vector_of(attr: &ibv_ah_attr) -> AddressVector {
    AddressVector {
        port: attr.port_num,
        lid: attr.dlid,
        is_global: attr.is_global != 0,
        // SAFETY: both members of the union are plain bytes.
        destination: Gid(unsafe { attr.grh.dgid.raw }),
        source_index: attr.grh.sgid_index,
        flow_label: attr.grh.flow_label,
        hop_limit: attr.grh.hop_limit,
        traffic_class: attr.grh.traffic_class,
        service_level: attr.sl,
    }
}

pub fn ah_attr_of(vector: &AddressVector) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: vector.destination.0 },
        flow_label: vector.flow_label,
        sgid_index: vector.source_index,
        hop_limit: vector.hop_limit,
        traffic_class: vector.traffic_class,
    };
    let (sl, is_global) = (vector.service_level, vector.is_global.into());
    ibv_ah_attr {
        grh,
        dlid: vector.lid,
        sl,
        is_global,
        port_num: vector.port,
        ..ibv_ah_attr::default()
    }
}

/// # Safety
/// `pd` is null or live.
unsafe fn create(pd: *mut ibv_pd, vector: &AddressVector) -> Result<*mut ibv_ah> {
    // SAFETY: the caller's promise.
    let (domain, context) = unsafe { object::with_context(pd) }?;
    let ah = Ah::new(domain, vector)?;
    // SAFETY: the context of a live object is open.
    unsafe { object::create(context, |_, _| Ok((ibv_ah { context, pd, handle: ah.id() }, ah))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: see the module's comment.
    call("ibv_create_ah", || unsafe { create(pd, &vector_of(input(attr, "attr")?)) }).pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: see the module's comment.
    unsafe { object::destroy("ibv_destroy_ah", ah, |_| Ok(())) }
}

/// The way back to the sender of a datagram.
///
/// # Safety
/// Each pointer is null or valid.
unsafe fn reply_vector(
    context: *mut ibv_context,
    port: u8,
    wc: *const ibv_wc,
    grh: *const ibv_grh,
) -> Result<AddressVector> {
    // SAFETY: the caller's promise. The header is read as bytes, so it need not be aligned.
    let (open, wc, grh) =
        unsafe { (context::get(context)?, input(wc, "wc")?, input(grh.cast(), "grh")) };
    Device::check_port(port.into())?;
    let vector = match wc.wc_flags & IBV_WC_GRH {
        0 if wc.slid != 0 => AddressVector { port, ..AddressVector::default() },
        0 => return Err(Error::NoGid),
        _ => open.context.device().reply_vector(&Grh::decode(grh?).ok_or(Error::NoGid)?)?,
    };
    Ok(AddressVector { lid: wc.slid, ..vector })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: see the module's comment.
    call("ibv_init_ah_from_wc", || unsafe {
        Output::new(attr, "ah_attr")?.set(ah_attr_of(&reply_vector(context, port, wc, grh)?));
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    // SAFETY: see the module's comment.
    call("ibv_create_ah_from_wc", || unsafe {
        create(pd, &reply_vector(object::with_context(pd)?.1, port, wc, grh)?)
    })
    .pointer()
}
