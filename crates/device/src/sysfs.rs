//! The folder that stands for `/sys/class/infiniband` and `/dev/infiniband`.
//!
//! Each state of the devices gets a tree of its own, named by its content, so that processes can
//! share trees and none sees one half written. Only counters are replaced, as they are opened.

use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, io};

use control::stats::Totals;
use control::{Client, Name, Scope, Settings};
use discovery::sysfs::{self, Entry};
use os::fork::PerProcess;

use crate::engine::{Attachment, Engine};
use crate::{Result, lock, objects};

/// For so long a program such as `ls`, which has no device open, is spared attaching again.
const FRESH: Duration = Duration::from_millis(100);

const INTERFACES: &str = "/sys/class/net/";

static LATEST: PerProcess<Mutex<Option<(Instant, PathBuf)>>> = PerProcess::new();

/// Whether this process has listed its devices, and found them all on loopback.
pub fn needs_loopback() -> bool {
    objects::has_listed_only_loopback()
}

/// Whether `path` is in an interface's folder, and is nothing that we add there. It is asked in
/// programs that never use RDMA, so it neither allocates nor attaches.
pub fn is_left_to_interface(path: &[u8]) -> bool {
    let Some(rest) = path.strip_prefix(INTERFACES.as_bytes()) else { return false };
    let mut names = rest.split(|byte| *byte == b'/').filter(|name| !name.is_empty()).skip(1);
    let is_added = |name| sysfs::OF_INTERFACE.iter().any(|it| it.as_bytes() == name);
    !(names.next() == Some(b"device") && names.next().is_some_and(is_added))
}

/// Where an absolute `path` under one of our prefixes really is. `None` if it is to stay.
pub fn locate(path: &[u8]) -> Result<Option<PathBuf>> {
    let settings = Settings::of_program()?;
    let Some(folder) = &settings.sysfs_folder()? else { return Ok(None) };
    let (root, path) = (current_tree(folder)?, Path::new(OsStr::from_bytes(&path[1..])));
    // An interface without a device of ours keeps its PCI resources.
    if path.ends_with("device/resource") && !root.join(path).exists() {
        return Ok(None);
    }
    let device = path.iter().nth(if path.starts_with(&INTERFACES[1..]) { 6 } else { 3 });
    if let Some(device) = device.and_then(OsStr::to_str)
        && path.ancestors().take(2).any(sysfs::holds_counters)
        && root.join(path).exists()
    {
        refresh_counters(&root, device, settings)?;
    }
    Ok(Some(root.join(path)))
}

fn current_tree(folder: &Path) -> Result<PathBuf> {
    if let Some(attached) = Attachment::current() {
        return tree_of(&attached.engine, folder);
    }
    let mut latest = lock(LATEST.get());
    if let Some((_, root)) = latest.as_ref().filter(|(when, _)| when.elapsed() < FRESH) {
        return Ok(root.clone());
    }
    let root = tree_of(&Attachment::acquire()?.engine, folder)?;
    *latest = Some((Instant::now(), root.clone()));
    Ok(root)
}

fn tree_of(engine: &Engine, folder: &Path) -> Result<PathBuf> {
    let devices = discovery::Device::list(&engine.services.host.get(), &engine.services.devices());
    let entries = sysfs::entries(&devices, &Totals::new());
    let name = BuildHasherDefault::<DefaultHasher>::new().hash_one(&entries);
    let root = folder.join(format!("{name:016x}"));
    if !root.exists() {
        // Its parent is the user's private folder, which only the command makes.
        fs::create_dir(folder).or_else(|error| folder.is_dir().then_some(()).ok_or(error))?;
        let draft = tempfile::tempdir_in(folder)?;
        entries.iter().try_for_each(|(path, entry)| write(&draft.path().join(path), entry))?;
        // Another process may have been quicker.
        fs::rename(&draft, &root).or_else(|error| root.exists().then_some(()).ok_or(error))?;
    }
    Ok(root)
}

fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    match entry {
        Entry::Folder => fs::create_dir_all(path),
        Entry::File(text) => fs::write(path, format!("{text}\n")),
        Entry::Link(target) => symlink(target, path),
    }
}

fn refresh_counters(root: &Path, device: &str, settings: &Settings) -> Result<()> {
    let totals = Client::connect(settings)?.counters(Scope::All)?;
    let totals = totals.get(&Name::from(device)).copied().unwrap_or_default();
    for (path, value) in sysfs::counters(&totals) {
        let draft = tempfile::NamedTempFile::new_in(root)?;
        fs::write(&draft, format!("{value}\n"))?;
        draft.persist(root.join(sysfs::port_folder(device)).join(path)).map_err(io::Error::from)?;
    }
    Ok(())
}
