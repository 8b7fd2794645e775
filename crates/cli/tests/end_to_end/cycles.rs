//! Connections leave nothing behind, in either process or in the broker.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use crate::rig::{Host, Process, Rig, Start};

/// Enough for freed numbers to have rested and come round again.
const WARM_UP: u32 = 1100;
const CYCLES: u32 = 10_000;
/// A queue may have been longer once, and keeps its room. The least leak would take 32 bytes each
/// cycle, which is 80 times this.
const HEAP_SLACK: u64 = 4096;
/// The same for the broker, of which we see only whole pages.
const BROKER_SLACK: u64 = 16 * 4096;

/// Has both programs go through `count` cycles, and returns the bytes of heap that each then uses.
fn cycle(programs: &mut [Process; 2], count: u32) -> [u64; 2] {
    for program in &mut *programs {
        writeln!(program.child.stdin.as_ref().unwrap(), "{count}").unwrap();
    }
    programs.each_mut().map(|program| {
        program.wait_for_output(&format!("after {count}: "));
        program.stdout().split_whitespace().last().unwrap().parse().unwrap()
    })
}

/// The descriptors, threads and shared mappings of each process in the rig.
fn holdings(rig: &Rig) -> Vec<(String, [usize; 3])> {
    let count = |(pid, line)| {
        let entries = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        (line, [entries("fd"), entries("task"), maps.matches("s 0").count()])
    };
    rig.processes().into_iter().map(count).collect()
}

fn memory_of_brokers(rig: &Rig) -> u64 {
    let resident = |pid: &i32| {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        let kilobytes = rollup.split_whitespace().skip_while(|word| *word != "Anonymous:").nth(1);
        1024 * kilobytes.unwrap().parse::<u64>().unwrap()
    };
    let brokers = crate::broker::brokers(rig);
    assert!(!brokers.is_empty());
    brokers.iter().map(resident).sum()
}

fn ten_thousand_cycles(rig: &Rig) {
    rig.compile("cycles", &["-lrdmacm", "-libverbs"]);
    let mut programs = [(Host::Server, "server"), (Host::Client, "client")].map(|(host, role)| {
        let mut command = rig.run_on(host, "", &format!("cycles {role} {}", rig.setting.address));
        // The allocator counts what its threads have cached as in use.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        let mut program = command.start_with_input(Stdio::piped());
        program.wait_for_output("ready");
        program
    });
    let heaps_before = cycle(&mut programs, WARM_UP);
    let (held, brokers_before) = (holdings(rig), memory_of_brokers(rig));
    let heaps = cycle(&mut programs, CYCLES);

    assert_eq!(holdings(rig), held);
    let brokers = memory_of_brokers(rig);
    println!("heaps {heaps_before:?} -> {heaps:?}, brokers {brokers_before} -> {brokers}");
    assert!(heaps.iter().zip(heaps_before).all(|(now, before)| *now <= before + HEAP_SLACK));
    assert!(brokers <= brokers_before + BROKER_SLACK);
    programs.into_iter().for_each(|program| drop(program.finish().success()));
}

in_settings! {
    [host: HOST, two_hosts: TWO_HOSTS]
    ten_thousand_leave_nothing => ten_thousand_cycles;
}
