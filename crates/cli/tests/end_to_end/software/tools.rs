//! The tools that look at a cluster's devices: `ibstat`, iproute2's `rdma` and node_exporter.

use serde_json::{Value, json};

use crate::rig::{Finished, HOST, Host, Rig, Start, repository, tool};

/// Ten messages of 1,000 bytes each way, on one host.
const PING_PONG: &str = "ibv_rc_pingpong -g 1 -n 10 -s 1000 >/dev/null &
    until ibv_rc_pingpong -g 1 -n 10 -s 1000 localhost >/dev/null 2>&1; do :; done; wait $!";

#[track_caller]
fn script(rig: &Rig, script: &str) -> Finished {
    rig.run_script(&format!("set -e; {script}")).finish().success()
}

#[track_caller]
fn rows(rig: &Rig, line: &str) -> Vec<Value> {
    serde_json::from_str(&script(rig, line).stdout).unwrap()
}

/// The rest of the first line of `text` that has `label`.
#[track_caller]
fn field<'a>(text: &'a str, label: &str) -> &'a str {
    text.lines().find_map(|line| line.split_once(label)).unwrap().1.trim()
}

#[test]
fn ibstat_agrees_with_verbs() {
    for (profile, layer) in [("roce", "Ethernet"), ("infiniband", "InfiniBand")] {
        let rig = Rig::new(HOST);
        let run = |line| rig.run_on(Host::Client, &format!("--profile {profile}"), line).finish();
        let verbs = run("ibv_devinfo -v").success().stdout;
        let lid = field(&verbs, "port_lid:");
        run("ibstat")
            .success()
            .prints("CA 'sv_eth0'")
            .prints(&format!("Node GUID: 0x{}\n", field(&verbs, "node_guid:").replace(':', "")))
            .prints(&format!("Capability mask: {}\n", field(&verbs, "port_cap_flags:")))
            .prints(&format!("Base lid: {lid}\n"))
            .prints("State: Active\n\t\tPhysical state: LinkUp\n\t\tRate: 100\n")
            .prints(&format!("Link layer: {layer}\n"));
        run("ibstatus").success().prints("4: ACTIVE").prints(layer);
        let link = run("rdma link").success().stdout;
        assert_eq!(link.contains(&format!(" lid {lid} sm_lid 1 ")), profile == "infiniband");
    }
    script(&Rig::new(HOST), "softverbs fault port-down; ibstat sv_eth0 1").prints("State: Down");
}

#[test]
fn scripts_pair_devices_with_interfaces_and_list_gids() {
    let text = r#"for device in $(ls /sys/class/infiniband); do
        card=/sys/class/infiniband/$device/device port=/sys/class/infiniband/$device/ports/1
        for net in /sys/class/net/*; do
            [ -f $net/device/resource ] || continue
            [ "$(cat $net/device/resource)" = "$(cat $card/resource)" ] || continue
            echo $device ${net##*/} $(ls $net/device/infiniband $card/net | grep -v /)
        done
        for index in $(ls $port/gids | sort -n); do
            gid=$(cat $port/gids/$index)
            [ $gid != 0000:0000:0000:0000:0000:0000:0000:0000 ] || continue
            echo $index ${gid#*:*:*:*:*:} $(cat $port/gid_attrs/*/$index)
        done
    done"#;
    let ended = Rig::new(HOST).cluster("--nodes 1 --nics 2", text).finish().success();
    assert_eq!(
        ended.stdout,
        "sv_eth0 eth0 eth0 sv_eth0\n0 0aff:fe4d:0001 eth0 RoCE v2\n1 ffff:0a4d:0001 eth0 RoCE v2\n\
         sv_eth1 eth1 eth1 sv_eth1\n0 0aff:fe4d:0101 eth1 RoCE v2\n1 ffff:0a4d:0101 eth1 RoCE v2\n"
    );
}

