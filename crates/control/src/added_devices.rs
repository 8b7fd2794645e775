//! The devices that `rdma link add` has made in a run.
//!
//! Each is a symbolic link from its name to its interface's, so that adding one is a single step
//! which fails if the name is taken.

use std::path::PathBuf;
use std::{fs, io};

use crate::{DeviceSpec, Settings};

pub struct AddedDevices {
    folder: PathBuf,
}

impl AddedDevices {
    /// `None` outside a run, where nothing would ever remove them.
    pub fn of(settings: &Settings) -> Option<Self> {
        settings.run.and(settings.sysfs.as_ref()).map(|it| Self { folder: it.join("added") })
    }

    pub fn add(&self, spec: &DeviceSpec) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        std::os::unix::fs::symlink(&spec.interface, self.folder.join(&spec.name))
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.folder.join(name))
    }

    /// By name.
    fn list(&self) -> Vec<DeviceSpec> {
        let spec = |entry: fs::DirEntry| {
            let interface = fs::read_link(entry.path()).ok()?;
            DeviceSpec::new(entry.file_name().to_str()?, interface.to_str()?).ok()
        };
        // The folder is missing until the first is added.
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut specs: Vec<_> = entries.filter_map(spec).collect();
        specs.sort_by(|one, other| one.name.cmp(&other.name));
        specs
    }
}

impl Settings {
    /// Each counts as one more `--device`, so together they replace the default devices.
    pub fn with_added_devices(mut self) -> Self {
        for spec in AddedDevices::of(&self).iter().flat_map(AddedDevices::list) {
            if self.devices.iter().all(|given| given.name != spec.name) {
                self.devices.push(spec);
            }
        }
        self
    }
}
