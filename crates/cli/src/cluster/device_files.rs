//! The real files of a node's devices, for programs that the preloaded object cannot reach.
//!
//! The agent holds a lease on each counter and each state of a port. A program that opens one waits
//! while the agent brings all the files up to date, so none is stale and no timer is needed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use control::{Client, Scope, Settings};
use discovery::sysfs::{self, Entry};
use discovery::{Device, node_files};
use rustix::fs::Mode;

const DRAFT: &str = "draft";

pub struct DeviceFiles {
    root: PathBuf,
    /// By their paths from the root.
    written: BTreeMap<String, Entry>,
    leased: BTreeMap<String, File>,
}

impl DeviceFiles {
    pub fn new(root: PathBuf) -> Self {
        Self { root, written: BTreeMap::new(), leased: BTreeMap::new() }
    }

    pub fn are_written(&self) -> bool {
        !self.written.is_empty()
    }

    /// Whatever it returns, those who were waiting to open a file go on.
    pub fn refresh(&mut self, settings: &Settings) -> Result<()> {
        let mut opened: BTreeMap<_, _> =
            self.leased.extract_if(.., |_, file| !os::lease::is_held(file)).collect();
        let wanted = entries(settings)?;
        // A failure may have left one.
        let _ = fs::remove_file(self.root.join(DRAFT));
        // Each command has left its own, and sets it again.
        rustix::process::umask(Mode::from_raw_mode(0o022));
        for (path, _) in self.written.extract_if(.., |path, _| !wanted.contains_key(path)) {
            self.leased.remove(&path);
            fs::remove_file(self.root.join(path))?;
        }
        let mut last_gid: Option<(&String, &Entry)> = None;
        // Backwards, so that a device's files come before its link in `class`.
        for (path, entry) in wanted.iter().rev() {
            let (before, is_gid) = (self.written.get(path), path.contains("/gids/"));
            if before == Some(entry) && (self.leased.contains_key(path) || !is_leased(path)) {
                continue;
            }
            match last_gid {
                // Half of all files are empty GIDs, and a hard link is far quicker to make.
                Some((like, same)) if is_gid && before.is_none() && same == entry => {
                    fs::hard_link(self.root.join(like), self.root.join(path))?
                }
                _ => {
                    let old = opened.remove(path).or_else(|| self.leased.remove(path));
                    self.write(path, entry, old)?
                }
            }
            last_gid = is_gid.then_some((path, entry));
            self.written.insert(path.clone(), entry.clone());
        }
        Ok(())
    }

    /// A file that somebody has open cannot be leased again, so each is replaced by a new one.
    /// Whoever is opening the `old` one gets the new text there.
    fn write(&mut self, path: &str, entry: &Entry, old: Option<File>) -> io::Result<()> {
        let (place, draft) = (self.root.join(path), self.root.join(DRAFT));
        let folder = place.parent().unwrap_or(&self.root);
        match entry {
            Entry::Folder => return fs::create_dir_all(place),
            // Our folders of `class` are mounted apart from the rest, which `..` would not reach.
            Entry::Link(target) => symlink(folder.join(target), &draft)?,
            Entry::File(text) => {
                let file = File::options().write(true).create_new(true).mode(0o444).open(&draft)?;
                let line = format!("{text}\n");
                old.iter().try_for_each(|old| old.set_len(0))?;
                [&file]
                    .into_iter()
                    .chain(&old)
                    .try_for_each(|it| it.write_all_at(line.as_bytes(), 0))?;
                // Where leases are turned off, the file stays as the last refresh has left it.
                if is_leased(path) && os::lease::take(&file).is_ok() {
                    self.leased.insert(path.to_owned(), file);
                }
            }
        }
        fs::rename(&draft, &place)
            .or_else(|_| fs::create_dir_all(folder).and_then(|()| fs::rename(&draft, &place)))
    }
}

fn entries(settings: &Settings) -> Result<BTreeMap<String, Entry>> {
    let settings = &settings.clone().with_added_devices();
    let client = Client::connect(settings)?;
    let entries =
        sysfs::entries(&Device::of_run(&client, settings)?, &client.counters(Scope::All)?);
    let refresh = (node_files::REFRESH.to_owned(), Entry::File(String::new()));
    Ok(entries.into_iter().chain([refresh]).collect())
}

fn is_leased(path: &str) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
    [node_files::REFRESH, "state", "phys_state"].contains(&name)
        || sysfs::holds_counters(Path::new(folder))
}
