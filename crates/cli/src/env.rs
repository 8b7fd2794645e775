//! `softverbs env`: the set-up of a run, as commands for a POSIX shell.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use control::Settings;

use crate::libraries::Libraries;
use crate::session;

pub fn print(settings: &Settings) -> Result<()> {
    if !settings.devices.is_empty() {
        session::host(settings)?.devices(settings)?;
    }
    let sysfs = Some(Libraries::unpack()?.users_folder().join("sys"));
    let variables = session::environment(&Settings { sysfs, ..settings.clone() })?;
    let mut script = Vec::new();
    for name in Settings::VARIABLES {
        if std::env::var_os(name).is_some() && variables.iter().all(|(set, _)| *set != name) {
            writeln!(script, "unset {name}")?;
        }
    }
    for (name, value) in variables {
        let value = shlex::bytes::try_quote(value.as_bytes())?;
        script.extend([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat());
    }
    Ok(io::stdout().write_all(&script)?)
}
