//! `run --chaos` and `sweep --chaos`, on the programs of `examples/chaos` and on stock clients.

use control::ChaosKind;

use crate::rig::{HOST, Host, Rig, Start, repository};

/// They have all three rates.
const SEEDS: [u64; 3] = [1, 2, 3];

pub fn install(rig: &Rig, name: &str, options: &[&str]) {
    let source = repository().join(format!("examples/chaos/{name}.c"));
    rig.compile_file(&source, name, &[options, &["-libverbs", "-lrdmacm"]].concat());
}

fn each_kind_fails_its_example_and_none_the_fixed_one(rig: &Rig) {
    let link = rig.setting.options;
    for name in ChaosKind::ALL.iter().map(|kind| kind.name()) {
        install(rig, name, &[]);
        let run = |options: String, line: &str| {
            rig.run_on(Host::Client, &format!("{link} {options}"), line).start()
        };
        let fixed = SEEDS
            .map(|seed| run(format!("--strict --chaos --seed {seed}"), &format!("{name} fixed")));
        for process in fixed {
            assert_eq!(process.finish().success().stderr, "");
        }
        let fails = |seed| {
            let ended = run(format!("--chaos={name} --seed {seed}"), name).finish();
            !ended.status.success() && ended.stderr.contains("not so: ")
        };
        assert!(SEEDS.into_iter().any(fails), "{name} has passed");
    }
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    examples => each_kind_fails_its_example_and_none_the_fixed_one;
}

#[test]
fn a_sweep_names_the_kind_and_the_rule_and_its_command_fails_again() {
    let rig = Rig::new(HOST);
    for kind in
        [ChaosKind::Poison, ChaosKind::SmallReceives, ChaosKind::QpnReuse, ChaosKind::ReadOrder]
    {
        let name = kind.name();
        install(&rig, name, &[]);
        let swept =
            rig.command(&format!("softverbs sweep --chaos -- {name}")).finish().exits_with(99);
        let swept = swept.prints(&format!("rule: {}: ", kind.rule().id())).prints(kind.usual_fix());
        let again = swept.stdout.split_once("to repeat it: ").unwrap().1.trim();
        assert_eq!(again, format!("softverbs run --chaos={name} --seed 1 -- {name}"));
        rig.command(again).finish().exits_with(1);
    }
    let sweep = |line| rig.command(&format!("softverbs sweep {line}")).finish();
    sweep("--chaos --seeds 2 -- poison fixed").success().prints("2 seeds passed");
    sweep("--chaos=no-poison --seeds 2 -- poison").success();
    sweep("--chaos -- false").exits_with(1).complains("must succeed without chaos");
    sweep("--chaos=lait -- true").exits_with(2).complains("late, poison");

    rig.compile_file(&repository().join("examples/reused-buffer.c"), "reused", &["-libverbs"]);
    sweep("--chaos -- reused")
        .exits_with(99)
        .prints("no chaos at all")
        .prints("rule: buffer-ownership");
}

/// The example's message overtakes `ESTABLISHED` with no chaos at all, if it is sent at once.
#[test]
fn a_sweep_names_the_rule_of_a_race_that_needs_no_chaos() {
    let rig = Rig::new(HOST);
    let source = std::fs::read_to_string(repository().join("examples/chaos/cm-timing.c")).unwrap();
    let hasty = source.replace("usleep(500);", "");
    assert_ne!(hasty, source);
    let headers = format!("-I{}/examples/chaos", repository().display());
    rig.compile_text("hasty", &hasty, &[&headers, "-libverbs", "-lrdmacm"]);
    let script = "for i in $(seq 20); do hasty || exit; done";
    rig.run_on(Host::Client, "--chaos=no-cm-timing", "sh -c").arg(script).finish().success();
    let mut sweep = rig.command("softverbs sweep --chaos=poison,cm-timing -- sh -c");
    sweep.arg(script).finish().exits_with(99).prints("rule: cm-order: ");
}

/// Seed 1 takes every opportunity, so its next pause could let the next message in.
#[test]
fn a_wake_up_stays_empty_at_the_full_rate() {
    let rig = Rig::new(HOST);
    install(&rig, "empty-wake-ups", &[]);
    let script = "for i in 1 2 3; do empty-wake-ups || exit; done";
    let mut run = rig.run_on(Host::Client, "--chaos=empty-wake-ups --seed 1", "sh -c");
    run.arg(script).finish().exits_with(1).complains("count > 0");
}

