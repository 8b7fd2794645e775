//! Crafted packets, sent to live QPs.

use super::passes;
use crate::rig::{Rig, Start, TWO_HOSTS};

#[test]
fn are_dropped_and_counted_by_cause() {
    let rig = Rig::new(TWO_HOSTS);
    rig.privileged("ip address add 10.99.0.3/24 dev eth0").finish().success();
    let report = passes(&rig, "bad_packets.dropped").stderr;
    let said = |start| report.lines().filter_map(move |line| Some(line.split_once(start)?.1));
    assert_eq!(
        said("dropped a packet from ").collect::<Vec<_>>(),
        [
            "10.99.0.2: truncated",
            "10.99.0.2: with a wrong ICRC; NAT or a port mapping between the hosts spoils every ICRC",
            "10.99.0.2: with an unknown or unfitting opcode",
            "10.99.0.2: with a wrong P_Key",
            "10.99.0.3: with addresses that are not its QP's",
            "10.99.0.2: with a wrong length",
            "10.99.0.2: with a wrong Q_Key",
        ]
    );
    let mut totals: Vec<_> = said("dropped in all: ").flat_map(|line| line.split("; ")).collect();
    totals.sort_unstable();
    assert_eq!(
        totals,
        [
            "1 for an unknown QP",
            "1 truncated",
            "1 with a wrong ICRC",
            "1 with a wrong P_Key",
            "1 with a wrong Q_Key",
            "1 with a wrong length",
            "1 with addresses that are not its QP's",
            "2 with an unknown or unfitting opcode",
        ]
    );
}

#[test]
fn invalid_requests_get_a_nak() {
    passes(&Rig::new(TWO_HOSTS), "bad_packets.refused");
}

#[test]
fn a_gap_gets_a_sequence_nak() {
    passes(&Rig::new(TWO_HOSTS), "bad_packets.ahead_of_sequence");
}

#[test]
fn a_repeated_read_of_a_deregistered_region_is_dropped() {
    passes(&Rig::new(TWO_HOSTS), "bad_packets.a_repeated_read_of_a_deregistered_region");
}

#[test]
fn the_rest_of_a_write_for_a_destroyed_xrc_srq_is_refused() {
    passes(&Rig::new(TWO_HOSTS), "bad_packets.the_rest_of_a_write_for_a_destroyed_xrc_srq");
}

#[test]
fn mutants_stay_inside_the_region() {
    let run = passes(&Rig::new(TWO_HOSTS), "bad_packets.mutated").complains("dropped in all");
    assert!(!run.stderr.contains("wrong ICRC"), "mutants must get past the ICRC check");
}

#[test]
fn local_takes_nothing_from_another_host() {
    let rig = Rig::new(TWO_HOSTS.with_options("--local --link udp"));
    // The other host also sends from one of our addresses, and the kernel lets that in.
    rig.on_both_hosts("ip address add 10.99.0.3/24 dev eth0");
    rig.on_both_hosts("sysctl net.ipv4.conf.all.accept_local=1");
    passes(&rig, "bad_packets.from_another_host").complains("2 from another host, despite --local");
}

#[test]
fn a_flood_leaves_memory_bounded_and_connections_working() {
    let rig = Rig::new(TWO_HOSTS.with_options("--link udp"));
    rig.privileged("ip address add 10.99.0.3/24 dev eth0").finish().success();
    passes(&rig, "flood.*");
}

#[test]
fn a_cnp_is_obeyed_and_a_congestion_mark_gets_one() {
    let case = passes(&Rig::new(TWO_HOSTS), "bad_packets.congestion_is_reported_both_ways");
    assert_eq!(case.stderr, "");
}

#[test]
fn an_overflow_of_the_socket_gets_a_nak_at_once() {
    passes(&Rig::new(TWO_HOSTS), "bad_packets.the_lost_end_of_a_burst_gets_a_nak");
}
