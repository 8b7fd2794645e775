//! Builds the shared libraries that the command carries inside it.
//!
//! rustc cannot give a `cdylib`'s symbols versions, so a nested Cargo builds the `abi` crate as a
//! static library and the C compiler links that with our own version script.

mod exports;
mod link;
mod sources;

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::read::archive::ArchiveFile;

use crate::exports::Exports;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    let release = env::var("PROFILE")? == "release";
    watch_inputs(&workspace)?;

    let archive = build_archive(&workspace, &out, release)?;
    let tables = workspace.join("crates/abi/exports");
    let exports = Exports::load(&tables, &defined_symbols(&archive)?)?;
    let mut libraries = link::libraries(&out, &archive, &exports, release)?;
    libraries.push(link::preloaded_object(&out, &workspace)?);
    fs::write(out.join("embedded.rs"), embedding(&libraries)?)?;
    let stubs: Vec<_> = exports.public_stubs().collect();
    fs::write(out.join("stubs.rs"), format!("pub const STUBS: &[&str] = &{stubs:?};\n"))?;
    Ok(())
}

fn watch_inputs(workspace: &Path) -> Result<()> {
    let mut inputs = vec![workspace.join("Cargo.toml"), workspace.join("Cargo.lock")];
    for entry in fs::read_dir(workspace.join("crates"))? {
        inputs.push(entry?.path());
    }
    let is_outside = |input: &&PathBuf| ["cli", "sim", "fuzz"].iter().any(|it| input.ends_with(it));
    for input in inputs.iter().filter(|input| !is_outside(input)) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}

fn build_archive(workspace: &Path, out: &Path, release: bool) -> Result<PathBuf> {
    let target = env::var("TARGET")?;
    let (profile, folder) = if release { ("fast", "fast") } else { ("dev", "debug") };
    // Above OUT_DIR, which differs between `cargo clippy` and `cargo build`, so that they share it.
    let build_dir = out.ancestors().nth(3).context("OUT_DIR is too short")?.join("libraries");
    run(Command::new(env::var("CARGO")?)
        .current_dir(workspace)
        .args(["rustc", "--locked", "--package=softverbs-abi", "--lib", "--crate-type=staticlib"])
        .args(["--profile", profile, "--target", &target])
        // A panic must become an error for the caller, and a cancelled thread must unwind.
        .args(["--config", &format!("profile.{profile}.panic='unwind'")])
        .env("CARGO_TARGET_DIR", &build_dir)
        .env("CARGO_BUILD_BUILD_DIR", &build_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER"))?;
    Ok(build_dir.join(target).join(folder).join("libsoftverbs_abi.a"))
}

fn defined_symbols(archive: &Path) -> Result<BTreeSet<String>> {
    let bytes = fs::read(archive)?;
    let index = ArchiveFile::parse(&*bytes)?.symbols()?.context("the archive has no index")?;
    index.map(|symbol| Ok(String::from_utf8_lossy(symbol?.name()).into_owned())).collect()
}

/// The Rust source through which the command sees the libraries.
fn embedding(libraries: &[PathBuf]) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    let mut files = String::new();
    for path in libraries {
        hasher.write(&fs::read(path)?);
        let name = path.file_name().context("a library has no name")?;
        write!(files, "({name:?}, include_bytes!({path:?})),")?;
    }
    Ok(format!(
        "pub const FILES: &[(&str, &[u8])] = &[{files}];\n\
         pub const HASH: &str = \"{:016x}\";\n",
        hasher.finish()
    ))
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    // Cargo reads our standard output as instructions.
    let status = command.stdout(std::io::stderr()).status();
    let status = status.with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}
