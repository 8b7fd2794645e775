//! `softverbs res`, `link`, `stat`, `why` and `top`, and `run --timeout`.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::control_plane::kill_brokers;
use crate::findings::{ODD_NAME, ODD_NAME_SHOWN};
use crate::life_cycle::Stuck;
use crate::rig::{HOST, Host, Rig, Start, wait_until};

fn text(rig: &Rig, words: &str) -> String {
    rig.command(&format!("softverbs {words}")).finish().success().stdout
}

fn rows(rig: &Rig, words: &str) -> Vec<Value> {
    serde_json::from_str(&text(rig, &format!("{words} --json"))).unwrap()
}

#[track_caller]
fn assert_has(row: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&row[key], value, "{key} of {row}");
    }
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    res_shows_queues_and_peers_even_when_stopped => |rig| {
        let stuck = Stuck::start(rig, rig.setting.options, "no-receive");
        let other = Stuck::start(rig, "", "idle");
        assert_has(&rows(rig, "res")[0], json!({"ifname": "sv_eth0", "pd": 2, "qp": 4, "mr": 0}));
        let qps = || {
            let mut qps = rows(rig, &format!("res QP --pid {}", stuck.pid));
            // They differ only in this, and in which comes first after the numbers wrap.
            qps.sort_by_key(|qp| qp["sq-depth"] == 0);
            <[Value; 2]>::try_from(qps).unwrap()
        };
        let [qp, peer] = qps();
        let via = if rig.setting.is_wire() { "udp" } else { "shm" };
        let lasting = json!({
            "ifindex": 0, "ifname": "sv_eth0", "port": 1, "type": "RC", "state": "RTS", "pdn": 1,
            "pid": stuck.pid, "comm": "stuck", "sq-size": 4, "peer": "10.99.0.1", "via": via,
        });
        assert_has(&qp, lasting.clone());
        assert_has(&qp, json!({"rqpn": peer["lqpn"], "sq-depth": 2, "rq-depth": 0}));
        // It was set to 0, and the second send may still be held back by the first.
        assert!(qp["sq-psn"] == 1 || qp["sq-psn"] == 2);
        assert_eq!(
            text(rig, &format!("res cq --pid {}", other.process.pid())),
            format!(
                "dev sv_eth0 cqn 1 cqe 15 users 4 adaptive-moderation off ctxn 1 pid {} \
                 comm stuck comp_channeln 1 waiting 0 armed false\n",
                other.pid
            )
        );

        stuck.stop();
        assert_has(&qps()[0], lasting);
        assert!(text(rig, "why").contains(&format!("pid {} (stuck): it is stopped", stuck.pid)));
        stuck.signal(Signal::CONT);
    };

    why_names_the_obstacle => |rig| {
        let ways = [
            ("no-receive", "the oldest wr_id 7 (SEND of 64 bytes): its peer, qp "),
            ("no-receive", "(stuck), has no receive posted\n"),
            ("peer-not-ready", "(stuck), is in INIT\n"),
            ("not-armed", "cq 1 has 2 completions waiting and is not armed"),
            ("not-armed", "cq 1 has 1 completion event unacknowledged"),
            ("unsignaled", "has all 4 send slots taken by unsignaled requests"),
            ("polls-unsignaled", "has finished 1 unsignaled send with no completion"),
            ("bad-key", "is in ERR"),
            ("destroys", "ctx 1 has 1 QP_LAST_WQE_REACHED event unacknowledged"),
            ("idle", "nothing looks stuck"),
        ];
        for cases in ways.chunk_by(|one, next| one.0 == next.0) {
            let stuck = Stuck::start(rig, rig.setting.options, cases[0].0);
            // An acknowledgement may still have been on its way when the program spoke.
            let mut looks = (0..3).map(|_| text(rig, &format!("why --pid {}", stuck.pid)));
            let why = looks.find(|why| !why.contains("are completing")).unwrap();
            assert!(cases.iter().all(|(_, cause)| why.contains(cause)), "{cases:?}");
            assert_eq!(why.contains("nothing looks stuck"), cases[0].0 == "idle");
        }
    };

    stat_counts_requests_and_errors => |rig| {
        let ways = ["unsignaled", "bad-key", "no-receive"];
        let [_sends, _fails, refused] = ways.map(|way| Stuck::start(rig, rig.setting.options, way));
        let expected = json!({"rdma_sends": 4, "send_bytes": 256, "rdma_recvs": 4, "cqe_error": 1});
        wait_until("all is counted", || rows(rig, "stat")[0]["rdma_sends"] == 4);
        assert_has(&rows(rig, "stat")[0], expected);
        let naks = || rows(rig, &format!("stat --pid {}", refused.pid))[0]["rcvd_rnr_err"].as_u64();
        wait_until("the send has been refused twice", || naks() > Some(1));

        // What destroyed QPs did still counts.
        let destroyer = Stuck::start(rig, rig.setting.options, "destroys");
        let counters = rows(rig, &format!("stat --pid {}", destroyer.pid));
        assert_has(&counters[0], json!({"cqe_flush_error": 1, "rdma_recvs": 0}));
    };

    stat_in_a_run_counts_that_run_however_its_processes_end => |rig| {
        let _other = Stuck::start(rig, rig.setting.options, "has-sent");
        let script = "stuck has-sent >/dev/null
                      softverbs run -- stuck has-sent >/dev/null
                      mkfifo input said
                      stuck has-sent <>input >said &
                      read -r _ <said; kill -KILL $!; wait
                      softverbs stat --json; softverbs stat --json --all";
        let printed = rig.run_script(script).finish().success().stdout;
        let [run, all] = [0, 1].map(|line| {
            serde_json::from_str::<Value>(printed.lines().nth(line).unwrap()).unwrap()
        });
        let (requests, bytes) = (3000, 3000 * 64);
        assert_has(&run[0], json!({"rdma_sends": requests, "send_bytes": bytes}));
        assert_has(&run[0], json!({"rdma_recvs": requests, "recv_bytes": bytes}));
        assert_has(&all[0], json!({"rdma_sends": 4000}));
    };
}

