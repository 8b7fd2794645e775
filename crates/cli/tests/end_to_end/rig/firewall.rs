//! Counts and drops the RoCE packets that arrive at a host.

use super::{Host, Rig, Start};

pub struct Firewall<'a> {
    rig: &'a Rig,
    host: Host,
}

impl Rig {
    /// Makes packets cross one by one. Otherwise a veth passes a sender's batch whole.
    pub fn segment_packets(&self) {
        self.on_both_hosts("ethtool -K eth0 tx-udp-segmentation off gro off");
    }

    pub fn on_both_hosts(&self, line: &str) {
        for host in [Host::Client, Host::Server] {
            self.privileged_on(host, line).finish().success();
        }
    }

    pub fn firewall(&self, host: Host) -> Firewall<'_> {
        let firewall = Firewall { rig: self, host };
        firewall.nft("table inet rig { chain input { type filter hook input priority 0; }; }");
        firewall
    }
}

impl Firewall<'_> {
    fn nft(&self, script: &str) -> String {
        self.rig.privileged_on(self.host, "nft").arg(script).finish().success().stdout
    }

    /// Counts the packets that meet `condition`, under `name`.
    pub fn watch(&self, name: &str, condition: &str) {
        self.add_rule(name, condition, "continue");
    }

    pub fn drop(&self, name: &str, condition: &str) {
        self.add_rule(name, condition, "drop");
    }

    /// Answers as a closed port does.
    pub fn reject(&self) {
        self.add_rule("rejected", "", "reject");
    }

    fn add_rule(&self, name: &str, condition: &str, verdict: &str) {
        self.nft(&format!(
            "add counter inet rig {name}
             add rule inet rig input udp dport 4791 {condition} counter name {name} {verdict}"
        ));
    }

    pub fn packets(&self, name: &str) -> u64 {
        let listing = self.nft(&format!("list counter inet rig {name}"));
        let mut words = listing.split_whitespace().skip_while(|word| *word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }
}
