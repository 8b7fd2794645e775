//! Devices, contexts, addresses and memory.

use std::ffi::{c_char, c_int, c_void};

use libc::pthread_mutex_t;

use super::*;

/// A 16-bit integer in network byte order.
pub type be16 = u16;
/// A 32-bit integer in network byte order.
pub type be32 = u32;
/// A 64-bit integer in network byte order.
pub type be64 = u64;

/// The value of `ibv_context::abi_compat` that says a `verbs_context` surrounds it.
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

/// A function pointer that we leave null.
pub type UnusedSlot = Option<unsafe extern "C" fn()>;

type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
type QueryDeviceEx = unsafe extern "C" fn(
    *mut ibv_context,
    *const ibv_query_device_ex_input,
    *mut ibv_device_attr_ex,
    usize,
) -> c_int;
/// The caller's struct ends before `ibv_port_attr::port_cap_flags2`.
type CompatQueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
type Create<A, T> = unsafe extern "C" fn(*mut ibv_context, *mut A) -> *mut T;
type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;
type AllocMw = unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw;
type BindMw = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int;
type AdviseMr = unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int;
type AllocNullMr = unsafe extern "C" fn(*mut ibv_pd) -> *mut ibv_mr;
type RegDmMr = unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr;
type QueryRtValues = unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int;
type GetSrqNum = unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int;
type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
type PostRecv = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
type PostSrqRecv =
    unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

