//! The extended QP and CQ, and the objects that only the extended calls make.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t, timespec};

use super::*;

type Builder = Option<unsafe extern "C" fn(*mut ibv_qp_ex)>;
type Builder1<A> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A)>;
type Builder2<A, B> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B)>;
type Builder3<A, B, C> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B, C)>;
type Reader<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

c_types! {
    pub struct ibv_mr_init_attr {
        pub length: usize,
        pub access: c_int,
        pub comp_mask: u64,
        pub iova: u64,
        pub addr: *mut c_void,
        pub fd: c_int,
        pub fd_offset: u64,
        pub dmah: *mut c_void,
        pub buf: *mut c_void,
    }

    pub struct ibv_qp_ex {
        pub qp_base: ibv_qp,
        pub comp_mask: u64,
        pub wr_id: u64,
        pub wr_flags: c_uint,
        pub wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
        pub wr_atomic_fetch_add: Builder3<u32, u64, u64>,
        pub wr_bind_mw: Builder3<*mut ibv_mw, u32, *const ibv_mw_bind_info>,
        pub wr_local_inv: Builder1<u32>,
        pub wr_rdma_read: Builder2<u32, u64>,
        pub wr_rdma_write: Builder2<u32, u64>,
        pub wr_rdma_write_imm: Builder3<u32, u64, be32>,
        pub wr_send: Builder,
        pub wr_send_imm: Builder1<be32>,
        pub wr_send_inv: Builder1<u32>,
        pub wr_send_tso: UnusedSlot,
        pub wr_set_ud_addr: Builder3<*mut ibv_ah, u32, u32>,
        pub wr_set_xrc_srqn: Builder1<u32>,
        pub wr_set_inline_data: Builder2<*mut c_void, usize>,
        pub wr_set_inline_data_list: Builder2<usize, *const ibv_data_buf>,
        pub wr_set_sge: Builder3<u32, u64, u32>,
        pub wr_set_sge_list: Builder2<usize, *const ibv_sge>,
        pub wr_start: Builder,
        pub wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
        pub wr_abort: Builder,
        pub wr_atomic_write: Builder3<u32, u64, *const c_void>,
        pub wr_flush: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, usize, u8, u8)>,
    }

    pub struct ibv_data_buf {
        pub addr: *mut c_void,
        pub length: usize,
    }

    /// Begins with the fields of `ibv_cq`.
    pub struct ibv_cq_ex {
        pub context: *mut ibv_context,
        pub channel: *mut ibv_comp_channel,
        pub cq_context: *mut c_void,
        pub handle: u32,
        pub cqe: c_int,
        pub mutex: pthread_mutex_t,
        pub cond: pthread_cond_t,
        pub comp_events_completed: u32,
        pub async_events_completed: u32,
        pub comp_mask: u32,
        pub status: u32,
        pub wr_id: u64,
        pub start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        pub next_poll: Reader<c_int>,
        pub end_poll: Reader<()>,
        pub read_opcode: Reader<u32>,
        pub read_vendor_err: Reader<u32>,
        pub read_byte_len: Reader<u32>,
        pub read_imm_data: Reader<be32>,
        pub read_qp_num: Reader<u32>,
        pub read_src_qp: Reader<u32>,
        pub read_wc_flags: Reader<c_uint>,
        pub read_slid: Reader<u32>,
        pub read_sl: Reader<u8>,
        pub read_dlid_path_bits: Reader<u8>,
        pub read_completion_ts: Reader<u64>,
        pub read_cvlan: UnusedSlot,
        pub read_flow_tag: UnusedSlot,
        pub read_tm_info: UnusedSlot,
        pub read_completion_wallclock_ns: Reader<u64>,
    }

    pub struct ibv_cq_init_attr_ex {
        pub cqe: u32,
        pub cq_context: *mut c_void,
        pub channel: *mut ibv_comp_channel,
        pub comp_vector: u32,
        pub wc_flags: u64,
        pub comp_mask: u32,
        pub flags: u32,
        pub parent_domain: *mut ibv_pd,
    }

    pub struct ibv_poll_cq_attr {
        pub comp_mask: u32,
    }

    pub struct ibv_values_ex {
        pub comp_mask: u32,
        pub raw_clock: timespec,
    }

    pub struct ibv_mw {
        pub context: *mut ibv_context,
        pub pd: *mut ibv_pd,
        pub rkey: u32,
        pub handle: u32,
        pub r#type: u32,
    }

    pub struct ibv_mw_bind_info {
        pub mr: *mut ibv_mr,
        pub addr: u64,
        pub length: u64,
        pub mw_access_flags: c_uint,
    }

    pub struct ibv_mw_bind {
        pub wr_id: u64,
        pub send_flags: c_uint,
        pub bind_info: ibv_mw_bind_info,
    }

    pub struct ibv_send_wr_bind in ibv_send_wr.bind_mw {
        pub mw: *mut ibv_mw,
        pub rkey: u32,
        pub bind_info: ibv_mw_bind_info,
    }

    pub struct ibv_dm {
        pub context: *mut ibv_context,
        pub memcpy_to_dm: Option<unsafe extern "C" fn(*mut ibv_dm, u64, *const c_void, usize) -> c_int>,
        pub memcpy_from_dm: Option<unsafe extern "C" fn(*mut c_void, *mut ibv_dm, u64, usize) -> c_int>,
        pub comp_mask: u32,
        pub handle: u32,
    }

    pub struct ibv_alloc_dm_attr {
        pub length: usize,
        pub log_align_req: u32,
        pub comp_mask: u32,
    }

    pub struct ibv_xrcd {
        pub context: *mut ibv_context,
    }

    pub struct ibv_xrcd_init_attr {
        pub comp_mask: u32,
        pub fd: c_int,
        pub oflags: c_int,
    }

    pub struct ibv_srq_init_attr_ex {
        pub srq_context: *mut c_void,
        pub attr: ibv_srq_attr,
        pub comp_mask: u32,
        pub srq_type: u32,
        pub pd: *mut ibv_pd,
        pub xrcd: *mut ibv_xrcd,
        pub cq: *mut ibv_cq,
        pub tm_cap: [u32; 2],
    }

    pub struct ibv_td {
        pub context: *mut ibv_context,
    }

    pub struct ibv_td_init_attr {
        pub comp_mask: u32,
    }

    pub struct ibv_parent_domain_init_attr {
        pub pd: *mut ibv_pd,
        pub td: *mut ibv_td,
        pub comp_mask: u32,
        pub alloc: UnusedSlot,
        pub free: UnusedSlot,
        pub pd_context: *mut c_void,
    }

    pub struct ibv_odp_caps {
        pub general_caps: u64,
        /// RC, UC and UD.
        pub per_transport_caps: [u32; 3],
    }
}

