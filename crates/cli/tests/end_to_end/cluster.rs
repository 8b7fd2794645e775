//! `run --nodes`, `on`, and the cluster's `ssh`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{HOST, Host, Rig, Start, repository, wait_until};

/// A shell function that waits until `rping` listens, on any node.
const LISTENS: &str =
    "listens() { until softverbs res cm_id | grep -q LISTEN; do sleep 0.02; done; }";

#[test]
fn each_node_is_a_host_of_its_own_with_our_files_and_user() {
    let rig = Rig::new(HOST);
    let script = "for node in node1 node2; do
                      ssh $node 'echo $(hostname) $SOFTVERBS_NODE $(id -u) $(ls /sys/class/net) \
                          $(cat /sys/class/net/eth1/mtu) $(softverbs gids | grep -o 10.77.*.[12])'
                      softverbs on $node cat /proc/sys/kernel/random/boot_id >>ids
                      ssh $node 'echo $$' >>ids
                      softverbs on $node ibv_devices | grep -o '[0-9a-f]\\{16\\}' >>ids
                  done
                  getent hosts node2; grep CapEff /proc/self/status";
    let ended = rig.cluster("--nodes 2 --nics 2 --mtu 1500", script).finish().success();
    let user = rig.cluster("--nodes 1", "stat -c %u ids").finish().success().stdout;
    let user = user.trim();
    assert_ne!(user, "0");
    ended
        .prints(&format!("node1 node1 {user} eth0 eth1 lo 1500 10.77.0.1"))
        .prints(&format!("node2 node2 {user} eth0 eth1 lo 1500 10.77.0.2"))
        .prints("10.77.1.2")
        .prints("10.77.0.2       node2")
        .prints("CapEff:\t0000000000000000");
    let ids = fs::read_to_string(rig.path("ids")).unwrap();
    assert_eq!(ids.lines().collect::<std::collections::HashSet<_>>().len(), 8, "{ids}");
}

#[test]
fn the_real_network_is_out_of_reach_and_ports_are_private() {
    let rig = Rig::new(HOST);
    let _outside = rig.serve("ibv_rc_pingpong -g 1");
    rig.cluster("--nodes 1", "ibv_rc_pingpong -g 1 localhost").finish().exits_with(1);
    let pair = "ibv_rc_pingpong -g 1 -n 50 & until ibv_rc_pingpong -g 1 -n 50 node1; do :; done";
    let parallel = [(); 3].map(|()| rig.cluster("--nodes 1 --fault loss=1%", pair).start());
    parallel.into_iter().for_each(|it| drop(it.finish().success()));
}

