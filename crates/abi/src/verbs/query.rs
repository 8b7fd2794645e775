//! What a device says about itself, its port and its addresses.

use std::ffi::c_int;
use std::mem::offset_of;

use device::{Device, Error, GidKind, Kind, Limit, Result};
use queue::limits;
use sys::*;
use wire::packet::DEFAULT_PKEY;

use super::context;
use super::device_list::copy_text;
use crate::edge::{Output, call, set_errno, unsigned};

/// No vendor has this id, so no program takes us for hardware that it has special code for.
const VENDOR_ID: u32 = 0xff_ffff;
pub const DEVICE_CAPABILITIES: u32 = IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC
    | IBV_DEVICE_RC_RNR_NAK_GEN;

/// Four lanes of 25 Gb/s, for programs that rank devices or size their windows by speed.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;
const SPEED_IN_100_MBPS: u64 = 1000;
const PHYSICAL_DISABLED: u8 = 3;
const PHYSICAL_LINK_UP: u8 = 5;
const CLOCK_KHZ: u64 = 1_000_000;
/// Nothing is ever pinned, so every operation works on demand.
const ON_DEMAND_UD: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
const ON_DEMAND_UC: u32 = ON_DEMAND_UD | IBV_ODP_SUPPORT_WRITE;
const ON_DEMAND_RC: u32 = ON_DEMAND_UC
    | IBV_ODP_SUPPORT_READ
    | IBV_ODP_SUPPORT_ATOMIC
    | IBV_ODP_SUPPORT_FLUSH
    | IBV_ODP_SUPPORT_ATOMIC_WRITE;

/// # Safety
/// `context` is null, or open for as long as the result is used.
unsafe fn port_of<'a>(context: *mut ibv_context, port: u32) -> Result<&'a Device> {
    // SAFETY: the caller's promise.
    let open = unsafe { context::get(context) }?;
    open.context.check_present()?;
    Device::check_port(port)?;
    Ok(open.context.device())
}

/// Writes `value` as a struct of `size` bytes, which is how large the caller's headers made it.
///
/// # Safety
/// `to` is null or has `size` writable bytes.
unsafe fn write_sized<T>(to: *mut T, size: usize, value: &T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        Output::new(to, "the struct to fill")?;
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn device_attributes(device: &Device) -> ibv_device_attr {
    let size = |limit, own: u32| device::tightest(limit, own.into()) as c_int;
    let most = |kind| Limit::on(kind).map_or(0, |limit| size(limit, device::limit(kind)));
    let max_sge = size(Limit::Sges, limits::MAX_SGE);
    let reads = size(Limit::Reads, limits::STATED_RD_ATOMIC.into());
    let mut attributes = ibv_device_attr {
        node_guid: device.guid().to_be(),
        sys_image_guid: device.guid().to_be(),
        max_mr_size: device::tightest(Limit::MrSize, u64::MAX),
        page_size_cap: !0xfff,
        vendor_id: VENDOR_ID,
        max_qp: most(Kind::Qp),
        max_qp_wr: size(Limit::QpRequests, limits::MAX_WR),
        device_cap_flags: DEVICE_CAPABILITIES,
        max_sge,
        max_sge_rd: max_sge,
        max_cq: most(Kind::Cq),
        max_cqe: size(Limit::CqEntries, limits::MAX_CQE),
        max_mr: most(Kind::Mr),
        max_mw: most(Kind::Mw),
        max_pd: most(Kind::Pd),
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * most(Kind::Qp),
        max_qp_init_rd_atom: reads,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mcast_grp: device::MAX_GROUPS as c_int,
        max_mcast_qp_attach: device::MAX_QPS_PER_GROUP as c_int,
        max_total_mcast_qp_attach: (device::MAX_GROUPS * device::MAX_QPS_PER_GROUP) as c_int,
        max_ah: most(Kind::Ah),
        max_srq: most(Kind::Srq),
        max_srq_wr: size(Limit::SrqRequests, limits::MAX_WR),
        max_srq_sge: size(Limit::SrqSges, limits::MAX_SGE),
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    };
    copy_text(&mut attributes.fw_ver, env!("CARGO_PKG_VERSION"));
    attributes
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the classic struct is the start of the extended one.
    unsafe { query_device_ex(context, std::ptr::null(), attr.cast(), size_of::<ibv_device_attr>()) }
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    call("ibv_query_device", || {
        // SAFETY: see the module's comment.
        let context = &unsafe { context::get(context) }?.context;
        context.check_present()?;
        let orig_attr = device_attributes(context.device());
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        let all = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex,
            odp_caps: ibv_odp_caps {
                general_caps: IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                per_transport_caps: [ON_DEMAND_RC, ON_DEMAND_UC, ON_DEMAND_UD],
            },
            xrc_odp_caps: ON_DEMAND_RC,
            completion_timestamp_mask: u64::MAX,
            hca_core_clock: CLOCK_KHZ,
            max_dm_size: device::MAX_DEVICE_MEMORY,
            phys_port_cnt_ex: 1,
            ..Default::default()
        };
        // SAFETY: see the module's comment.
        unsafe { write_sized(attr, size, &all) }
    })
    .errno()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: programs that call this directly were built with the struct's first layout.
    unsafe { query_port(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    call("ibv_query_port", || {
        // SAFETY: see the module's comment.
        let port = unsafe { port_of(context, port.into()) }?.port()?;
        let is_roce = port.lid == 0;
        let all = ibv_port_attr {
            state: if port.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: port.mtu.code().into(),
            gid_tbl_len: port.gid_table_len as c_int,
            port_cap_flags: IBV_PORT_CM_SUP | if is_roce { IBV_PORT_IP_BASED_GIDS } else { 0 },
            lid: port.lid,
            sm_lid: (!is_roce).into(),
            max_msg_sz: limits::MAX_MESSAGE,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            active_width: WIDTH_4X,
            active_speed: SPEED_EDR,
            phys_state: if port.active { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED },
            link_layer: if is_roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND },
            flags: if is_roce { IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        };
        // SAFETY: see the module's comment.
        unsafe { write_sized(attr, size, &all) }
    })
    .errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port_speed(
    context: *mut ibv_context,
    port: u32,
    speed: *mut u64,
) -> c_int {
    call("ibv_query_port_speed", || {
        // SAFETY: see the module's comment.
        let (device, speed) =
            unsafe { (port_of(context, port)?, Output::new(speed, "port_speed")?) };
        speed.set(if device.port()?.active { SPEED_IN_100_MBPS } else { 0 });
        Ok(())
    })
    .errno()
}

/// An empty slot reads as zeros.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    call("ibv_query_gid", || {
        // SAFETY: see the module's comment.
        let (device, gid) = unsafe { (port_of(context, port.into())?, Output::new(gid, "gid")?) };
        gid.set(ibv_gid { raw: device.gid(unsigned(index, "index")?)?.unwrap_or_default().0 });
        Ok(())
    })
    .minus_one()
}

