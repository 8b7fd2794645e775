//! The calls that a fault can make fail.

use std::fmt;
use std::str::FromStr;

use nix::errno::Errno;

/// Those that can fail in a correct program, each with the errno that it most often has then.
const FALLIBLE: &[(&str, Errno)] = &[
    ("ibv_get_device_list", Errno::ENOMEM),
    ("ibv_open_device", Errno::ENOMEM),
    ("ibv_query_device", Errno::EIO),
    ("ibv_query_port", Errno::EIO),
    ("ibv_query_gid", Errno::EIO),
    ("ibv_query_gid_table", Errno::EIO),
    ("ibv_query_qp", Errno::EIO),
    ("ibv_alloc_pd", Errno::ENOMEM),
    ("ibv_alloc_td", Errno::ENOMEM),
    ("ibv_alloc_parent_domain", Errno::ENOMEM),
    ("ibv_alloc_mw", Errno::ENOMEM),
    ("ibv_alloc_dm", Errno::ENOMEM),
    ("ibv_open_xrcd", Errno::ENOMEM),
    ("ibv_reg_mr", Errno::ENOMEM),
    ("ibv_reg_dm_mr", Errno::ENOMEM),
    ("ibv_rereg_mr", Errno::ENOMEM),
    ("ibv_create_comp_channel", Errno::EMFILE),
    ("ibv_create_cq", Errno::ENOMEM),
    ("ibv_resize_cq", Errno::ENOMEM),
    ("ibv_create_srq", Errno::ENOMEM),
    ("ibv_modify_srq", Errno::ENOMEM),
    ("ibv_create_qp", Errno::ENOMEM),
    ("ibv_modify_qp", Errno::ETIMEDOUT),
    ("ibv_create_ah", Errno::ETIMEDOUT),
    ("ibv_attach_mcast", Errno::ENOMEM),
    ("ibv_post_send", Errno::ENOMEM),
    ("ibv_wr_complete", Errno::ENOMEM),
    ("ibv_post_recv", Errno::ENOMEM),
    ("ibv_post_srq_recv", Errno::ENOMEM),
    ("rdma_get_devices", Errno::ENOMEM),
    ("rdma_getaddrinfo", Errno::ENOMEM),
    ("rdma_create_event_channel", Errno::EMFILE),
    ("rdma_create_id", Errno::ENOMEM),
    ("rdma_create_ep", Errno::ENOMEM),
    ("rdma_create_qp", Errno::ENOMEM),
    ("rdma_create_srq", Errno::ENOMEM),
    ("rdma_bind_addr", Errno::EADDRINUSE),
    ("rdma_listen", Errno::EADDRINUSE),
    ("rdma_resolve_addr", Errno::ENODEV),
    ("rdma_resolve_route", Errno::ENOMEM),
    ("rdma_connect", Errno::ENOMEM),
    ("rdma_accept", Errno::ENOMEM),
    ("rdma_establish", Errno::ENOMEM),
    ("rdma_migrate_id", Errno::ENOMEM),
    ("rdma_join_multicast", Errno::ENOMEM),
];

/// It stands for its `_ex` form too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FallibleCall(usize);

impl FallibleCall {
    /// Whether it makes something that takes up memory.
    pub fn allocates(self) -> bool {
        !["ibv_query_", "ibv_modify_", "ibv_post_", "ibv_wr_"]
            .iter()
            .any(|it| FALLIBLE[self.0].0.starts_with(it))
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = name.strip_suffix("_ex").unwrap_or(name);
        FALLIBLE.iter().position(|(known, _)| *known == name).map(Self)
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
