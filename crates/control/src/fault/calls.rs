//! The calls that a fault can make fail.

use std::fmt;
use std::str::FromStr;

use nix::errno::Errno;

/// Those that can fail in a correct program, each with the errno that it most often has then,
/// and whether it allocates.
const FALLIBLE: &[(&str, Errno, bool)] = &[
    ("ibv_get_device_list", Errno::ENOMEM, true),
    ("ibv_open_device", Errno::ENOMEM, true),
    ("ibv_query_device", Errno::EIO, false),
    ("ibv_query_port", Errno::EIO, false),
    ("ibv_query_gid", Errno::EIO, false),
    ("ibv_query_gid_table", Errno::EIO, false),
    ("ibv_query_qp", Errno::EIO, false),
    ("ibv_alloc_pd", Errno::ENOMEM, true),
    ("ibv_alloc_td", Errno::ENOMEM, true),
    ("ibv_alloc_parent_domain", Errno::ENOMEM, true),
    ("ibv_alloc_mw", Errno::ENOMEM, true),
    ("ibv_alloc_dm", Errno::ENOMEM, true),
    ("ibv_open_xrcd", Errno::ENOMEM, true),
    ("ibv_reg_mr", Errno::ENOMEM, true),
    ("ibv_reg_dm_mr", Errno::ENOMEM, true),
    ("ibv_rereg_mr", Errno::ENOMEM, true),
    ("ibv_create_comp_channel", Errno::EMFILE, true),
    ("ibv_create_cq", Errno::ENOMEM, true),
    ("ibv_resize_cq", Errno::ENOMEM, true),
    ("ibv_create_srq", Errno::ENOMEM, true),
    ("ibv_modify_srq", Errno::ENOMEM, false),
    ("ibv_create_qp", Errno::ENOMEM, true),
    ("ibv_modify_qp", Errno::ETIMEDOUT, false),
    ("ibv_create_ah", Errno::ETIMEDOUT, true),
    ("ibv_attach_mcast", Errno::ENOMEM, true),
    ("ibv_post_send", Errno::ENOMEM, false),
    ("ibv_wr_complete", Errno::ENOMEM, false),
    ("ibv_post_recv", Errno::ENOMEM, false),
    ("ibv_post_srq_recv", Errno::ENOMEM, false),
    ("rdma_get_devices", Errno::ENOMEM, true),
    ("rdma_getaddrinfo", Errno::ENOMEM, true),
    ("rdma_create_event_channel", Errno::EMFILE, true),
    ("rdma_create_id", Errno::ENOMEM, true),
    ("rdma_create_ep", Errno::ENOMEM, true),
    ("rdma_create_qp", Errno::ENOMEM, true),
    ("rdma_create_srq", Errno::ENOMEM, true),
    ("rdma_bind_addr", Errno::EADDRINUSE, true),
    ("rdma_listen", Errno::EADDRINUSE, true),
    ("rdma_resolve_addr", Errno::ENODEV, true),
    ("rdma_resolve_route", Errno::ENOMEM, true),
    ("rdma_connect", Errno::ENOMEM, true),
    ("rdma_accept", Errno::ENOMEM, true),
    ("rdma_establish", Errno::ENOMEM, true),
    ("rdma_migrate_id", Errno::ENOMEM, true),
    ("rdma_join_multicast", Errno::ENOMEM, true),
];

/// It stands for its `_ex` form too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FallibleCall(usize);

impl FallibleCall {
    /// Whether it makes something that takes up memory.
    pub fn allocates(self) -> bool {
        FALLIBLE[self.0].2
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = name.strip_suffix("_ex").unwrap_or(name);
        FALLIBLE.iter().position(|(known, ..)| *known == name).map(Self)
    }

    pub fn usual_errno(self) -> Errno {
        FALLIBLE[self.0].1
    }
}

impl fmt::Display for FallibleCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FALLIBLE[self.0].0)
    }
}

impl FromStr for FallibleCall {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all: Vec<_> = (0..FALLIBLE.len()).map(Self).collect();
        let name = text.strip_suffix("_ex").unwrap_or(text);
        crate::choose(name, &all, |call| FALLIBLE[call.0].0)
    }
}