#[test]
fn rdma_shows_devices_and_links() {
    let rig = Rig::new(HOST.with_options("--device a=eth0,b=lo"));
    let guid = script(&rig, "cat /sys/class/infiniband/b/node_guid").stdout;
    let (guid, version) = (guid.trim(), env!("CARGO_PKG_VERSION"));
    assert_eq!(
        rows(&rig, "rdma -j dev")[1],
        json!({
            "ifindex": 1, "ifname": "b", "node_type": "ca", "fw": version, "node_guid": guid,
            "sys_image_guid": guid,
        })
    );
    script(&rig, "rdma -d dev show a").prints("0: a: node_type ca").prints("RC_RNR_NAK_GEN");
    assert_eq!(rows(&rig, "rdma -j link"), rows(&rig, "softverbs link -j"));
    script(&rig, "softverbs fault port-down,device=a; rdma -d link")
        .prints("link a/1 state DOWN physical_state DISABLED netdev eth0 ")
        .prints("link b/1 state ACTIVE physical_state LINK_UP netdev lo netdev_index 1 ");
    assert_eq!(script(&rig, "softverbs fault remove; rdma link").stdout, "");
    script(&rig, "rdma system").prints("copy-on-fork on");
}

#[test]
fn rdma_lists_the_resources_of_all_processes() {
    let rig = Rig::new(HOST);
    let _with_srq = rig.serve("ibv_srq_pingpong -g 1 -q 3");
    let _listener = rig.serve("rping -s -a 10.99.0.1 -p 7000");
    // It waits for a message that its client never sends.
    let _server = rig.serve("rdma_server -p 7001");
    rig.compile_text("connects", CONNECTS, &["-lrdmacm"]);
    let mut client = rig.run("connects").start();
    client.wait_for_output("connected");

    // Both ends have a synchronous id, which still holds the event of its last call.
    assert!(!script(&rig, "softverbs why").prints("(connects)").stdout.contains("unacknowledged"));

    let summary = &rows(&rig, "rdma -j resource")[0];
    for kind in ["qp", "cq", "mr", "pd", "cm_id", "srq", "ctx"] {
        let (theirs, ours) = (
            rows(&rig, &format!("rdma -d -j resource show {kind}")),
            rows(&rig, &format!("softverbs res {kind} -j")),
        );
        assert!(!theirs.is_empty(), "{kind}");
        assert_eq!((theirs.len(), &summary[kind]), (ours.len(), &json!(ours.len())), "{kind}");
        for (theirs, ours) in theirs.iter().zip(&ours) {
            let theirs = theirs.as_object().unwrap();
            assert!(theirs.len() >= 5, "{theirs:?}");
            // iproute2 6.1 prints an SRQ's QPs in place of its process's name.
            for (key, value) in theirs.iter().filter(|it| (kind, &**it.0) != ("srq", "comm")) {
                assert_eq!(value, &ours[key], "{key} of {ours}");
            }
        }
    }
    // Unless it is given a port, iproute2 lists each raw QP for port 0 as well.
    for (kind, filter) in [("qp", "link sv_eth0/1"), ("cq", ""), ("mr", "")] {
        let raw = rows(&rig, &format!("rdma -r -j resource show {kind} {filter}"));
        assert_eq!(json!(raw.len()), summary[kind], "{kind}");
    }
    script(&rig, "rdma resource show cm_id")
        .prints("state LISTEN ps TCP")
        .prints("comm rping src-addr 10.99.0.1:7000 dst-addr 0.0.0.0:0")
        .prints("qp-type RC state CONNECT");
    let qp = &rows(&rig, "rdma -j resource show qp")[1];
    let by_number = format!("rdma -j resource show qp link sv_eth0/1 lqpn {}", qp["lqpn"]);
    assert_eq!(rows(&rig, &by_number), std::slice::from_ref(qp));
    let absent = script(&rig, "rdma resource show pd dev sv_eth0 pdn 77");
    assert_eq!(absent.stdout + &absent.stderr, "");
}

