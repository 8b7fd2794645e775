//! Binding, listening, resolving and options, and showing the results in the C struct.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr::null_mut;

use cm::{IdOption, Route};
use device::cm::{Addresses, Refusal};
use device::{Error, Result};
use queue::limits::PORT;
use sys::*;
use wire::cm::TimeCode;
use wire::packet::DEFAULT_PKEY;

use super::event::finish;
use super::id::CmId;
use super::{devices, sockaddr};
use crate::edge::{call, input};

/// A path record's selector for "exactly this value".
const EXACTLY: u8 = 2;

impl CmId {
    /// Brings the device and the route in the C struct up to date.
    pub fn publish(&self) -> Result<()> {
        let Addresses { local, peer, port, peer_gid, route } = self.inner.addresses()?;
        let device = port.as_ref().map(|port| &port.device.device);
        if let Some(device) = device.filter(|_| self.verbs().get().is_null()) {
            let shared = devices::shared(&device.name, device.interface)?;
            self.verbs().set(shared.context);
            self.pd().set(shared.pd);
            self.port_num().set(PORT);
        }
        // A request's addresses come without a scope, and a program may want to connect back.
        let scoped = |mut address: SocketAddr| {
            if let (SocketAddr::V6(v6), Some(device)) = (&mut address, device)
                && v6.ip().is_unicast_link_local()
            {
                v6.set_scope_id(device.interface);
            }
            address
        };
        let addr = rdma_addr {
            src_storage: sockaddr::store(local.map(scoped)),
            dst_storage: sockaddr::store(peer.map(scoped)),
            addr: rdma_ib_addr {
                sgid: ibv_gid { raw: port.as_ref().map(|port| port.gid).unwrap_or_default().0 },
                dgid: ibv_gid { raw: peer_gid.unwrap_or_default().0 },
                pkey: DEFAULT_PKEY,
            },
        };
        self.path.set(route.map(path_record).unwrap_or_default());
        let path_rec = route.map_or(null_mut(), |_| self.path.as_ptr());
        self.route().set(rdma_route { addr, path_rec, num_paths: route.is_some().into() });
        Ok(())
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.inner.bind(address)?;
        self.publish()
    }
}

fn path_record(Route { path, mtu }: Route) -> ibv_sa_path_rec {
    ibv_sa_path_rec {
        dgid: ibv_gid { raw: path.destination.0 },
        sgid: ibv_gid { raw: path.source.0 },
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey: DEFAULT_PKEY,
        mtu_selector: EXACTLY,
        mtu: mtu.code(),
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.ack_timeout.get().saturating_sub(1),
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut libc::sockaddr) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_bind_addr", || unsafe { CmId::get(id)?.bind(sockaddr::required(address, "addr")?) })
        .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    call("rdma_listen", || {
        // SAFETY: see the module's comment.
        let id = unsafe { CmId::get(id) }?;
        id.inner.listen(backlog.try_into().unwrap_or(0))?;
        id.publish()
    })
    .minus_one()
}

/// Resolution ends within the call, so the timeout does not matter.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut libc::sockaddr,
    destination: *mut libc::sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    finish(call("rdma_resolve_addr", || {
        // SAFETY: see the module's comment.
        let (id, source, destination) = unsafe {
            (
                CmId::get(id)?,
                (!source.is_null()).then(|| sockaddr::required(source, "src_addr")).transpose()?,
                sockaddr::required(destination, "dst_addr")?,
            )
        };
        // The struct is set first, since another thread may fetch the event and destroy the id.
        let before = id.route().get();
        let addr = rdma_addr { dst_storage: sockaddr::store(Some(destination)), ..before.addr };
        id.route().set(rdma_route { addr, ..before });
        id.after(|inner| inner.resolve_addr(source, destination))
            .inspect_err(|_| id.route().set(before))
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int {
    finish(call("rdma_resolve_route", || {
        if timeout_ms == 0 {
            return Err(Error::invalid("timeout_ms", timeout_ms));
        }
        // SAFETY: see the module's comment.
        unsafe { CmId::get(id) }?.after(|inner| inner.resolve_route())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    /// # Safety
    /// `value` is null, or has `len` bytes.
    unsafe fn bytes<const N: usize>(value: *mut c_void, len: usize) -> Result<[u8; N]> {
        if len == N {
            // SAFETY: the caller's promise.

            unsafe { input(value.cast(), "optval").copied() }
        } else {
            Err(Error::invalid("optlen", len))
        }
    }
    // SAFETY: see the module's comment.
    let byte = || unsafe { bytes(value, len) }.map(u8::from_ne_bytes);
    // SAFETY: see the module's comment.
    let flag = || unsafe { bytes(value, len) }.map(|bytes| c_int::from_ne_bytes(bytes) != 0);
    call("rdma_set_option", || {
        let option = match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => IdOption::TrafficClass(byte()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => IdOption::ReuseAddress(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => IdOption::OnlyFamily(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                IdOption::AckTimeout(TimeCode::new(byte()?))
            }
            _ => return Err(Refusal::NoOption { level, name }.into()),
        };
        // SAFETY: see the module's comment.
        unsafe { CmId::get(id) }?.inner.set_option(option)
    })
    .minus_one()
}

/// The port of one of the two addresses in the C struct, or 0.
///
/// # Safety
/// `id` is null or live.
unsafe fn port(id: *mut rdma_cm_id, pick: fn(&rdma_addr) -> &libc::sockaddr_storage) -> be16 {
    // SAFETY: the caller's promise, and the storage has room for any address.
    let address = unsafe {
        id.as_ref().map(|id| sockaddr::optional(std::ptr::from_ref(pick(&id.route.addr)).cast()))
    };
    address.and_then(|address| address.ok()?).map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> be16 {
    // SAFETY: see the module's comment.
    unsafe { port(id, |addr| &addr.src_storage) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> be16 {
    // SAFETY: see the module's comment.
    unsafe { port(id, |addr| &addr.dst_storage) }
}
