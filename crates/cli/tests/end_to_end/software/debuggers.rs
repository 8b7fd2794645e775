//! Programs under AddressSanitizer, gdb and valgrind.

use crate::rig::{HOST, LINK_UDP, Rig, Start, repository};

const RPING: &str = "rping -a 10.99.0.1 -C 3 -S 20000 -V";

#[test]
fn address_sanitizer_finds_nothing_in_a_transfer_and_its_fault_is_ours() {
    let rig = Rig::new(HOST);
    let source = repository().join("examples/unmapped-buffer.c");
    rig.compile_file(&source, "sanitized", &["-fsanitize=address", "-libverbs"]);
    let mut run = rig.run("sanitized");
    run.env("ASAN_OPTIONS", "detect_leaks=0").finish().success().complains("unmapped");

    rig.compile("cycles", &["-fsanitize=address", "-lrdmacm", "-libverbs"]);
    let line = |role| format!("sh -c 'echo 3 | cycles {role} 10.99.0.1'");
    let mut server = rig.run(&line("server")).start();
    server.wait_for_output("ready");
    rig.run(&line("client")).finish().success().prints("after 3");
    server.finish().success();
}

#[test]
fn a_breakpoint_does_not_break_the_connection() {
    let gdb = "gdb -nx -batch -return-child-result -ex 'set breakpoint pending on' \
               -ex 'tbreak ibv_ack_cq_events' -ex run -ex 'shell sleep 1' -ex continue --args";
    let client = Rig::new(HOST).pair(&format!("{RPING} -s"), &format!("{gdb} {RPING} -c -v"));
    client.prints("hit Temporary breakpoint 1").prints("rdma-ping-2:");
}

#[test]
fn valgrind_finds_nothing() {
    // rping frees its state without joining its CM thread, which may then read that once more.
    let rpings_race = "{\nrping\nMemcheck:Addr8\nobj:/usr/bin/rping\nfun:start_thread\n}\n";
    let valgrind = "valgrind -q --error-exitcode=66 --fair-sched=yes --suppressions=rping.supp";
    for rig in [HOST, LINK_UDP].map(Rig::new) {
        std::fs::write(rig.path("rping.supp"), rpings_race).unwrap();
        let [server, client] = ["-s", "-c -v"].map(|role| format!("{valgrind} {RPING} {role}"));
        rig.pair(&server, &client).prints("rdma-ping-2:");
    }
}