const CONNECTS: &str = r#"
    #include <rdma/rdma_cma.h>
    #include <stdio.h>
    #include <unistd.h>
    int main(void) {
        struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *peer;
        struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1}};
        struct rdma_cm_id *id;
        if (rdma_getaddrinfo("10.99.0.1", "7001", &hints, &peer) ||
            rdma_create_ep(&id, peer, NULL, &qp) || rdma_connect(id, NULL))
            return 1;
        fputs("connected", stderr);
        return pause();
    }"#;

#[test]
fn a_dump_may_be_longer_than_a_sockets_buffer() {
    let (rig, text) = (
        Rig::new(HOST),
        r#"
        #include <infiniband/verbs.h>
        #include <stdlib.h>
        int main(void) {
            struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
            static char byte;
            for (int made = 0; made < 20000; made++)
                ibv_reg_mr(pd, &byte, 1, 0);
            return system("rdma resource show mr | grep -c 'mrlen 1 '");
        }"#,
    );
    rig.compile_text("many-regions", text, &["-libverbs"]);
    assert_eq!(rig.run("many-regions").finish().success().stdout, "20000\n");
}

#[test]
fn rdma_shows_statistics() {
    let rig = Rig::new(HOST);
    let counted = rows(&rig, &format!("{PING_PONG}; rdma -j statistic"));
    assert_eq!(
        (&counted[0]["rdma_sends"], &counted[0]["recv_bytes"]),
        (&json!(20), &json!(20_000))
    );
    script(&rig, "rdma statistic show link sv_eth0/1; rdma statistic qp; rdma statistic qp mode")
        .prints("link sv_eth0/1 rdma_sends ")
        .prints("auto off");
}

#[test]
fn an_added_link_is_a_device_until_it_is_deleted_or_its_run_ends() {
    let rig = Rig::new(HOST);
    let names = "echo $(rdma link | cut -d' ' -f2) $(ls /sys/class/infiniband) \
                 $(softverbs run ibv_devinfo -l | grep -v HCA)";
    let ping_pong = PING_PONG.replace("-g 1", "-g 1 -d rxe0");
    let text = format!(
        "rdma link add rxe0 type rxe netdev eth0; {names}; {ping_pong}
         rdma link add siw0 type siw netdev lo; {names}
         rdma link delete rxe0; rdma link delete siw0; {names}
         rdma link add left type rxe netdev eth0"
    );
    assert_eq!(
        script(&rig, &text).stdout,
        "rxe0/1 rxe0 rxe0\nrxe0/1 siw0/1 rxe0 siw0 rxe0 siw0\nsv_eth0/1 sv_eth0 sv_eth0\n"
    );
    assert_eq!(script(&rig, names).stdout, "sv_eth0/1 sv_eth0 sv_eth0\n");
}

#[test]
fn rdma_is_told_why_a_change_is_refused() {
    let rig = Rig::new(HOST);
    let add = "rdma link add rxe0 type rxe netdev eth0";
    for (text, reason) in [
        (&*format!("{add} && {add}"), "there is already a device named rxe0"),
        ("rdma link add rxe0 type rxe netdev eth9", "interface eth9, which does not exist"),
        ("rdma link add rxe0 type mlx netdev eth0", "the types are: rxe, siw"),
        ("rdma link add ../up type rxe netdev eth0", "a name is 1 to 63 letters"),
        ("rdma link delete sv_eth0", "`softverbs fault remove,device=sv_eth0` takes it away"),
        ("rdma dev set sv_eth0 name other", "only showing"),
    ] {
        assert!(!rig.run_script(text).finish().complains(reason).status.success(), "{text}");
    }
    let outside_a_run = |options| {
        rig.command("sh -c").arg(format!("eval \"$(softverbs env {options})\"; {add}")).finish()
    };
    assert!(!outside_a_run("").complains("softverbs env --device rxe0=eth0").status.success());
    outside_a_run("--device rxe0=eth0").success();
}