#[test]
fn a_runs_counters_outlive_the_broker() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    let script = "stuck has-sent </dev/null; softverbs res; echo ended; cat; softverbs stat";
    let mut run = rig.run_script(script).start_with_input(Stdio::piped());
    run.wait_for_output("ended");
    kill_brokers(&rig);
    let is_back = || rig.command(&format!("softverbs stat --pid {}", run.pid())).finish();
    wait_until("the run has a new broker", || is_back().status.success());
    run.finish().success().prints("rdma_sends 1000 ");
}

#[test]
fn require_rdma_fails_only_a_success_without_traffic() {
    let rig = Rig::new(HOST);
    let _other = Stuck::start(&rig, "", "has-sent");
    let run = |line| rig.run_on(Host::Client, "--require-rdma", line).finish();
    run("true").exits_with(99).complains("no process created a QP");
    run("stuck bad-key").exits_with(99).complains("none of their requests succeeded");
    assert_eq!(run("sh -c 'exit 3'").exits_with(3).stderr, "");
    assert_eq!(run("stuck has-sent").success().stderr, "");
    run("softverbs run -- stuck has-sent").success();
}

#[test]
fn why_names_both_ends_of_a_pending_connect() {
    let rig = Rig::new(HOST);
    rig.compile("never-accepts", &["-lrdmacm"]);
    let mut server = rig.run("never-accepts").start_with_input(Stdio::piped());
    server.wait_for_output("ready");
    let _client = rig.run("rping -c -a 10.99.0.1").start();
    wait_until("the request has come", || text(&rig, "why").contains("waits for rdma_accept"));
    let why = text(&rig, "why");
    assert!(why.contains("is connecting to 10.99.0.1:7174, which has neither accepted nor"));
    assert!(!why.contains("nothing looks stuck"));
}

#[test]
fn why_names_even_harmless_events_that_are_unread() {
    let rig = Rig::new(HOST);
    let _stuck = Stuck::start(&rig, "", "idle");
    for fault in ["gid-add=10.99.0.7", "port-down", "port-up"] {
        text(&rig, &format!("fault --all {fault}"));
    }
    let why = text(&rig, "why");
    for event in ["GID_CHANGE", "PORT_ERR", "PORT_ACTIVE"] {
        assert!(why.contains(&format!("ctx 1 has 1 {event} event that nobody has fetched")));
    }
}

#[test]
fn a_timeout_prints_its_diagnosis_last_and_no_leaks() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    let script = "trap \"echo farewell >&2\" TERM; mkfifo input; stuck no-receive <>input";
    let options = "--timeout 2 --strict --report report";
    let ended = rig.run_on(Host::Client, options, &format!("sh -c '{script}'")).finish();
    let said = ended.exits_with(124).complains("farewell").stderr;
    assert!(said.ends_with("has no receive posted\n") && !said.contains("leaked"));
    assert!(std::fs::read_to_string(rig.path("report")).unwrap().contains("leaked qp"));
}

