//! Several users in one run that root has started.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{HOST, Rig, Start, repository, wait_until};

const FUNCTIONS: &str = "
    as() { id=$1; shift; setpriv --reuid=$id --regid=$id --clear-groups \"$@\"; }
    listens() { until softverbs res cm_id | grep -q LISTEN; do sleep 0.02; done; }";

fn run_as_root(rig: &Rig, options: &str, script: &str) -> Command {
    assert!(rustix::process::geteuid().is_root(), "only root can be two users");
    let mut command = rig.privileged(&format!("softverbs run {options} -- sh -ec"));
    command.arg(format!("{FUNCTIONS}\n{script}"));
    command
}

#[test]
fn another_user_in_roots_run_talks_to_the_others() {
    let rig = Rig::new(HOST);
    let script = r#"
        for pair in "0 1001" "1001 0" "1001 1002" "1001 1001"; do
            set -- $pair
            as $1 rping -s -C 3 -V & listens; as $2 rping -c -a 10.99.0.1 -C 3 -V; wait $!
            for kind in rc ud; do
                as $1 ibv_${kind}_pingpong -g 1 -n 20 -c &
                until ss -Hltn sport 18515 | grep -q .; do sleep 0.02; done
                as $2 ibv_${kind}_pingpong -g 1 -n 20 -c localhost; wait $!
            done
        done
        as 1001 cat /sys/class/infiniband/sv_eth0/ports/1/state; as 1001 softverbs stat"#;
    let ended = run_as_root(&rig, "", script).finish().success();
    assert!(!ended.stderr.contains("softverbs:") && !ended.stderr.contains("ld.so"));
    ended.prints("4: ACTIVE").prints("rdma_recvs 368 ");
}

#[test]
fn another_user_is_audited_captured_and_traced_on_any_node() {
    let rig = Rig::new(HOST);
    rig.compile_file(&repository().join("examples/leaked-cq.c"), "leaked-cq", &["-libverbs"]);
    for script in ["as 1001 leaked-cq", "as 1001 softverbs run -- leaked-cq"] {
        run_as_root(&rig, "--strict", script).finish().exits_with(99).complains("leaked cq");
    }
    let script = "ssh node2 setpriv --reuid=1002 rping -s -C 3 & listens
                  as 1001 rping -c -a node2 -C 3; wait $!
                  as 1001 softverbs on node2 id -u || echo refused";
    let mut run = run_as_root(&rig, "--nodes 2 --trace trace --pcap packets", script);
    assert_eq!(run.finish().success().stdout, "refused\n");
    assert!(fs::read_to_string(rig.path("trace")).unwrap().contains("node2: rping"));
    assert!(fs::metadata(rig.path("packets")).unwrap().len() > 1000);
}

#[test]
fn another_user_gets_no_memory_of_root_and_sees_no_other_run() {
    let rig = Rig::new(HOST);
    let mut other_run = run_as_root(&rig, "", "rping -s -p 1 & listens; echo ready; wait").start();
    other_run.wait_for_output("ready");
    let script = r#"
        rping -s -p 2 & until softverbs res cm_id | grep -q ':2 '; do sleep 0.02; done
        roots=$!
        setpriv --reuid=1001 rping -c -a 10.99.0.1 -p 2 & theirs=$!
        until softverbs stat | grep -q 'rdma_recvs [1-9]'; do sleep 0.02; done
        mapped() { awk '/memfd:/ { print $5 }' /proc/$1/maps | sort -u; }
        mapped $roots >roots; mapped $theirs >theirs; test -s roots -a -s theirs
        echo "shared: $(comm -12 roots theirs | wc -l)"
        echo "seen: $(as 1001 softverbs res cm_id | wc -l)"
        as 1001 softverbs fault --all port-down; softverbs link
        kill $roots $theirs"#;
    let ended = run_as_root(&rig, "", script).finish().success();
    ended.prints("shared: 0\nseen: 1\n").prints("state DOWN");
    run_as_root(&rig, "", "rping -c -a 10.99.0.1 -p 1 -C 1").finish().success();
}

#[test]
fn another_user_outside_the_run_cannot_find_its_way_in_and_is_told_so() {
    let rig = Rig::new(HOST);
    let script = "rping -s & listens; echo $SOFTVERBS_SHARED; read -r _";
    let mut run = run_as_root(&rig, "--pcap packets", script).start_with_input(Stdio::piped());
    run.wait_for_output("softverbs-0/");
    let secret = run.stdout().trim().rsplit_once('/').unwrap().1.to_owned();
    let look = "ls softverbs-0; cat /proc/net/unix /proc/*/cmdline /proc/*/environ /proc/*/mounts";
    let seen =
        rig.command("sh -c").arg(look).finish().complains("'softverbs-0': Permission denied");
    // The capture's folder has a secret name too.
    let folders = rig.path("softverbs-0/").display().to_string();
    assert!(!seen.stdout.contains(&secret) && !seen.stdout.contains(&folders));
    let refused = rig.run("rping -c -a 10.99.0.1 -C 1").finish();
    refused.complains("user 0 has programs on softverbs here too");
}

#[test]
fn another_user_joins_groups_and_finds_nodes_whatever_roots_umask_and_tmpdir() {
    let rig = Rig::new(HOST);
    let inner = "setpriv --reuid=1001 stdbuf -oL mckey -m 239.77.0.1 -b node1 >joined &
                 until grep -qs joined joined; do sleep 0.02; done
                 ssh node2 setpriv --reuid=1002 mckey -m 239.77.0.1 -b node2 -s; wait $!; cat joined";
    let outer =
        r#"umask 077; mkdir private; TMPDIR=$PWD/private softverbs run --nodes 2 -- sh -ec "$0""#;
    let ended = rig.privileged("sh -ec").args([outer, inner]).finish().success();
    assert_eq!(ended.stdout.matches("data transfers complete").count(), 2);
}

#[test]
fn another_user_that_listened_as_root_outlives_the_broker() {
    const SERVER: &str = r#"
        #include <rdma/rdma_cma.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
            struct rdma_cm_id *id;
            struct sockaddr_in any = {AF_INET, htons(7174)};
            if (rdma_create_id(0, &id, 0, RDMA_PS_TCP) || rdma_bind_addr(id, (void *)&any) ||
                rdma_listen(id, 1) || setuid(1001))
                return 1;
            fputs("ready", stderr);
            getchar();
            return rdma_destroy_id(id);
        }"#;
    let rig = Rig::new(HOST);
    rig.compile_text("server", SERVER, &["-lrdmacm"]);
    let mut run = run_as_root(&rig, "--strict", "server").start_with_input(Stdio::piped());
    run.wait_for_output("ready");
    let (broker, _) = rig.processes().into_iter().find(|it| it.1.ends_with(" broker")).unwrap();
    kill_process(Pid::from_raw(broker).unwrap(), Signal::KILL).unwrap();
    run.wait_for_output("the broker was killed");
    let listed = || rig.privileged("softverbs res cm_id").finish().stdout;
    wait_until("the listener is back", || listed().contains("LISTEN"));
    run.finish().success();
}
