//! The cluster's networks: a bridge for each, and a veth from it to each node.

use std::fs;

use anyhow::{Context, Result};
use control::Node;
use os::netlink::{Configurator, FarEnd};
use rustix::process::Pid;

use super::{Shape, explain_refusal};

const LOOPBACK: u32 = 1;
/// Above the interfaces that some kernels put in every new namespace.
const FIRST_BRIDGE: u32 = 100;

pub struct Switches {
    netlink: Configurator,
    shape: Shape,
    /// A crashed node's ports go only some time after it, so no index is used twice.
    last_index: u32,
}

impl Switches {
    pub fn new(shape: Shape) -> Result<Self> {
        // The switches' own interfaces would announce themselves to every node.
        set_for_later_interfaces("disable_ipv6", 1);
        let (netlink, last_index) = (Configurator::open()?, FIRST_BRIDGE + u32::from(shape.nics));
        let added = (FIRST_BRIDGE..last_index).try_for_each(|index| netlink.add_bridge(index));
        added.map_err(explain_refusal).context("cannot make a bridge")?;
        Ok(Self { netlink, shape, last_index })
    }

    /// Gives the namespace of process `pid` its interfaces, and returns the switches' ports.
    pub fn plug_in(&mut self, node: Node, pid: Pid) -> Result<Vec<u32>> {
        let mut plug = |nic| {
            self.last_index += 1;
            let far = FarEnd { pid, name: &interface_name(nic), mac: node.mac(nic) };
            let bridge = FIRST_BRIDGE + u32::from(nic);
            self.netlink.add_veth(self.last_index, bridge, self.shape.mtu, far)?;
            Ok(self.last_index)
        };
        let ports: std::io::Result<_> = (0..self.shape.nics).map(&mut plug).collect();
        ports.with_context(|| format!("cannot make a veth for {node}"))
    }

    pub fn unplug(&self, port: u32) -> Result<()> {
        self.netlink.remove_from_bridge(port).context("cannot unplug a node")
    }
}

fn interface_name(nic: u8) -> String {
    format!("eth{nic}")
}

/// Returns false where there is no IPv6.
fn set_for_later_interfaces(name: &str, value: u8) -> bool {
    fs::write(format!("/proc/sys/net/ipv6/conf/default/{name}"), value.to_string()).is_ok()
}

/// For a node, before it has its interfaces. The kernel would take a second to give them their
/// link-local addresses, and then keep asking for a router. Returns whether there is IPv6.
pub fn prepare_ipv6() -> bool {
    let settings = [("disable_ipv6", 0), ("addr_gen_mode", 1), ("router_solicitations", 0)];
    settings.into_iter().all(|(name, value)| set_for_later_interfaces(name, value))
}

/// Sets up the interfaces of the calling process's node, in a cluster of `nodes`.
pub fn configure_node(node: Node, nodes: u8, nics: u8, has_ipv6: bool) -> Result<()> {
    let (netlink, links) = (Configurator::open()?, os::netlink::links()?);
    netlink.set_up(LOOPBACK)?;
    for nic in 0..nics {
        let link = links.iter().find(|link| link.name == interface_name(nic));
        let index = link.context("an interface is missing")?.index;
        netlink.add_address(index, node.address(nic), Node::PREFIX_LEN)?;
        netlink.set_up(index)?;
        if has_ipv6 {
            netlink.add_link_local(index, node.link_local(nic))?;
        }
        // ARP would overflow the kernel's table of 1,024 entries, which all namespaces share.
        for other in Node::all(nodes).filter(|other| *other != node) {
            netlink.add_neighbour(index, other.address(nic).into(), other.mac(nic))?;
            if has_ipv6 {
                netlink.add_neighbour(index, other.link_local(nic).into(), other.mac(nic))?;
            }
        }
        // Programs look for their own address by asking for a route to the internet.
        if nic == 0 {
            netlink.add_default_route(index)?;
        }
    }
    Ok(())
}