#[test]
fn a_run_prints_the_seed_that_it_has_taken() {
    let rig = Rig::new(HOST);
    let ended = rig.run_on(Host::Client, "--chaos", "printenv SOFTVERBS_SEED").finish().success();
    assert!(ended.stderr.ends_with(&format!("add --seed {}", ended.stdout)));
}

#[test]
fn stock_clients_pass_with_no_finding() {
    for options in [
        "--chaos --seed 1 --strict --ignore leak",
        "--chaos --seed 2 --strict --ignore leak --link udp",
    ] {
        let rig = Rig::new(HOST.with_options(options));
        rig.pair("rping -s -C 20 -V", "rping -c -C 20 -V -a 10.99.0.1");
        for line in [
            "ibv_rc_pingpong -g 1 -n 100",
            "ibv_srq_pingpong -g 1 -n 100",
            "ib_read_bw -F -n 100",
            "ib_write_lat -F -n 100",
        ] {
            rig.pair(line, &format!("{line} 10.99.0.1"));
        }
    }
}

#[test]
fn a_sweep_tries_later_seeds_before_it_blames_a_stall_or_several_kinds() {
    let rig = Rig::new(HOST);
    // The patterns stand for a program that lets one QP's request depend on another's.
    for with_first_seed in ["*stall*/1", "*pieces*qp-order*/1"] {
        let script = format!(
            "case $SOFTVERBS_CHAOS/$SOFTVERBS_SEED in {with_first_seed} | *qp-order*/3) exit 1; esac"
        );
        let mut sweep = rig.command("softverbs sweep --chaos=stall,pieces,qp-order -- sh -c");
        sweep.arg(script).finish().exits_with(99).prints("under --chaos=qp-order with seed 3");
    }
}

/// `deadline QPS WRITES TIMEOUT RETRIES SECONDS` says which of a SEND and some WRITEs takes that long.
const DEADLINE: &str = r#"
    #include "chaos.h"
    static double seconds;
    static void try(struct loopback *l, enum ibv_wr_opcode opcode, const char *name) {
        struct ibv_wc wc;
        start(l, opcode, 64);
        if (!completes_within(&l->client, seconds, &wc))
            puts(name), complete(&l->client);
    }
    int main(int argc, char **argv) {
        struct loopback l = open_loopback(IBV_QPT_RC);
        seconds = atof(argv[5]);
        for (int qps = 2; qps < atoi(argv[1]); qps++)
            make_end(l.pd, IBV_QPT_RC);
        l.client.attr.timeout = atoi(argv[3]);
        l.client.attr.retry_cnt = atoi(argv[4]);
        connect_end(&l.client);
        connect_end(&l.server);
        replace_buffer(&l.server, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        receive(&l.server, 64);
        try(&l, IBV_WR_SEND, "handshake");
        for (int i = 0; i < atoi(argv[2]); i++)
            try(&l, IBV_WR_RDMA_WRITE, i == 0 ? "first" : i < 10 ? "early" : "later");
    }"#;

#[test]
fn the_seed_and_the_qp_decide_which_request_stalls() {
    let rig = Rig::new(HOST);
    let headers = format!("-I{}/examples/chaos", repository().display());
    rig.compile_text("deadline", DEADLINE, &[&headers, "-libverbs"]);
    for (seed, arguments, stalled) in [
        (2, "2 1 14 7 0.45", "handshake\n"),
        (2, "3 1 14 7 0.45", "first\n"),
        (8, "3 1 14 3 0.95", "first\n"),
        (14, "3 1 14 7 0.45", "handshake\n"),
        (5, "3 20 14 7 0.45", "early\n"),
        (11, "3 20 14 7 0.95", "later\n"),
        (8, "2 1 0 7 0.95", "handshake\n"),
        (8, "2 1 20 0 0.95", "handshake\n"),
        (8, "2 1 14 0 0.95", ""),
    ] {
        let options = format!("--chaos=stall --seed {seed}");
        let ended = rig.run_on(Host::Client, &options, &format!("deadline {arguments}")).finish();
        assert_eq!(ended.success().stdout, stalled, "{arguments} with seed {seed}");
    }
}
