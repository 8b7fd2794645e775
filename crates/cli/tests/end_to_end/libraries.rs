//! Our libraries beside the real ones, old and new: symbols, loading and stateless calls.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::rig::{HOST, Rig, Start, new_rdma_core, repository};

include!(concat!(env!("OUT_DIR"), "/stubs.rs"));

fn real_library_folders() -> [PathBuf; 2] {
    ["/usr/lib/x86_64-linux-gnu".into(), new_rdma_core().join("lib")]
}

/// Defined symbols as `name@@VERSION` or `name@VERSION`, and version nodes by their names.
fn exports(library: &Path) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    let table =
        nm.args(["--dynamic", "--defined-only", "--format=just-symbols"]).arg(library).finish();
    // Private symbols need no version, as long as the node exists.
    let plain = |symbol: &str| symbol.split("@@IBVERBS_PRIVATE").next().unwrap().to_owned();
    table.success().stdout.lines().map(plain).collect()
}

#[test]
fn exports_are_those_of_rdma_core() {
    let rig = Rig::new(HOST);
    let preload = rig.run("printenv LD_PRELOAD").finish().success().stdout;
    let core = Path::new(preload.split(':').next().unwrap());
    let ours = exports(core);

    let mut real = BTreeSet::new();
    for folder in real_library_folders() {
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            let theirs = exports(&folder.join(name));
            // The loader looks for a node in the file that a program names, and a symbol anywhere.
            let in_that_file = exports(&core.with_file_name(name));
            let is_node = |name: &&String| name.starts_with(char::is_uppercase);
            assert!(theirs.iter().filter(is_node).all(|node| in_that_file.contains(node)));
            real.extend(theirs);
        }
    }
    assert!(real.contains("ibv_open_device@@IBVERBS_1.1"));
    assert_eq!(real.difference(&ours).collect::<Vec<_>>(), [""; 0], "these are missing");

    let of_other_releases = ["IBVERBS_PRIVATE_", "verbs_register_driver_", "ibv_get_fw_ver"];
    let ours: BTreeSet<_> =
        ours.into_iter().filter(|it| !it.contains("SOFTVERBS_PRIVATE")).collect();
    let is_stray = |name: &&String| !of_other_releases.iter().any(|it| name.starts_with(it));
    assert_eq!(ours.difference(&real).filter(is_stray).collect::<Vec<_>>(), [""; 0], "these leak");
}

#[test]
fn vendor_libraries_load_beside_ours() {
    let rig = Rig::new(HOST);
    for folder in real_library_folders() {
        let vendors = ["libmlx5.so.1", "libmlx4.so.1", "libefa.so.1"].map(|name| folder.join(name));
        let line = r#"LD_BIND_NOW=1 LD_PRELOAD="$LD_PRELOAD:$*" ibv_devices"#;
        let mut command = rig.privileged("softverbs run -- sh -c");
        let finished = command.args([line, "sh"]).args(vendors).finish().success();
        assert_eq!(finished.prints("sv_eth0").stderr, "");
    }
}

#[test]
fn a_program_that_carries_its_own_rdma_core_gets_ours() {
    let rig = Rig::new(HOST);
    let mut command = rig.privileged("softverbs run --");
    command
        .arg(new_rdma_core().join("bin/ibv_devinfo"))
        .arg("-v")
        .finish()
        .success()
        .prints("sv_eth0");
}

#[test]
fn every_name_opens_the_same_library() {
    let rig = Rig::new(HOST);
    let program = r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            void *library = dlopen(argv[1], RTLD_NOW);
            Dl_info found;
            return !(library && dladdr(dlvsym(library, argv[2], argv[3]), &found) && puts(found.dli_fname));
        }"#;
    rig.compile_text("locate", program, &["-ldl"]);
    for suffix in ["so", "so.1"] {
        for line in [
            format!("locate libibverbs.{suffix} ibv_reg_mr_iova2 IBVERBS_1.8"),
            format!("locate librdmacm.{suffix} rdma_establish RDMACM_1.2"),
        ] {
            let path = rig.run(&line).finish().success().prints("/libibverbs.so.1").stdout;
            assert!(Path::new(&path).starts_with(rig.path("")), "{path}");
        }
    }
}

#[test]
fn names_and_rates_are_those_of_rdma_core() {
    let rig = Rig::new(HOST);
    let prefix = new_rdma_core().display().to_string();
    let options = [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ];
    rig.compile("print-names", &[&options[0], &options[1], &options[2], "-libverbs"]);
    let theirs = rig.privileged("print-names").finish().success().prints("remote access error");
    assert_eq!(rig.run("print-names").finish().success().stdout, theirs.stdout);
}

#[test]
fn the_manual_gives_each_calls_status() {
    let rig = Rig::new(HOST);
    let preload = rig.run("printenv LD_PRELOAD").finish().success().stdout;
    let exported = exports(Path::new(preload.split(':').next().unwrap()));
    let public = exported.iter().filter(|it| !it.contains("PRIVATE"));
    let (failing, working): (BTreeSet<_>, _) =
        public.filter_map(|it| Some(it.split_once("@@")?.0)).partition(|it| STUBS.contains(it));

    let page = std::fs::read_to_string(repository().join("docs/compatibility.md")).unwrap();
    let listed = |heading| {
        let section = page.split_once(heading).unwrap().1.split("\n#").next().unwrap();
        let rows = section.lines().filter(|line| line.starts_with('|'));
        rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect::<BTreeSet<_>>()
    };
    for (heading, calls) in
        [("### Calls that work", working), ("### Calls that are refused", failing)]
    {
        let wrong: Vec<_> = listed(heading).symmetric_difference(&calls).copied().collect();
        assert_eq!(wrong, [""; 0], "{heading}");
    }
}