c_constants! {
    u64 {
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
        IBV_WC_STANDARD_FLAGS = 0x7f,
        IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0,
        IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
        IBV_QP_EX_WITH_SEND = 1 << 2,
        IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
        IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
        IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
        IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
        IBV_QP_EX_WITH_BIND_MW = 1 << 8,
        IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
        IBV_QP_EX_WITH_FLUSH = 1 << 11,
        IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
        IBV_ODP_SUPPORT = 1 << 0,
        IBV_ODP_SUPPORT_IMPLICIT = 1 << 1,
    }
    u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
        IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
        IBV_VALUES_MASK_RAW_CLOCK = 1 << 0,
        IBV_MW_TYPE_1 = 1,
        IBV_MW_TYPE_2 = 2,
        IBV_DM_MASK_HANDLE = 1 << 0,
        IBV_XRCD_INIT_ATTR_FD = 1 << 0,
        IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,
        IBV_SRQT_BASIC = 0,
        IBV_SRQT_XRC = 1,
        IBV_SRQ_INIT_ATTR_TYPE = 1 << 0,
        IBV_SRQ_INIT_ATTR_PD = 1 << 1,
        IBV_SRQ_INIT_ATTR_XRCD = 1 << 2,
        IBV_SRQ_INIT_ATTR_CQ = 1 << 3,
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1 << 0,
        IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT = 1 << 1,
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2,
        IBV_ODP_SUPPORT_SEND = 1 << 0,
        IBV_ODP_SUPPORT_RECV = 1 << 1,
        IBV_ODP_SUPPORT_WRITE = 1 << 2,
        IBV_ODP_SUPPORT_READ = 1 << 3,
        IBV_ODP_SUPPORT_ATOMIC = 1 << 4,
        IBV_ODP_SUPPORT_SRQ_RECV = 1 << 5,
        IBV_ODP_SUPPORT_FLUSH = 1 << 6,
        IBV_ODP_SUPPORT_ATOMIC_WRITE = 1 << 7,
        IBV_ADVISE_MR_ADVICE_PREFETCH = 0,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2,
        IBV_ADVISE_MR_FLAG_FLUSH = 1 << 0,
        IBV_DEVICE_MEM_WINDOW = 1 << 17,
        IBV_DEVICE_XRC = 1 << 20,
        IBV_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
    }
    u64 {
        IBV_REG_MR_MASK_IOVA = 1 << 0,
        IBV_REG_MR_MASK_ADDR = 1 << 1,
        IBV_REG_MR_MASK_BUF = 1 << 5,
    }
    i32 {
        IBV_REREG_MR_CHANGE_TRANSLATION = 1 << 0,
        IBV_REREG_MR_CHANGE_PD = 1 << 1,
        IBV_REREG_MR_CHANGE_ACCESS = 1 << 2,
        IBV_REREG_MR_FLAGS_SUPPORTED = 7,
        IBV_REREG_MR_ERR_INPUT = -1,
        IBV_REREG_MR_ERR_CMD = -4,
    }
}