#[test]
fn res_shows_the_connection_manager() {
    let rig = Rig::new(HOST);
    let devices = "SOFTVERBS_DEVICES=sv_eth0=eth0,sv_lo=lo";
    let server = rig.serve(&format!("env {devices} rping -s -p 7000"));
    assert!(text(&rig, "why").contains("listens on 0.0.0.0:7000"));
    let mut client = rig.run("rping -c -v -C 100000000 -p 7000 -a 10.99.0.1").start();
    client.wait_for_output("rdma-ping-1:");
    let of_server = |kind: &str| {
        let line = format!("env {devices} softverbs res {kind} --pid {} --json", server.pid());
        serde_json::from_str::<Vec<Value>>(&rig.command(&line).finish().success().stdout).unwrap()
    };
    let [first, second, connected] = of_server("cm-id").try_into().unwrap();
    assert_has(&first, json!({"ifname": "sv_eth0", "state": "LISTEN", "src-addr": "0.0.0.0:7000"}));
    assert_has(&second, json!({"ifname": "sv_lo", "cm-idn": first["cm-idn"], "ps": "TCP"}));
    let qpn = &of_server("qp")[0]["lqpn"];
    assert_has(&connected, json!({"state": "CONNECT", "lqpn": qpn, "src-addr": "10.99.0.1:7000"}));
    assert_has(&of_server("mr")[0], json!({"mrn": 1, "mrlen": 16}));
    rig.command("softverbs res queue").finish().exits_with(2).complains("ctx, pd, mr,");
}

#[test]
fn link_shows_ports_as_the_run_sees_them() {
    let rig = Rig::new(HOST);
    let port = json!({
        "ifindex": 0, "ifname": "sv_eth0", "port": 1, "state": "ACTIVE",
        "physical_state": "LINK_UP", "netdev": "eth0",
    });
    wait_until("the veth is up", || rows(&rig, "link")[0]["state"] == "ACTIVE");
    assert_has(&rows(&rig, "link")[0], port);
    let inside = rig.run_script("softverbs fault port-down && softverbs link").finish();
    inside.success().prints("link sv_eth0/1 state DOWN physical_state DISABLED netdev eth0\n");
}

#[test]
fn a_timeout_explains_and_then_ends_the_whole_run() {
    let rig = Rig::new(HOST);
    let bystander = Stuck::start(&rig, "", "peer-not-ready");
    // Only the orphan uses the libraries, and nobody heeds SIGTERM.
    let script = "exec 3<&0; trap \"\" TERM; (stuck no-receive <&3 &); sleep 1000; true";
    let mut command = rig.run_on(Host::Client, "--timeout 3", &format!("sh -c '{script}'"));
    let mut run = command.start_with_input(Stdio::piped());
    let _input = run.child.stdin.take();
    let ended = run.finish().exits_with(124).complains("timed out after 3s");
    assert!(!ended.complains("has no receive posted").stderr.contains("is in INIT"));
    let is_left = |line: &str| rig.processes().iter().any(|(_, it)| it == line);
    assert!(!is_left("sleep 1000") && !is_left("stuck no-receive"));
    bystander.process.finish().success();

    rig.run_on(Host::Client, "--timeout 1h", "sh -c 'exit 3'").finish().exits_with(3);
    rig.run_on(Host::Client, "--timeout soon", "true").finish().exits_with(2).complains("60s");
}

#[test]
fn top_fits_80_columns_and_scrolls_through_1000_qps() {
    let rig = Rig::new(HOST);
    let crowd = Stuck::start(&rig, "", "crowd");
    let view = text(&rig, "top --interval 300ms");
    let lines: Vec<_> = view.trim_end().lines().collect();
    assert_eq!((lines[0], lines.len()), ("processes: 1, QPs: 1000", 1003));
    assert!(lines.iter().all(|line| line.chars().count() <= 80));
    assert!(lines[2].starts_with(&format!("{} stuck ", crowd.pid)));
    assert_eq!(lines.iter().rposition(|line| line.ends_with('█')), Some(4));

    let mut script = rig.command("script -qec 'stty cols 80 rows 24; softverbs top' /dev/null");
    let mut top = script.start_with_input(Stdio::piped());
    for (shown, key) in [("rows 1-22 of 1001", " "), ("rows 23-44 of", "\x1b[F"), ("980-1001", "q")]
    {
        top.wait_for_output(shown);
        rustix::io::write(top.child.stdin.as_ref().unwrap(), key.as_bytes()).unwrap();
    }
    top.finish().success().prints("\x1b[?1049l");
}

#[test]
fn an_odd_process_name_stays_plain_text() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    std::fs::rename(rig.path("stuck"), rig.path(ODD_NAME)).unwrap();
    let mut odd = rig.run(&format!("'{ODD_NAME}' idle")).start_with_input(Stdio::piped());
    odd.wait_for_output("stuck ");
    assert_eq!(rows(&rig, "res pd")[0]["comm"], ODD_NAME);
    rig.privileged("ip address delete 10.99.0.1/24 dev eth0").finish().success();
    for words in ["res pd", "why", "gids", "top --interval 1ms"] {
        let shown = text(&rig, words);
        assert!(shown.contains(&ODD_NAME_SHOWN[..14]) && !shown.contains('\x1b'), "{words}");
    }
}

#[test]
fn filling_a_queue_prints_nothing() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    assert_eq!(rig.run("stuck fills-queue").finish().success().stderr, "");
}
