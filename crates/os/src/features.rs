//! What softverbs uses where the kernel has it, and does without elsewhere.

use rustix::process::{self, PidfdFlags};

use crate::{barrier, daemon, mapping, memory, multicast, netlink, tokens, udp};

pub struct Feature {
    pub name: &'static str,
    /// What doing without it means to the user. It reads after "so".
    pub cost: &'static str,
    is_present: fn() -> bool,
}

static FEATURES: [Feature; 13] = [
    Feature {
        name: "membarrier",
        cost: "locks and wake-ups are slower",
        is_present: || {
            barrier::enable();
            barrier::is_enabled()
        },
    },
    Feature {
        name: "pidfd_open",
        cost: "a process counts as alive while a child that bypassed fork handlers has its sockets",
        is_present: || process::pidfd_open(process::getpid(), PidfdFlags::empty()).is_ok(),
    },
    Feature {
        name: "close_range",
        cost: "the broker is a little slower to start",
        is_present: daemon::can_close_ranges,
    },
    Feature {
        name: "F_SEAL_FUTURE_WRITE",
        cost: "a process could map for writing what a peer shares with it for reading",
        is_present: mapping::can_seal_against_writers,
    },
    Feature {
        name: "MADV_POPULATE_WRITE",
        cost: "ibv_advise_mr touches each page, which is slower",
        is_present: memory::can_populate,
    },
    Feature {
        name: "RWF_NOWAIT on an eventfd",
        cost: "destroying an object with unread events is slower",
        is_present: tokens::can_read_without_waiting,
    },
    Feature {
        name: "netlink",
        cost: "interfaces are listed by ioctl, and their routes do not order the devices",
        is_present: netlink::is_available,
    },
    Feature {
        name: "netlink groups",
        cost: "a change to an interface takes up to half a second to show",
        is_present: netlink::announces_changes,
    },
    Feature {
        name: "UDP_SEGMENT",
        cost: "each packet costs a system call to send",
        is_present: udp::can_segment,
    },
    Feature {
        name: "UDP_GRO",
        cost: "each packet costs a system call to receive",
        is_present: udp::can_coalesce,
    },
    Feature {
        name: "SO_ATTACH_REUSEPORT_CBPF",
        cost: "the broker relays each packet, which is slower, and --local checks only addresses",
        is_present: udp::can_steer,
    },
    Feature {
        name: "SO_ATTACH_FILTER",
        cost: "--local checks only addresses, which another host can forge",
        is_present: udp::can_filter,
    },
    Feature {
        name: "IPV6_MULTICAST_ALL",
        cost: "processes are woken for IPv6 groups that only others have joined",
        is_present: multicast::can_ignore_ipv6_groups,
    },
];

/// Tries each, and returns those that the kernel lacks or a sandbox refuses.
pub fn missing() -> impl Iterator<Item = &'static Feature> {
    FEATURES.iter().filter(|feature| !(feature.is_present)())
}
