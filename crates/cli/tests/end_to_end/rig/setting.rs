//! The conditions that programs run under.

#[derive(Clone, Copy)]
pub struct Setting {
    /// Shell commands that set up the new network namespace.
    pub(super) network: &'static str,
    /// The server's first device's first IPv4 address, which is GID 1.
    pub address: &'static str,
    /// RDMA goes over IPv6. Programs still find each other at `address`, by TCP.
    pub ipv6: bool,
    /// Servers get a second network namespace, joined to the clients' by a veth.
    pub(super) two_hosts: bool,
    /// For `softverbs run`.
    pub options: &'static str,
    /// What a seccomp filter keeps from programs, in the words of `tests/programs/withhold.c`.
    pub(super) withheld: &'static str,
    /// Each command is PID 1 of its own pid namespace, with 64 KiB of lockable memory.
    pub(super) contained: bool,
}

impl Setting {
    pub fn with_options(self, options: &'static str) -> Self {
        Self { options, ..self }
    }

    pub fn on_kernel_of(self, other: Self) -> Self {
        Self { withheld: other.withheld, ..self }
    }

    /// A command prefix that installs the filter, if there is one.
    pub(super) fn filter(&self) -> String {
        if self.withheld.is_empty() { String::new() } else { format!("withhold {}", self.withheld) }
    }

    pub fn is_wire(&self) -> bool {
        self.two_hosts || self.options == LINK_UDP.options
    }

    pub fn has_nodes(&self) -> bool {
        self.options.starts_with("--nodes")
    }

    pub fn gid_index(&self) -> u8 {
        if self.ipv6 { 2 } else { 1 }
    }

    /// The address of the server's GID at `gid_index`.
    pub fn server_address(&self) -> &'static str {
        if self.ipv6 { "fd99::1" } else { self.address }
    }

    pub fn client_address(&self) -> &'static str {
        match (self.two_hosts, self.ipv6) {
            (true, false) => "10.99.0.2",
            (true, true) => "fd99::2",
            (false, _) if self.has_nodes() => "10.77.0.1",
            (false, _) => self.server_address(),
        }
    }
}

pub const HOST: Setting = Setting {
    network: "ip link set lo up
              ip link add eth0 type veth peer name switch0
              ip link set eth0 addrgenmode none
              ip address add 10.99.0.1/24 dev eth0
              ip link set switch0 up
              ip link set eth0 up",
    address: "10.99.0.1",
    ipv6: false,
    two_hosts: false,
    options: "",
    withheld: "",
    contained: false,
};

pub const WITHOUT_DIRECT_COPIES: Setting = Setting { withheld: "direct-copies", ..HOST };

/// The oldest kernel that we serve.
pub const LINUX_4_18: Setting = Setting { withheld: "after-4.18", ..HOST };

/// It lacks what gVisor does.
pub const SANDBOX: Setting = Setting {
    withheld: "after-4.18,direct-copies,userfaultfd,membarrier,netlink-groups,socket-options",
    ..HOST
};

pub const WITHOUT_NETLINK: Setting = Setting { withheld: "netlink", ..HOST };

pub const CONTAINER: Setting = Setting {
    network: "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
              ip link set lo up",
    address: "127.0.0.1",
    withheld: "direct-copies,userfaultfd",
    contained: true,
    ..HOST
};

/// As a container, but with nothing except the pid namespaces in the way of direct copies.
pub const PID_NAMESPACES: Setting = Setting { withheld: "", ..CONTAINER };

pub const NO_NETWORK: Setting = Setting { network: "", ..HOST };

pub const LINK_UDP: Setting = Setting { options: "--link udp", ..HOST };

pub const TWO_HOSTS: Setting = Setting { network: "ip link set lo up", two_hosts: true, ..HOST };

/// For tests that are a single script, which starts its server on `node2`.
pub const TWO_NODES: Setting = Setting { options: "--nodes 2", address: "10.77.0.2", ..HOST };

pub const TWO_HOSTS_IPV6: Setting = Setting { ipv6: true, ..TWO_HOSTS };

/// Makes a test `name::setting` of each `name => |rig| ...`, for each setting in brackets.
macro_rules! in_settings {
    ($settings:tt $($name:ident => $test:expr;)+) => {$(
        mod $name {
            use super::*;

            const TEST: fn(&Rig) = $test;

            in_settings!(@tests $settings);
        }
    )+};
    (@tests [$($name:ident: $setting:ident),+]) => {$(
        #[test]
        fn $name() {
            TEST(&Rig::new(crate::rig::$setting));
        }
    )+};
}

macro_rules! in_each_setting {
    ($($tests:tt)+) => {
        in_settings! { [host: HOST, container: CONTAINER] $($tests)+ }
    };
}

macro_rules! on_each_ipv4_link {
    ($($tests:tt)+) => {
        in_settings! {
            [host: HOST, container: CONTAINER, link_udp: LINK_UDP, two_hosts: TWO_HOSTS]
            $($tests)+
        }
    };
}

macro_rules! on_each_link {
    ($($tests:tt)+) => {
        in_settings! {
            [host: HOST, container: CONTAINER, link_udp: LINK_UDP, two_hosts: TWO_HOSTS,
             two_hosts_ipv6: TWO_HOSTS_IPV6]
            $($tests)+
        }
    };
}

macro_rules! on_one_host_and_two {
    ($($tests:tt)+) => {
        in_settings! { [host: HOST, two_nodes: TWO_NODES] $($tests)+ }
    };
}
