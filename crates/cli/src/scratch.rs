//! Temporary folders beside the libraries, which a run's processes can reach whatever their user.
//!
//! Nobody else can list the folder above them, so a random name admits only those who are told it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use control::RunId;
use tempfile::TempDir;

use crate::libraries::Libraries;

/// One in which only we can make files.
pub fn folder() -> Result<TempDir> {
    folder_with(0o711)
}

/// One in which any user can make files.
pub fn shared_folder() -> Result<TempDir> {
    folder_with(0o1733)
}

fn folder_with(mode: u32) -> Result<TempDir> {
    let (name, above) = (RunId::random()?.to_string(), Libraries::unpack()?.users_folder());
    let folder = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir_in(above)?;
    fs::set_permissions(&folder, Permissions::from_mode(mode))?;
    Ok(folder)
}

/// Lets any user write to a file in such a folder.
pub fn open_to_run(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o666))
}