#[test]
fn on_passes_streams_signals_and_the_exit_status() {
    let rig = Rig::new(HOST);
    let script = r#"echo in | softverbs on node2 sh -c 'cat; echo err >&2; exit 7'; echo "status $?"
        softverbs on node2 missing; echo "status $?"
        ssh -x -o BatchMode=yes me@node3 true; echo "status $?"
        mkfifo ready
        softverbs on node2 sh -c 'trap "exit 9" USR1; echo >ready; while sleep 0.01; do :; done' &
        cat ready; kill -USR1 $!; wait $!; echo "status $?"
        exec ssh node2 'kill -TERM $$'"#;
    let ended = rig.cluster("--nodes 2", script).finish();
    assert_eq!(ended.status.signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(ended.stdout, "in\nstatus 7\nstatus 127\nstatus 255\n\nstatus 9\n");
    ended.complains("err\n").complains(r#"no node "node3"; the nodes are node1 to node2"#);
}

#[test]
fn a_signal_that_ends_a_command_reaches_its_children_unless_it_is_ignored() {
    let rig = Rig::new(HOST);
    let script = r#"mkfifo ready ended; umask 027
        child='trap "echo child >ended; exit" TERM; echo >ready; while sleep 0.01; do :; done'
        softverbs on node2 sh -c 'sh -c "$0"; :' "$child" 2>/dev/null &
        cat ready; kill $!; cat ended
        nohup softverbs on node2 sh -c 'echo >ready; cat ended; umask' &
        cat ready; kill -HUP $!; sleep 0.1; echo survived >ended; wait $!"#;
    let ended = rig.cluster("--nodes 2", script).finish().success();
    assert_eq!(ended.stdout, "\nchild\n\nsurvived\n0027\n");
    let script = r#"sh -c 'trap "echo cleaned up; exit" TERM; sleep 100 & wait'; :"#;
    rig.cluster("--nodes 1 --timeout 2s", script).finish().exits_with(124).prints("cleaned up");
}

#[test]
fn the_runs_own_command_has_its_terminal() {
    let rig = Rig::new(HOST);
    // The interactive shell takes the foreground, which the outer one needs back for `stty`.
    let inside = "softverbs run --nodes 1 -- bash --norc -ic 'echo mine >/dev/tty; :'; stty sane";
    let mut script = rig.in_user_namespaces("script --quiet --return /dev/null --command");
    script.arg(inside).finish().success().prints("mine");
}

#[test]
fn a_peer_on_loopback_can_be_cut_off_while_it_is_connected() {
    for (options, fault) in [("", "partition"), ("--link udp", "loss=100%")] {
        let script = format!(
            "{LISTENS}; rping -s -a 127.0.0.2 & server=$!; listens; rping -c -I 127.0.0.3 -a 127.0.0.2 &
             count() {{ softverbs stat | grep -o 'rdma_recvs [0-9]*'; }}
             while [ \"$(count)\" = 'rdma_recvs 0' ]; do sleep 0.02; done
             softverbs fault {fault},peer=127.0.0.9
             before=$(count); while [ \"$(count)\" = \"$before\" ]; do sleep 0.02; done
             softverbs fault {fault},peer=127.0.0.3
             until [ \"$(count)\" = \"$before\" ]; do before=$(count); sleep 1; done
             kill -9 $server $!; :"
        );
        let rig = Rig::new(HOST);
        rig.run_on(Host::Client, options, "sh -c").arg(script).finish().success();
    }
}

#[test]
fn nothing_is_left_even_after_sigkill() {
    let rig = Rig::new(HOST);
    let ours = || {
        let folders = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
        let is_ours = |path: std::path::PathBuf| path.starts_with(rig.path(""));
        let uses_rig = |it: &std::path::PathBuf| {
            ["cwd", "exe"].iter().any(|link| fs::read_link(it.join(link)).is_ok_and(is_ours))
        };
        folders.filter(uses_rig).count()
    };
    let script = "ssh node2 'setsid rping -s &'; setsid sleep 100 & echo started; sleep 100";
    let mut run = rig.cluster("--nodes 3", script).start();
    run.wait_for_output("started");
    assert!(ours() > 9);
    run.signal(Signal::KILL);
    wait_until("the cluster has gone", || ours() == 0);
    let left = rig.privileged("sh -c 'ls -A softverbs-*/cluster'").finish().success();
    assert_eq!(left.stdout, "");
}

#[test]
fn sixty_four_nodes_reach_each_other() {
    let rig = Rig::new(HOST);
    // Each finds port 1 of each other closed, which takes more neighbours than ARP's table holds.
    let knock = "for n in $(seq 64); do (: </dev/tcp/node$n/1) 2>&1 | grep -m1 refused; done";
    let script = format!(
        "{LISTENS}; for n in $(seq 20); do softverbs on node$n bash -c '{knock}'; done | wc -l
         ssh node64 rping -s -C 3 -V & listens; ssh node33 rping -c -a node64 -C 3 -V"
    );
    rig.cluster("--nodes 64 --require-rdma", &script).finish().success().prints("1280\n");
}

#[test]
fn what_cannot_be_had_is_refused_before_the_command_starts() {
    let rig = Rig::new(HOST);
    for (options, code, cause) in [
        ("--nodes 129", 2, "1..=128"),
        ("--nodes 2 --nics 9", 2, "1..=8"),
        ("--nics 2", 2, "--nodes"),
        ("--nodes 2 --fault crash", 2, "takes a node"),
        ("--nodes 2 --fault partition,peer=node3", 125, "the nodes are node1 to node2"),
        ("--nodes 2 --nics 2 --fault remove,device=eth1", 125, "devices are: sv_eth0, sv_eth1"),
        ("--fault partition,node=node1", 125, "not a `run --nodes`"),
        (
            "--nodes 2 -- softverbs run --fault crash,node=node2",
            125,
            "only for a run that has --nodes",
        ),
        ("--nodes 2 -- softverbs run --strict -- softverbs on node2", 255, "only its own node"),
        ("--nodes 1 -- softverbs run --nodes 1", 125, "inside another"),
        ("--strict -- softverbs run --nodes 2", 125, "give --strict or --report to the run"),
    ] {
        let ended = rig.cluster(options, "echo ran").finish();
        assert_eq!(ended.exits_with(code).complains(cause).stdout, "");
    }
}

#[test]
fn gid_0_joins_nodes_until_a_partition_cuts_it() {
    let rig = Rig::new(HOST);
    let script = "ssh node2 ibv_rc_pingpong -g 0 -n 10 >/dev/null &
                  until ssh node2 ss -Hltn | grep -q 18515; do sleep 0.01; done
                  ibv_rc_pingpong -g 0 -n 10 node2";
    rig.cluster("--nodes 2", script).finish().success().prints("10 iters in");
    let mut cut = rig.cluster("--nodes 2 --fault partition,peer=node2", script);
    cut.finish().exits_with(1).complains("a partition was injected");
}

#[test]
fn a_strict_run_on_a_node_takes_the_clusters_faults() {
    let options = "--nodes 2 --fault partition,node=node1 -- softverbs run --strict";
    Rig::new(HOST).cluster(options, "echo ran").finish().success().prints("ran");
}

#[test]
fn without_namespaces_the_remedy_is_named() {
    let rig = Rig::new(HOST);
    rig.compile("withhold", &[]);
    let without = |line| rig.command(&format!("withhold namespaces softverbs {line}")).finish();
    without("run --nodes 2 -- true").exits_with(125).complains("allow them with: ");
    without("doctor").success().prints("note     clusters       --nodes needs namespaces");
    rig.in_user_namespaces("softverbs doctor").finish().prints("`run --nodes` works");
}

#[test]
fn findings_time_limits_and_sweeps_cover_every_node() {
    let rig = Rig::new(HOST);
    rig.compile_file(&repository().join("examples/leaked-cq.c"), "leaked-cq", &["-libverbs"]);
    let restarted = "softverbs fault crash,node=node2; softverbs fault start,node=node2";
    let script = format!("{restarted}; env -i \"$(which softverbs)\" on node2 ./leaked-cq");
    let ended = rig.cluster("--nodes 2 --strict --report -", &script).finish().exits_with(99);
    let finding: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!((&finding["node"], &finding["type"]), (&"node2".into(), &"cq".into()));

    let mut stuck = rig.cluster("--nodes 2 --timeout 2s", "ssh node2 rping -s");
    stuck.finish().exits_with(124).complains("(rping) on node2: cm_id 1 listens");

    let careless = "#include <infiniband/verbs.h>\nint main() { return !*ibv_get_device_list(0); }";
    rig.compile_text("careless", careless, &["-libverbs"]);
    let mut sweep =
        rig.in_user_namespaces("softverbs sweep --nodes 2 -- softverbs on node2 careless");
    sweep.finish().exits_with(99).prints("ibv_get_device_list=ENOMEM@1,node=node2: crash");
}

#[test]
fn captures_traces_and_inspection_show_each_node() {
    let rig = Rig::new(HOST);
    let script = format!(
        "{LISTENS}; ssh node2 rping -s -C 3 & listens; softverbs top; rping -c -a node2 -C 3
         wait; softverbs stat --json >counters"
    );
    let options = "--nodes 2 --pcap packets --trace trace --chaos --seed 1";
    rig.cluster(options, &script).finish().success().prints("node2:");
    let ports: Value = serde_json::from_slice(&fs::read(rig.path("counters")).unwrap()).unwrap();
    let seen = [0, 1].map(|at| (ports[at]["node"].as_str(), ports[at]["rdma_recvs"].as_u64()));
    assert_eq!(seen, [(Some("node1"), Some(6)), (Some("node2"), Some(6))]);
    let trace = fs::read_to_string(rig.path("trace")).unwrap();
    assert!(trace.contains("node1: rping") && trace.contains("node2: rping"));
    let sources = rig.privileged("tshark -r packets -T fields -e ip.src").finish().success();
    sources.prints("10.77.0.1").prints("10.77.0.2");
}

#[test]
fn why_names_the_far_end_and_a_crash_is_silent() {
    let rig = Rig::new(HOST);
    let script = format!(
        "{LISTENS}; ssh node2 rping -s & listens; rping -c -a node2 >client 2>&1 &
         until softverbs stat | grep -q 'node2.*rdma_recvs [1-9]'; do sleep 0.02; done
         softverbs fault crash,node=node2
         timeout 1 bash -c ': </dev/tcp/node2/1'; echo \"TCP $?\"
         softverbs res cm_id; softverbs fault start,node=node2
         ssh node2 ib_write_bw -D 60 >/dev/null & until ib_write_bw -D 60 -u 22 node2; do :; done >/dev/null &
         until softverbs stat | grep -q 'node1.*send_bytes [0-9]\\{{8\\}}'; do sleep 0.02; done
         softverbs fault partition,node=node2,peer=node1; softverbs why; softverbs fault clear
         softverbs fault port-down,node=node2; softverbs why
         softverbs fault crash,node=node2; softverbs why"
    );
    let ended = rig.cluster("--nodes 2", &script).finish().success().prints("TCP 124");
    ended
        .prints("state CONNECT")
        .prints("(ib_write_bw) on node2, is behind an injected partition")
        .prints("(ib_write_bw) on node2, has its port down")
        .prints("is on node2, which is down");
}

#[test]
fn a_fault_hits_only_the_node_device_or_peer_that_it_aims_at() {
    let rig = Rig::new(HOST);
    let paths = ["node2 sv_eth0", "node2 sv_eth1", "node3 sv_eth0"];
    let check = |fault: &str, expected: &str| {
        let script = format!(
            r#"try() {{
                   line="ib_write_bw -d $2 -s 8 -n 20 -u 17 -p $3"
                   ssh $1 $line >/dev/null 2>&1 &
                   until ssh $1 ss -Hltn sport $3 | grep -q .; do sleep 0.02; done
                   if $line $1 >/dev/null 2>&1; then echo works; else echo fails; fi >result$3
               }}
               softverbs fault {fault}
               try {} 2001 & try {} 2002 & try {} 2003 & wait; cat result*"#,
            paths[0], paths[1], paths[2]
        );
        let ended = rig.cluster("--nodes 3 --nics 2", &script).finish().success();
        assert_eq!(
            ended.stdout.split_whitespace().collect::<Vec<_>>().join(" "),
            expected,
            "{fault}"
        );
    };
    check("partition,node=node1,peer=node2", "fails fails works");
    check("'Partition, Device=SV_eth0, node=Node2,'", "fails works works");
    check("loss=100%,peer=10.77.1.2", "works fails works");
}

#[test]
fn a_device_or_a_peer_can_be_aimed_at_without_a_cluster() {
    let rig = Rig::new(HOST);
    let links = "softverbs fault port-down; softverbs fault port-up,device=b
                 softverbs fault remove,device=c; softverbs link";
    let mut run = rig.run_on(Host::Client, "--device a=eth0,b=lo,c=switch0", "sh -c");
    let ended = run.arg(links).finish().success();
    assert!(!ended.prints("a/1 state DOWN").prints("b/1 state ACTIVE").stdout.contains("c/1"));

    let script = format!(
        "{LISTENS}; rping -s -P -C 3 & listens; softverbs fault partition,peer=127.0.0.3
         try() {{ timeout $2 rping -c -I $1 -a 127.0.0.2 -C 3; echo \"$1: $?\"; }}
         try 127.0.0.4 60; try 127.0.0.3 2
         softverbs fault clear,peer=127.0.0.3; try 127.0.0.3 60; kill $!"
    );
    let ended = rig.run_script(&script).finish().success();
    assert_eq!(ended.stdout, "127.0.0.4: 0\n127.0.0.3: 124\n127.0.0.3: 0\n");
}

#[test]
fn the_replicated_log_survives_a_cut_link_and_a_crash() {
    let rig = Rig::new(HOST);
    for name in ["failover.sh", "replicated-log.c"] {
        rig.install(repository().join("examples/cluster").join(name));
    }
    let ended =
        rig.cluster("--nodes 3 --strict --require-rdma", "./failover.sh").finish().success();
    ended.prints("node2 has all 400 entries").prints("node3 has all 400 entries");
}