#[test]
fn bad_netlink_requests_get_errors() {
    let rig = Rig::new(HOST);
    rig.install(repository().join("tests/programs/netlink_requests.py"));
    rig.run("python3 netlink_requests.py").finish().success().prints("all as expected");
}

#[test]
fn node_exporter_sees_a_nodes_traffic_and_faults() {
    let exporter = tool("prometheus-node-exporter/usr/bin/prometheus-node-exporter");
    let text = format!(
        r#"softverbs on node2 {exporter} --collector.disable-defaults --collector.infiniband \
            --web.listen-address=10.77.0.2:9100 2>/dev/null &
        scrape() {{
            bash -c 'exec 3<>/dev/tcp/node2/9100; printf "GET /metrics HTTP/1.0\n\n" >&3; cat <&3' |
                grep -E '^node_(infiniband|scrape_collector_success)' | sed "s/^/$1 /" | grep .
        }}
        until scrape idle 2>/dev/null; do sleep 0.02; done
        ssh node2 '{PING_PONG}'; scrape used
        softverbs fault port-down,node=node2; scrape down"#
    );
    let port = r#"{device="sv_eth0",port="1"}"#;
    Rig::new(HOST)
        .cluster("--nodes 2", &text)
        .finish()
        .success()
        .prints("idle node_scrape_collector_success{collector=\"infiniband\"} 1\n")
        .prints(r#"idle node_infiniband_info{board_id="softverbs",device="sv_eth0","#)
        .prints(&format!("idle node_infiniband_port_data_transmitted_bytes_total{port} 0\n"))
        .prints(&format!("used node_infiniband_port_data_transmitted_bytes_total{port} 20000\n"))
        .prints(&format!("used node_infiniband_state_id{port} 4\n"))
        .prints(&format!("down node_infiniband_state_id{port} 1\n"));
}

#[test]
fn many_readers_at_once_all_get_a_nodes_present_state() {
    let text = r#"for state in down up down up; do
            softverbs fault port-$state
            seq 40 | env -u LD_PRELOAD xargs -P 8 -I {} cat /sys/class/infiniband/sv_eth0/ports/1/state |
                uniq -c | tr -s ' '
        done"#;
    let ended = Rig::new(HOST).cluster("--nodes 1", text).finish().success();
    assert_eq!(ended.stdout, " 40 1: DOWN\n 40 4: ACTIVE\n".repeat(2));
}

#[test]
fn a_nodes_real_files_follow_its_devices() {
    let text = "set -e; real() { env -u LD_PRELOAD sh -c \"cd /sys/class/infiniband; echo $1\"; }
        real '* $(cat sv_eth1/ports/1/gids/2)'
        softverbs fault gid-add=10.9.9.9,device=sv_eth1; real '$(cat sv_eth1/ports/1/gids/2)'
        softverbs fault remove,device=sv_eth0; real '*'
        softverbs fault clear; rdma link add rxe0 type rxe netdev eth1; real '* */device/net/*'
        ssh node2 rdma link add rxe9 type rxe netdev eth0
        softverbs fault crash,node=node2; softverbs fault start,node=node2
        ssh node2 env -u LD_PRELOAD ls /sys/class/infiniband
        realpath /sys/class/mem/null";
    assert_eq!(
        Rig::new(HOST).cluster("--nodes 2 --nics 2", text).finish().success().stdout,
        "sv_eth0 sv_eth1 0000:0000:0000:0000:0000:0000:0000:0000\n\
         0000:0000:0000:0000:0000:ffff:0a09:0909\nsv_eth1\nrxe0 rxe0/device/net/eth1\n\
         sv_eth0\nsv_eth1\n/sys/devices/virtual/mem/null\n"
    );
}