/// Unlike the public enum, this gives 1 for RoCE v2, and 0 for older types and empty slots.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    kind: *mut u32,
) -> c_int {
    call("ibv_query_gid_type", || {
        // SAFETY: see the module's comment.
        let (device, kind) =
            unsafe { (port_of(context, port.into())?, Output::new(kind, "type")?) };
        kind.set(
            gid_entry(device, index)?.is_some_and(|it| it.gid_type == IBV_GID_TYPE_ROCE_V2).into(),
        );
        Ok(())
    })
    .minus_one()
}

fn gid_entry(device: &Device, index: u32) -> Result<Option<ibv_gid_entry>> {
    let (gid_type, ndev_ifindex) = match device.gid_kind(index)? {
        GidKind::Infiniband => (IBV_GID_TYPE_IB, 0),
        GidKind::RoceV1 => (IBV_GID_TYPE_ROCE_V1, device.interface()),
        GidKind::RoceV2 => (IBV_GID_TYPE_ROCE_V2, device.interface()),
    };
    Ok(device.gid(index)?.map(|gid| ibv_gid_entry {
        gid: ibv_gid { raw: gid.0 },
        gid_index: index,
        port_num: limits::PORT.into(),
        gid_type,
        ndev_ifindex,
    }))
}

fn check_entry_request(flags: u32, size: usize) -> Result<()> {
    if flags != 0 {
        return Err(Error::invalid("flags", flags));
    }
    (size >= size_of::<ibv_gid_entry>()).then_some(()).ok_or(Error::invalid("entry_size", size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    let found = call("ibv_query_gid_ex", || {
        check_entry_request(flags, size)?;
        // SAFETY: see the module's comment.
        let device = unsafe { port_of(context, port) }?;
        let found = gid_entry(device, index)?;
        // SAFETY: see the module's comment.
        found.map(|found| unsafe { write_sized(entry, size, &found) }).transpose()
    });
    // Programs scan the table, so an empty slot is no mistake to tell the user of.
    found
        .0
        .map_or_else(|errno| errno, |found| found.map_or_else(|| set_errno(libc::ENODATA), |()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let written = call("ibv_query_gid_table", || {
        check_entry_request(flags, size)?;
        // SAFETY: see the module's comment.
        let device = unsafe { context::get(context) }?.context.device();
        let mut found = Vec::new();
        for index in 0..device.port()?.gid_table_len {
            found.extend(gid_entry(device, index)?);
        }
        if found.len() > room {
            return Err(Error::invalid("max_entries", room));
        }
        for (at, entry) in found.iter().enumerate() {
            // SAFETY: the array has `room` entries of `size` bytes. A null one fails at the first.
            unsafe { write_sized(entries.wrapping_byte_add(at * size), size, entry) }?;
        }
        Ok(found.len() as isize)
    });
    written.0.unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut be16,
) -> c_int {
    call("ibv_query_pkey", || {
        // SAFETY: see the module's comment.
        let (_, pkey) = unsafe { (port_of(context, port.into())?, Output::new(pkey, "pkey")?) };
        queue::Error::check_range("the P_Key index", unsigned(index, "index")?, 0, 0)?;
        pkey.set(DEFAULT_PKEY);
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: be16) -> c_int {
    call("ibv_get_pkey_index", || {
        // SAFETY: see the module's comment.
        unsafe { port_of(context, port.into()) }?;
        (pkey == DEFAULT_PKEY).then_some(()).ok_or(Error::invalid("pkey", u16::from_be(pkey)))
    })
    .minus_one()
}
