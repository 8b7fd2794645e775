//! Links one core, which holds all the code, and an empty alias for each other name that programs
//! load. The aliases depend on the core, so a process has one copy of our state whatever it loads.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::exports::Exports;
use crate::{run, sources};

const CORE: &str = "libibverbs.so.1";

/// Each alias's name, and the prefix of its version nodes.
const ALIASES: [(&str, &str); 3] =
    [("librdmacm.so.1", "RDMACM"), ("libibverbs.so", "IBVERBS"), ("librdmacm.so", "RDMACM")];

/// Returns the libraries' paths, the core's first.
pub fn libraries(
    out: &Path,
    archive: &Path,
    exports: &Exports,
    strip: bool,
) -> Result<Vec<PathBuf>> {
    fs::write(out.join("stubs.c"), sources::stubs(exports))?;
    let built = exports.symbols.iter().filter(|symbol| symbol.stub.is_none());
    run(shared_library(out, CORE, &sources::core_versions(exports))?
        .args(built.map(|symbol| format!("-Wl,--undefined={}", symbol.name)))
        .args(["-O2", "-fPIC", "stubs.c"])
        .arg(archive)
        .args(["-Wl,--gc-sections,-Bsymbolic,-z,defs,-z,relro,-z,now"])
        // Our thread and our signal handler outlive a `dlclose`.
        .arg("-Wl,-z,nodelete")
        // glibc takes the loader's lock to register a thread-local destructor, so our thread would
        // hang while a library's constructor waits for it. Without the call, Rust uses pthread keys.
        .arg("-Wl,--wrap=__cxa_thread_atexit_impl")
        .args(strip.then_some("-Wl,--strip-debug"))
        .args(["-Wl,--as-needed", "-lgcc_s", "-lutil", "-lrt", "-lpthread", "-lm", "-ldl"]))?;

    let mut paths = vec![out.join(CORE)];
    for (name, family) in ALIASES {
        run(shared_library(out, name, &sources::alias_versions(exports, family))?.args([
            "-nostdlib",
            "-Wl,--no-as-needed,-rpath,$ORIGIN",
            CORE,
        ]))?;
        paths.push(out.join(name));
    }
    Ok(paths)
}

/// It needs no other crate, and no `std`, so it takes a moment.
pub fn preloaded_object(out: &Path, workspace: &Path) -> Result<PathBuf> {
    const NAME: &str = "libsoftverbs-preload.so";

    run(Command::new(env::var("RUSTC")?)
        .current_dir(out)
        .args([
            "--edition=2024",
            "--crate-type=staticlib",
            "--crate-name=preload",
            "--cfg=standalone",
        ])
        .args(["-O", "-Clto", "-Ccodegen-units=1", "-Cpanic=abort", "-Cforce-unwind-tables"])
        .args(["--target", &env::var("TARGET")?])
        .arg(workspace.join("crates/preload/src/lib.rs")))?;
    // The loader lets a lookup without a version match an object's first version, so libc's comes
    // second. `mappings.rs` in that crate says why this matters, and why libc is not linked.
    let is_x86_64 = env::var("CARGO_CFG_TARGET_ARCH")? == "x86_64";
    let libcs = if is_x86_64 { "GLIBC_2.2.5" } else { "GLIBC_2.17" };
    let versions =
        format!("SOFTVERBS {{ local: softverbs_wrapper_*; rust_*; }};\n{libcs} {{ }};\n");
    run(shared_library(out, NAME, &versions)?.args([
        "-nostdlib",
        "-Wl,--gc-sections,--strip-debug,-z,relro,--undefined=softverbs_bind_wrappers",
        "libpreload.a",
        "-Wl,--no-as-needed,-rpath,$ORIGIN",
        CORE,
    ]))?;
    Ok(out.join(NAME))
}

fn shared_library(out: &Path, name: &str, versions: &str) -> Result<Command> {
    fs::write(out.join(format!("{name}.map")), versions)?;
    let mut cc = Command::new(env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into()));
    cc.current_dir(out).args(["-shared", "-o", name]);
    cc.arg(format!("-Wl,-soname,{name},--version-script,{name}.map,-z,noexecstack"));
    Ok(cc)
}
