//! Whether a program will get our libraries, and find in them what it needs.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use object::elf::{EM_AARCH64, EM_X86_64, PT_INTERP};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{Object, ObjectSymbol};
use rustix::fs::Mode;

use super::Finding;
use crate::libraries::{self, STUBS};
use crate::session::Session;

type Elf<'data> = ElfFile64<'data>;

/// Linux follows no longer chain of interpreters.
const MAX_INTERPRETERS: usize = 4;

pub fn examine(session: &Session, program: &OsStr) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let (mut path, mut content) = find(program)?;
    while let Some(interpreter) = interpreter_of(&content) {
        ensure!(
            findings.len() < MAX_INTERPRETERS,
            "{} has a loop of interpreters",
            program.display()
        );
        findings.push(Finding::Note(format!(
            "{} is a script for {interpreter}; what it starts or loads is not examined",
            path.display()
        )));
        (path, content) = find(interpreter.as_ref())?;
    }

    let name = path.display();
    let ours = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };
    let elf =
        Elf::parse(&*content).ok().filter(|elf| elf.elf_header().e_machine(elf.endian()) == ours);
    let elf = elf
        .with_context(|| format!("{name} is neither a script nor a program for this processor"))?;
    match obstacle(&path, &elf)? {
        Some(obstacle) => findings.push(Finding::Problem(format!("{name} {obstacle}"))),
        None => findings.extend(linkage(session, &path)?),
    }
    Ok(findings)
}

fn find(program: &OsStr) -> Result<(PathBuf, Vec<u8>)> {
    let path = which::which(program);
    let path =
        path.ok().with_context(|| format!("found no executable file {}", program.display()))?;
    let content = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path, content))
}

/// The program that a `#!` line names, looking through `env`.
fn interpreter_of(content: &[u8]) -> Option<String> {
    let line = content.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let first = words.next()?;
    let named = words.find(|word| !word.starts_with('-') && !word.contains('='));
    Some(named.filter(|_| Path::new(first).ends_with("env")).unwrap_or(first).to_owned())
}

/// Why preloading cannot reach the program, if it cannot.
fn obstacle(path: &Path, elf: &Elf<'_>) -> Result<Option<&'static str>> {
    let headers = elf.elf_program_headers();
    let has_loader = headers.iter().any(|header| header.p_type(elf.endian()) == PT_INTERP);
    Ok(if !has_loader && elf.import_libraries()?.next().is_none() {
        Some("is statically linked, so it loads no library; link it dynamically")
    } else if gains_privilege(path)? {
        Some(
            "is setuid, setgid or has file capabilities, so the loader ignores LD_PRELOAD; run a plain copy",
        )
    } else if contains_libibverbs(elf) {
        Some("has libibverbs linked into it; link it against libibverbs.so instead")
    } else {
        None
    })
}

fn gains_privilege(path: &Path) -> Result<bool> {
    let file = fs::metadata(path)?;
    let mode = Mode::from_bits_truncate(file.mode());
    let (user, group) = (rustix::process::getuid(), rustix::process::getgid());
    let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0u8; 0]).is_ok();
    Ok((mode.contains(Mode::SUID) && file.uid() != user.as_raw())
        || (mode.contains(Mode::SGID) && file.gid() != group.as_raw())
        || (has_capabilities && !user.is_root()))
}

/// A stripped program has no symbols to go by, but keeps the strings of device discovery.
fn contains_libibverbs(elf: &Elf<'_>) -> bool {
    let has = |text: &str| memmem::find(elf.data(), text.as_bytes()).is_some();
    !imports(elf).any(|name| name.starts_with("ibv_"))
        && has("class/infiniband_verbs\0")
        && has("RDMAV_FORK_SAFE\0")
        && !has("SOFTVERBS_INSTANCE")
}

fn imports<'data>(elf: &Elf<'data>) -> impl Iterator<Item = &'data str> {
    elf.dynamic_symbols().filter(ObjectSymbol::is_undefined).filter_map(|symbol| symbol.name().ok())
}

/// Has the real loader bind the program and its libraries to ours, without running any of them.
fn linkage(session: &Session, path: &Path) -> Result<Vec<Finding>> {
    let mut ldd = session.command("ldd")?;
    let output = ldd.env("LC_ALL", "C").arg("-r").arg(path).output().context("cannot run ldd")?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let name = path.display();

    let is_failure = |line: &&str| line.contains("not found") || line.contains("undefined symbol");
    let describe = |line: &str| {
        Finding::Problem(format!("{name} will not load: {}", line.trim().replace('\t', " ")))
    };
    let mut findings: Vec<_> = text.lines().filter(is_failure).map(describe).collect();
    if !findings.is_empty() {
        return Ok(findings);
    }
    ensure!(output.status.success(), "ldd cannot load {name}: {}", text.trim());

    let loaded =
        text.lines().filter_map(|line| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0));
    let calls = rdma_imports(loaded.map(Path::new).chain([path]))?;
    findings.push(if calls.is_empty() {
        Finding::Note(format!(
            "{name} links no RDMA call; if it loads the libraries by name, it gets ours"
        ))
    } else {
        Finding::Fine(format!("{name} loads, and its {} RDMA imports resolve to us", calls.len()))
    });
    let stubs: Vec<_> =
        calls.iter().map(String::as_str).filter(|call| STUBS.contains(call)).collect();
    if !stubs.is_empty() {
        findings.push(Finding::Note(format!(
            "these fail with EOPNOTSUPP if it calls them: {}",
            stubs.join(", ")
        )));
    }
    Ok(findings)
}

fn rdma_imports<'a>(files: impl Iterator<Item = &'a Path>) -> Result<BTreeSet<String>> {
    let is_rdma = |name: &&str| {
        ["ibv_", "_ibv_", "rdma_"].iter().any(|prefix| name.starts_with(prefix))
            || STUBS.contains(name)
    };
    let mut calls = BTreeSet::new();
    for file in files.filter(|file| !libraries::is_ours(file)) {
        let content = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        calls.extend(imports(&Elf::parse(&*content)?).filter(is_rdma).map(str::to_owned));
    }
    Ok(calls)
}
