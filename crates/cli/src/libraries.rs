//! The shared libraries inside this executable, and putting them where a loader can find them.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;

mod embedded {
    include!(concat!(env!("OUT_DIR"), "/embedded.rs"));
    include!(concat!(env!("OUT_DIR"), "/stubs.rs"));
}

/// The public calls that only fail with EOPNOTSUPP.
pub use embedded::STUBS;

const FOLDER_PREFIX: &str = "softverbs-";
const TRUSTED_PLACE: &str = "SOFTVERBS_DIR";

pub struct Libraries {
    pub folder: PathBuf,
}

impl Libraries {
    /// Writes the libraries to the first place that can hold them, unless they are there already.
    /// Only the first call looks.
    pub fn unpack() -> Result<&'static Self> {
        static UNPACKED: OnceLock<Libraries> = OnceLock::new();
        match UNPACKED.get() {
            Some(libraries) => Ok(libraries),
            None => Self::unpack_anywhere().map(|it| UNPACKED.get_or_init(|| it)),
        }
    }

    fn unpack_anywhere() -> Result<Self> {
        if let Some(place) = named(TRUSTED_PLACE) {
            let folder = unpack_in(&place);
            return Ok(Self {
                folder: folder.with_context(|| format!("{TRUSTED_PLACE}={}", place.display()))?,
            });
        }
        let mut refusals = String::new();
        for place in places() {
            match check_ancestors(&place).and_then(|()| unpack_in(&place)) {
                Ok(folder) => return Ok(Self { folder }),
                Err(error) if is_too_large(&error) => {
                    return Err(error.context("cannot unpack the libraries"));
                }
                Err(error) => refusals += &format!("\n  {}: {error}", place.display()),
            }
        }
        bail!(
            "found no place for the libraries; set {TRUSTED_PLACE} to a folder that you can write, and trust{refusals}"
        )
    }

    pub fn users_folder(&self) -> &Path {
        self.folder.parent().expect("the user's folder holds the libraries'")
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        embedded::FILES.iter().map(|(name, _)| self.folder.join(name))
    }
}

/// Whether this or any other build of the command unpacked the library at `path`.
pub fn is_ours(path: &Path) -> bool {
    let user_folder = path.ancestors().nth(2).and_then(Path::file_name);
    user_folder.is_some_and(|name| name.as_bytes().starts_with(FOLDER_PREFIX.as_bytes()))
        && embedded::FILES.iter().any(|(name, _)| path.ends_with(name))
}

/// No other place would do any better.
fn is_too_large(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::FileTooLarge)
}

fn named(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from)
}

fn places() -> impl Iterator<Item = PathBuf> {
    let cache = named("XDG_CACHE_HOME");
    let home = named("HOME")
        .map(|home| if home.join(".cache").is_dir() { home.join(".cache") } else { home });
    let all = [named("TMPDIR"), Some("/tmp".into()), named("XDG_RUNTIME_DIR"), cache, home];
    let mut all: Vec<_> = all.into_iter().flatten().collect();
    // A process of root's run may change user, and must still reach the libraries.
    if rustix::process::geteuid().is_root() {
        let is_closed = |folder: &Path| fs::metadata(folder).is_ok_and(|it| it.mode() & 0o001 == 0);
        all.sort_by_key(|place| place.ancestors().any(is_closed));
    }
    all.into_iter()
}

/// Whoever can rename a folder above ours can put another in its place.
fn check_ancestors(place: &Path) -> Result<()> {
    const STICKY: u32 = 0o1000;

    // In a user namespace, the real root has another number.
    let trusted = [0, fs::metadata("/")?.uid(), rustix::process::geteuid().as_raw()];
    for folder in place.canonicalize()?.ancestors() {
        let found = fs::metadata(folder)?;
        ensure!(
            trusted.contains(&found.uid())
                && (found.mode() & 0o022 == 0 || found.mode() & STICKY != 0),
            "another user could replace what is in {}",
            folder.display()
        );
    }
    Ok(())
}

fn unpack_in(place: &Path) -> Result<PathBuf> {
    let place = place.canonicalize()?;
    let separates = |byte: &u8| b" :$".contains(byte);
    ensure!(
        !place.as_os_str().as_bytes().iter().any(separates),
        "LD_PRELOAD cannot hold a path with a space, a colon or a dollar sign"
    );
    let flags = rustix::fs::statvfs(&place)?.f_flag;
    ensure!(!flags.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");

    let user = rustix::process::geteuid().as_raw();
    let user_folder = place.join(format!("{FOLDER_PREFIX}{user}"));
    let folder = user_folder.join(embedded::HASH);
    make_private(&user_folder, user)?;
    make_private(&folder, user)?;
    for (name, content) in embedded::FILES {
        let path = folder.join(name);
        if !fs::metadata(&path).is_ok_and(|file| file.len() == content.len() as u64) {
            os::file_size::check(content.len() as u64)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(content)?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.persist(path)?;
        }
    }
    Ok(folder)
}

/// Whoever can write to the folder can run code as us, so one that exists must be ours alone.
/// Others can pass through root's, because a process of its run may change user.
fn make_private(folder: &Path, user: u32) -> Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        created => created?,
    }
    let found = fs::symlink_metadata(folder)?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o066 == 0,
        "{} is not a folder that only user {user} can use",
        folder.display()
    );
    let mode = if user == 0 { 0o711 } else { 0o700 };
    if found.mode() & 0o777 != mode {
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    Ok(())
}
