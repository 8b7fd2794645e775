//! Several users on one host.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::Settings;

impl Settings {
    /// The shared folder, if root has started the run and this process has changed user since.
    pub fn as_other_user(&self) -> Option<&Path> {
        self.shared.as_deref().filter(|_| !geteuid().is_root())
    }

    /// Where this process keeps what stands for `/sys`. Another user cannot write to the run's.
    pub fn sysfs_folder(&self) -> io::Result<Option<PathBuf>> {
        let Some(shared) = self.as_other_user() else { return Ok(self.sysfs.clone()) };
        let user = geteuid().as_raw();
        let folder = shared.join(format!("user-{user}"));
        // It is made by whoever comes first, so the owner is what counts.
        let _ = DirBuilder::new().mode(0o700).create(&folder);
        if fs::symlink_metadata(&folder)?.uid() != user {
            return Err(io::Error::other(format!("another user has made {}", folder.display())));
        }
        Ok(Some(folder.join(self.node.map_or("sys".into(), |node| node.to_string()))))
    }

    /// The other users who have a broker in this network namespace.
    pub fn users_of_other_brokers(&self) -> BTreeSet<u32> {
        let own = if self.shared.is_some() { 0 } else { geteuid().as_raw() };
        let sockets = fs::read("/proc/net/unix").unwrap_or_default();
        let user = |line: &str| line.split_once(" @softverbs/")?.1.split_once('/')?.0.parse().ok();
        String::from_utf8_lossy(&sockets).lines().filter_map(user).filter(|it| *it != own).collect()
    }
}
