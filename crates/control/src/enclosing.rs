//! How a process finds the settings of the run that it is in, without its environment.
//!
//! A launcher may pass on `LD_PRELOAD` and little else, and `--strict` or `--local` must still
//! hold. So a run also keeps its variables in a memfd, which its descendants open through `/proc`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::MemfdFlags;
use rustix::process::Pid;

use crate::{Settings, status_of};

const NAME: &str = "softverbs-settings";
/// A run opens the file early, so an ancestor's later descriptors need no look.
const MOST_DESCRIPTORS: usize = 1024;

/// The settings of this process's run, which its descendants can find while this lives.
pub struct Published {
    _file: OwnedFd,
}

impl Published {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let mut bytes = Vec::new();
        for (name, value) in settings.to_env() {
            bytes.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
        }
        os::file_size::check(bytes.len() as u64)?;
        let mut file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?);
        file.write_all(&bytes)?;
        Ok(Self { _file: file.into() })
    }
}

/// `NAME=VALUE` entries, each ended by a zero.
pub(crate) fn lookup(variables: &[u8], name: &str) -> Option<OsString> {
    let mut entries = variables.split(|byte| *byte == 0);
    let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    Some(OsStr::from_bytes(value).into())
}

/// The variables of the nearest ancestor that is a run, for [`lookup`].
pub(crate) fn variables() -> Option<Vec<u8>> {
    ancestors().find_map(published_by)
}

/// The process of the outermost run that this one is in, as `/proc` numbers it.
pub fn outermost_run() -> Option<Pid> {
    Pid::from_raw(ancestors().filter(|pid| published_by(*pid).is_some()).last()? as i32)
}

fn ancestors() -> impl Iterator<Item = u32> {
    // `/proc` may belong to another pid namespace, where we have another number.
    let own = fs::read_link("/proc/self").ok().and_then(|it| it.to_str()?.parse().ok());
    let parent = |pid: &u32| status_of(*pid).map(|(_, parent)| parent).filter(|it| *it != 0);
    std::iter::successors(own.as_ref().and_then(parent), parent)
}

fn published_by(pid: u32) -> Option<Vec<u8>> {
    let wanted = format!("/memfd:{NAME} (deleted)");
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.take(MOST_DESCRIPTORS);
    let mut paths = descriptors.filter_map(|entry| Some(entry.ok()?.path()));
    let path = paths.find(|path| fs::read_link(path).is_ok_and(|it| it == Path::new(&wanted)))?;
    // Root can see another user's run, which must not choose the program that root starts.
    let is_ours = fs::metadata(&path).ok()?.uid() == rustix::process::geteuid().as_raw();
    is_ours.then(|| fs::read(path).ok())?
}
