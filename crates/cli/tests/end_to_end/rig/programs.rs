//! Where the tests' programs come from.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use super::Start;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// Something that `scripts/test --install` has installed.
pub fn tool(path: &str) -> String {
    let path = format!("/var/tmp/softverbs-tools-{}/{path}", rustix::process::geteuid().as_raw());
    assert!(Path::new(&path).exists(), "{path} is missing: run scripts/test --install");
    path
}

/// The prefix of rdma-core 65, the newest release that we follow.
pub fn new_rdma_core() -> PathBuf {
    tool("rdma-core").into()
}

/// The folder of the packages: `PACKAGES`, or else what `scripts/package --quick` builds now.
pub fn packages() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        repository().join(std::env::var_os("PACKAGES").unwrap_or_else(|| {
            let build = Command::new(repository().join("scripts/package")).arg("--quick").start();
            build.finish_within(Duration::from_secs(1800)).success();
            "target/quick/dist".into()
        }))
    })
}

pub fn behaviour_suite() -> PathBuf {
    make("behaviour")
}

pub fn wire_cases() -> PathBuf {
    make("wire-cases")
}

pub fn abuse_cases() -> PathBuf {
    make("abuse-cases")
}

pub fn admin_cases() -> PathBuf {
    make("admin-cases")
}

/// Builds a program of `tests/behaviour`, unless it is up to date.
fn make(program: &str) -> PathBuf {
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("behaviour");
    let lock = File::create(out.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let mut make = Command::new("make");
    make.current_dir(repository().join("tests/behaviour"));
    make.args(["--jobs=2", &format!("OUT={}", out.display())]).finish().success();
    out.join(program)
}
