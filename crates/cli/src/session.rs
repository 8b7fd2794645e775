//! What a program needs in order to run on softverbs: libraries, an environment and a broker.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;

use anyhow::Result;
use control::{Client, Host, Published, RunId, RunMonitor, Settings};

use crate::libraries::{self, Libraries};

pub const NO_DEVICES: &str = "there are no devices, because no network interface has an address \
    (in a new network namespace, `ip link set lo up` gives loopback one)";

/// AddressSanitizer otherwise refuses to start behind any preloaded library.
const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// One run.
pub struct Session {
    pub settings: Settings,
    _monitor: Option<RunMonitor>,
    _published: Published,
}

impl Session {
    /// There is a broker for as long as this lives.
    pub fn start(settings: Settings) -> Result<Self> {
        let mut session = Self::without_broker(settings)?;
        session._monitor = Some(RunMonitor::hold(&session.settings)?);
        Ok(session)
    }

    pub fn without_broker(settings: Settings) -> Result<Self> {
        let run = RunId::random()?;
        let sysfs = Some(Libraries::unpack()?.users_folder().join(format!("sys-{run}")));
        let settings = Settings { run: Some(run), sysfs, ..settings };
        let _published = Published::new(&settings)?;
        Ok(Self { settings, _monitor: None, _published })
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        command(program, &self.settings)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // It exists only if a program has looked under `/sys`.
        let _ = self.settings.sysfs.as_ref().map(std::fs::remove_dir_all);
    }
}

/// It runs on softverbs with these `settings`, and inherits no others.
pub fn command(program: impl AsRef<OsStr>, settings: &Settings) -> Result<Command> {
    let mut command = Command::new(program);
    Settings::VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    command.envs(environment(settings)?);
    Ok(command)
}

pub fn host(settings: &Settings) -> Result<Host> {
    Ok(Client::connect(settings)?.host()?)
}

/// The variables to set. Applying them twice changes nothing.
pub fn environment(settings: &Settings) -> Result<Vec<(&'static str, OsString)>> {
    // The user's libraries stay first, so that they can wrap our functions.
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let theirs = preloads(&inherited).filter(|path| !libraries::is_ours(path));
    let preload = env::join_paths(theirs.chain(Libraries::unpack()?.paths()))?;

    let mut asan = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if !asan.to_string_lossy().contains("verify_asan_link_order") {
        asan.push(if asan.is_empty() { "" } else { ":" });
        asan.push(ASAN_OPTION);
    }

    let mut variables = vec![("LD_PRELOAD", preload), ("ASAN_OPTIONS", asan)];
    variables.extend(settings.to_env());
    Ok(variables)
}

/// The loader splits its list at both spaces and colons.
fn preloads(list: &OsStr) -> impl Iterator<Item = std::path::PathBuf> {
    use std::os::unix::ffi::OsStrExt;

    let entries = list.as_bytes().split(|byte| b" :".contains(byte));
    entries.filter(|entry| !entry.is_empty()).map(|entry| OsStr::from_bytes(entry).into())
}
