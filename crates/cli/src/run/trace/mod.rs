//! `run --trace`: turning the events that the run's processes have written into Chrome trace JSON.

mod chrome;
mod timeline;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use control::trace::{Event, MOST_BYTES};
use tempfile::TempDir;

use self::timeline::Timeline;

pub struct Trace {
    path: PathBuf,
    file: File,
    folder: TempDir,
}

impl Trace {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).with_context(|| cannot_write(&path))?;
        let trace = Self { path, file, folder: crate::scratch::folder()? };
        File::create(trace.events_path()).context("cannot make a file for the trace's events")?;
        crate::scratch::open_to_run(&trace.events_path())?;
        Ok(trace)
    }

    pub fn events_path(&self) -> PathBuf {
        self.folder.path().join("events")
    }

    pub fn finish(self) -> Result<()> {
        let bytes = fs::read(self.events_path()).context("cannot read the trace's events")?;
        let mut events: Vec<_> = Event::decode_all(&bytes).collect();
        events.sort_by_key(|event| event.time);
        let is_cut = bytes.len() as u64 >= MOST_BYTES;
        if is_cut {
            crate::complain(format_args!(
                "the trace is cut: it has only the first {} events",
                events.len()
            ));
        }
        let mut writer = BufWriter::new(&self.file);
        let written = chrome::write(&Timeline::of(&events), is_cut, &mut writer);
        written.and_then(|()| Ok(writer.flush()?)).with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the trace {path:?}")
}
