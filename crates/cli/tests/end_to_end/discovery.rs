//! What programs find under `/sys` and `/dev`, and the profiles.

use crate::rig::{HOST, Host, Rig, Start, TWO_HOSTS};

fn output(rig: &Rig, script: &str) -> String {
    rig.run_script(&format!("set -e; {script}")).finish().success().stdout.replace('\n', " ")
}

#[test]
fn two_devices_on_one_interface_have_different_guids() {
    let rig = Rig::new(HOST.with_options("--device a=eth0,b=eth0"));
    let in_files = output(&rig, "cat /sys/class/infiniband/[ab]/node_guid | tr -d :");
    assert_eq!(output(&rig, "ibv_devices | grep -Eo '[0-9a-f]{16}'"), in_files);
    assert_ne!(in_files[..16], in_files[17..33]);
}

#[test]
fn devices_show_as_on_linux() {
    let rig = Rig::new(HOST);
    let device = "/sys/class/infiniband/sv_eth0";
    for (script, expected) in [
        ("ls /sys/class/infiniband".into(), "sv_eth0 "),
        ("echo /dev/infiniband/uverbs*".into(), "/dev/infiniband/uverbs0 "),
        ("stat -Lc %F /dev/infiniband/rdma_cm".into(), "character special file "),
        (format!("ls {device}/device/net"), "eth0 "),
        (format!("realpath {device}/../.."), "/sys/devices/softverbs/sv_eth0 "),
        (format!("cd {device}/ports/1; cat state link_layer"), "4: ACTIVE Ethernet "),
        (format!("cat {device}/ports/1/gids/1"), "0000:0000:0000:0000:0000:ffff:0a63:0001 "),
        (format!("cat {device}/ports/1/gid_attrs/*/1"), "eth0 RoCE v2 "),
        (format!("test ! -e {device}/absent -a ! -e /sys/class/infiniband/mlx5_0"), ""),
    ] {
        assert_eq!(output(&rig, &script), expected, "{script}");
    }
}

#[test]
fn other_paths_pass_untouched() {
    let rig = Rig::new(HOST);
    let script = "ls -l /sys/class/net/ /dev/null; umask 027; : >new-$$; stat -c %a new-$$; cat absent 2>&1 || :";
    let plain = rig.command("sh -c").arg(script).finish().success().stdout;
    assert_eq!(output(&rig, script), plain.replace('\n', " "));
}

#[test]
fn real_devices_are_hidden() {
    let script = "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_9
                  ls /sys/class/infiniband; softverbs run ls /sys/class/infiniband";
    let listing =
        Rig::new(HOST).privileged("unshare --mount sh -ec").arg(script).finish().success();
    assert_eq!(listing.stdout, "mlx5_9\nsv_eth0\n");
}

#[test]
fn the_files_follow_traffic_and_faults() {
    let rig = Rig::new(HOST);
    let server = rig.serve_on(Host::Server, "", "ibv_rc_pingpong -g 1 -n 10 -s 1000");
    let script = "port=/sys/class/infiniband/sv_eth0/ports/1
                  ibv_rc_pingpong -g 1 -n 10 -s 1000 localhost >/dev/null
                  until [ $(cat $port/hw_counters/rdma_sends) = 20 ]; do :; done
                  cp -r $port/counters copy; cat copy/port_xmit_data
                  (echo junk >$port/rate) 2>/dev/null && echo written
                  softverbs fault port-down; cat $port/state";
    assert_eq!(output(&rig, script), "5000 1: DOWN ");
    server.finish().success();
}

#[test]
fn mlx5_has_that_nics_names_and_gid_layout() {
    let rig = Rig::new(TWO_HOSTS.with_options("--profile MLX5"));
    let types =
        output(&rig, "cd /sys/class/infiniband/mlx5_0/ports/1; cat gids/3 gid_attrs/types/[23]");
    assert_eq!(types, "0000:0000:0000:0000:0000:ffff:0a63:0002 IB/RoCE v1 RoCE v2 ");
    rig.run("ibv_devinfo -d mlx5_0").finish().success().prints("0xffffff");
    let line = "ibv_rc_pingpong -d mlx5_0 -g 3 -n 10";
    rig.pair(line, &format!("{line} 10.99.0.1")).prints("10 iters");
    rig.pair("rping -s -C 3 -V", "rping -c -C 3 -V -v -a 10.99.0.1").prints("rdma-ping-2:");
}

#[test]
fn infiniband_needs_no_gid() {
    let rig = Rig::new(HOST.with_options("--profile infiniband"));
    rig.run("ibv_devinfo")
        .finish()
        .success()
        .prints("link_layer:\t\tInfiniBand")
        .prints("0xffffff");
    for program in ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"] {
        rig.pair(program, &format!("{program} localhost")).prints("1000 iters");
    }
    rig.pair("ib_write_bw -F -n 20", "ib_write_bw -F -n 20 localhost");
    rig.pair("rping -s -C 3 -V", "rping -c -C 3 -V -v -a 10.99.0.1").prints("rdma-ping-2:");
    let refused = rig.command("softverbs run --profile infiniband --link udp true").finish();
    refused.exits_with(125).complains("has no packets");
}