c_types! {
    pub union ibv_gid {
        pub raw: [u8; 16],
        pub global: ibv_gid_global,
    }

    pub struct ibv_gid_global in ibv_gid_entry.gid.global {
        pub subnet_prefix: be64,
        pub interface_id: be64,
    }

    pub struct ibv_gid_entry {
        pub gid: ibv_gid,
        pub gid_index: u32,
        pub port_num: u32,
        pub gid_type: u32,
        pub ndev_ifindex: u32,
    }

    pub struct ibv_device {
        pub _ops: [UnusedSlot; 2],
        pub node_type: c_int,
        pub transport_type: c_int,
        pub name: [c_char; IBV_SYSFS_NAME_MAX],
        pub dev_name: [c_char; IBV_SYSFS_NAME_MAX],
        pub dev_path: [c_char; IBV_SYSFS_PATH_MAX],
        pub ibdev_path: [c_char; IBV_SYSFS_PATH_MAX],
    }

    /// The slots that the header's inline functions call through.
    pub struct ibv_context_ops {
        pub _compat_query_device: Option<QueryDevice>,
        pub _compat_query_port: Option<CompatQueryPort>,
        pub _compat_alloc_pd: UnusedSlot,
        pub _compat_dealloc_pd: UnusedSlot,
        pub _compat_reg_mr: UnusedSlot,
        pub _compat_rereg_mr: UnusedSlot,
        pub _compat_dereg_mr: UnusedSlot,
        pub alloc_mw: Option<AllocMw>,
        pub bind_mw: Option<BindMw>,
        pub dealloc_mw: Option<Destroy<ibv_mw>>,
        pub _compat_create_cq: UnusedSlot,
        pub poll_cq: Option<PollCq>,
        pub req_notify_cq: Option<ReqNotifyCq>,
        pub _compat_cq_event: UnusedSlot,
        pub _compat_resize_cq: UnusedSlot,
        pub _compat_destroy_cq: UnusedSlot,
        pub _compat_create_srq: UnusedSlot,
        pub _compat_modify_srq: UnusedSlot,
        pub _compat_query_srq: UnusedSlot,
        pub _compat_destroy_srq: UnusedSlot,
        pub post_srq_recv: Option<PostSrqRecv>,
        pub _compat_create_qp: UnusedSlot,
        pub _compat_query_qp: UnusedSlot,
        pub _compat_modify_qp: UnusedSlot,
        pub _compat_destroy_qp: UnusedSlot,
        pub post_send: Option<PostSend>,
        pub post_recv: Option<PostRecv>,
        pub _compat_create_ah: UnusedSlot,
        pub _compat_destroy_ah: UnusedSlot,
        pub _compat_attach_mcast: UnusedSlot,
        pub _compat_detach_mcast: UnusedSlot,
        pub _compat_async_event: UnusedSlot,
    }

    pub struct ibv_context {
        pub device: *mut ibv_device,
        pub ops: ibv_context_ops,
        pub cmd_fd: c_int,
        pub async_fd: c_int,
        pub num_comp_vectors: c_int,
        pub mutex: pthread_mutex_t,
        pub abi_compat: *mut c_void,
    }

    /// The extended slots, which lie just before an `ibv_context` marked `VERBS_ABI_IS_EXTENDED`.
    pub struct verbs_context {
        pub free_buf: UnusedSlot,
        pub alloc_buf: UnusedSlot,
        pub dm_export_dmabuf_fd: UnusedSlot,
        pub reg_mr_ex: UnusedSlot,
        pub dealloc_dmah: UnusedSlot,
        pub alloc_dmah: UnusedSlot,
        pub query_port: Option<QueryPort>,
        pub advise_mr: Option<AdviseMr>,
        pub alloc_null_mr: Option<AllocNullMr>,
        pub read_counters: UnusedSlot,
        pub attach_counters_point_flow: UnusedSlot,
        pub create_counters: UnusedSlot,
        pub destroy_counters: UnusedSlot,
        pub reg_dm_mr: Option<RegDmMr>,
        pub alloc_dm: Option<Create<ibv_alloc_dm_attr, ibv_dm>>,
        pub free_dm: Option<Destroy<ibv_dm>>,
        pub modify_flow_action_esp: UnusedSlot,
        pub destroy_flow_action: UnusedSlot,
        pub create_flow_action_esp: UnusedSlot,
        pub modify_qp_rate_limit: UnusedSlot,
        pub alloc_parent_domain: Option<Create<ibv_parent_domain_init_attr, ibv_pd>>,
        pub dealloc_td: Option<Destroy<ibv_td>>,
        pub alloc_td: Option<Create<ibv_td_init_attr, ibv_td>>,
        pub modify_cq: UnusedSlot,
        pub post_srq_ops: UnusedSlot,
        pub destroy_rwq_ind_table: UnusedSlot,
        pub create_rwq_ind_table: UnusedSlot,
        pub destroy_wq: UnusedSlot,
        pub modify_wq: UnusedSlot,
        pub create_wq: UnusedSlot,
        pub query_rt_values: Option<QueryRtValues>,
        pub create_cq_ex: Option<Create<ibv_cq_init_attr_ex, ibv_cq_ex>>,
        pub r#priv: *mut c_void,
        pub query_device_ex: Option<QueryDeviceEx>,
        pub ibv_destroy_flow: UnusedSlot,
        pub ABI_placeholder2: UnusedSlot,
        pub ibv_create_flow: UnusedSlot,
        pub ABI_placeholder1: UnusedSlot,
        pub open_qp: UnusedSlot,
        pub create_qp_ex: Option<Create<ibv_qp_init_attr_ex, ibv_qp>>,
        pub get_srq_num: Option<GetSrqNum>,
        pub create_srq_ex: Option<Create<ibv_srq_init_attr_ex, ibv_srq>>,
        pub open_xrcd: Option<Create<ibv_xrcd_init_attr, ibv_xrcd>>,
        pub close_xrcd: Option<Destroy<ibv_xrcd>>,
        pub _ABI_placeholder3: u64,
        pub sz: usize,
        pub context: ibv_context,
    }

    pub struct ibv_device_attr {
        pub fw_ver: [c_char; 64],
        pub node_guid: be64,
        pub sys_image_guid: be64,
        pub max_mr_size: u64,
        pub page_size_cap: u64,
        pub vendor_id: u32,
        pub vendor_part_id: u32,
        pub hw_ver: u32,
        pub max_qp: c_int,
        pub max_qp_wr: c_int,
        pub device_cap_flags: u32,
        pub max_sge: c_int,
        pub max_sge_rd: c_int,
        pub max_cq: c_int,
        pub max_cqe: c_int,
        pub max_mr: c_int,
        pub max_pd: c_int,
        pub max_qp_rd_atom: c_int,
        pub max_ee_rd_atom: c_int,
        pub max_res_rd_atom: c_int,
        pub max_qp_init_rd_atom: c_int,
        pub max_ee_init_rd_atom: c_int,
        pub atomic_cap: u32,
        pub max_ee: c_int,
        pub max_rdd: c_int,
        pub max_mw: c_int,
        pub max_raw_ipv6_qp: c_int,
        pub max_raw_ethy_qp: c_int,
        pub max_mcast_grp: c_int,
        pub max_mcast_qp_attach: c_int,
        pub max_total_mcast_qp_attach: c_int,
        pub max_ah: c_int,
        pub max_fmr: c_int,
        pub max_map_per_fmr: c_int,
        pub max_srq: c_int,
        pub max_srq_wr: c_int,
        pub max_srq_sge: c_int,
        pub max_pkeys: u16,
        pub local_ca_ack_delay: u8,
        pub phys_port_cnt: u8,
    }

    pub struct ibv_query_device_ex_input {
        pub comp_mask: u32,
    }

    /// The arrays stand for the structs of capabilities that we do not offer.
    pub struct ibv_device_attr_ex {
        pub orig_attr: ibv_device_attr,
        pub comp_mask: u32,
        pub odp_caps: ibv_odp_caps,
        pub completion_timestamp_mask: u64,
        pub hca_core_clock: u64,
        pub device_cap_flags_ex: u64,
        pub tso_caps: [u32; 2],
        pub rss_caps: [u64; 4],
        pub max_wq_type_rq: u32,
        pub packet_pacing_caps: [u32; 3],
        pub raw_packet_caps: u32,
        pub tm_caps: [u32; 5],
        pub cq_mod_caps: [u16; 2],
        pub max_dm_size: u64,
        pub pci_atomic_caps: [u16; 3],
        pub xrc_odp_caps: u32,
        pub phys_port_cnt_ex: u32,
    }

    pub struct ibv_port_attr {
        pub state: u32,
        pub max_mtu: u32,
        pub active_mtu: u32,
        pub gid_tbl_len: c_int,
        pub port_cap_flags: u32,
        pub max_msg_sz: u32,
        pub bad_pkey_cntr: u32,
        pub qkey_viol_cntr: u32,
        pub pkey_tbl_len: u16,
        pub lid: u16,
        pub sm_lid: u16,
        pub lmc: u8,
        pub max_vl_num: u8,
        pub sm_sl: u8,
        pub subnet_timeout: u8,
        pub init_type_reply: u8,
        pub active_width: u8,
        pub active_speed: u8,
        pub phys_state: u8,
        pub link_layer: u8,
        pub flags: u8,
        pub port_cap_flags2: u16,
        pub active_speed_ex: u32,
    }

    pub struct ibv_async_event {
        pub element: ibv_async_event_element,
        pub event_type: u32,
    }

    pub union ibv_async_event_element in ibv_async_event.element {
        pub cq: *mut ibv_cq,
        pub qp: *mut ibv_qp,
        pub srq: *mut ibv_srq,
        pub port_num: c_int,
    }

    pub struct ibv_pd {
        pub context: *mut ibv_context,
        pub handle: u32,
    }

    pub struct ibv_mr {
        pub context: *mut ibv_context,
        pub pd: *mut ibv_pd,
        pub addr: *mut c_void,
        pub length: usize,
        pub handle: u32,
        pub lkey: u32,
        pub rkey: u32,
    }

    pub struct ibv_grh {
        pub version_tclass_flow: be32,
        pub paylen: be16,
        pub next_hdr: u8,
        pub hop_limit: u8,
        pub sgid: ibv_gid,
        pub dgid: ibv_gid,
    }

    pub struct ibv_global_route {
        pub dgid: ibv_gid,
        pub flow_label: u32,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
    }

    pub struct ibv_ah_attr {
        pub grh: ibv_global_route,
        pub dlid: u16,
        pub sl: u8,
        pub src_path_bits: u8,
        pub static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
    }

    pub struct ibv_ah {
        pub context: *mut ibv_context,
        pub pd: *mut ibv_pd,
        pub handle: u32,
    }
}
