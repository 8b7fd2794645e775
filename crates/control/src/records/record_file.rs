//! Writing records.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use os::fork::{Generation, Private};
use os::mapping::{Mapping, View};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;

use super::{DeviceKey, Label, ModuleKey, Record, cell, counter_cell};
use crate::Stamp;

/// The file grows by this many cells at a time. They take up memory only once they are used.
const CHUNK_CELLS: u32 = 4096;
const CHUNK_LEN: usize = CHUNK_CELLS as usize * cell::LEN;

/// As many frames, and as many bytes of a path, as fit a cell.
const FRAMES: usize = 10;
const PATH_PIECE: usize = 100;

/// One process's records, in a file that others can read.
pub struct RecordFile {
    file: Private<OwnedFd>,
    header: Arc<Mapping>,
    generation: Generation,
    cells: Mutex<Cells>,
}

#[derive(Default)]
struct Cells {
    chunks: Vec<Arc<Mapping>>,
    used: u32,
    free: Vec<u32>,
    devices: HashMap<String, DeviceKey>,
    modules: HashMap<PathBuf, ModuleKey>,
    /// The counter cells whose QPs have gone.
    idle_counter_cells: HashMap<DeviceKey, Vec<counter_cell::Words>>,
}

/// A record, for as long as this lives.
pub struct Entry {
    record_file: Arc<RecordFile>,
    place: Place,
}

struct Place {
    chunk: Arc<Mapping>,
    number: u32,
}

impl RecordFile {
    pub fn new() -> io::Result<Arc<Self>> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Private::new(rustix::fs::memfd_create(c"softverbs-records", flags)?);
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let header = Arc::new(Mapping::extend(&file, 0, CHUNK_LEN)?);
        let chunks = vec![header.clone()];
        let cells = Cells { chunks, used: 1, ..Cells::default() };
        Ok(Arc::new(Self { file, header, generation: Generation::current(), cells: cells.into() }))
    }

    pub fn add(self: &Arc<Self>, record: &Record) -> io::Result<Entry> {
        self.take_entry().inspect(|entry| entry.place.write(record))
    }

    /// A cell that still reads as free.
    pub(super) fn take_entry(self: &Arc<Self>) -> io::Result<Entry> {
        Ok(Entry { record_file: self.clone(), place: self.take_cell(&mut self.lock())? })
    }

    /// The key for a device's name, whose record lasts as long as the record file.
    pub fn device(&self, name: &str) -> io::Result<DeviceKey> {
        let mut cells = self.lock();
        if let Some(key) = cells.devices.get(name) {
            return Ok(*key);
        }
        let place = self.take_cell(&mut cells)?;
        place.write(&Record::Device(name.into()));
        cells.devices.insert(name.to_owned(), DeviceKey(place.number));
        Ok(DeviceKey(place.number))
    }

    /// An idle counter cell, or else a new one that `prepare` has been shown.
    pub(super) fn lend_counter_cell(
        &self,
        device: DeviceKey,
        prepare: impl FnOnce(&[AtomicU64]),
    ) -> io::Result<counter_cell::Words> {
        let mut cells = self.lock();
        if let Some(words) = cells.idle_counter_cells.entry(device).or_default().pop() {
            return Ok(words);
        }
        let place = self.take_cell(&mut cells)?;
        prepare(place.words());
        Ok(View::new(place.chunk, (place.number % CHUNK_CELLS) as usize * cell::WORDS))
    }

    pub(super) fn return_counter_cell(&self, device: DeviceKey, words: &counter_cell::Words) {
        if !self.generation.is_inherited()
            && let Some(idle) = self.lock().idle_counter_cells.get_mut(&device)
            // Without memory the cell is not used again, and its counts still stand.
            && idle.try_reserve(1).is_ok()
        {
            idle.push(words.clone());
        }
    }

    /// Records who is making the call that creates an object.
    pub fn trace(self: &Arc<Self>, label: Label) -> io::Result<Entry> {
        let frame = |(path, address)| Ok((self.module(path)?, u32::try_from(address).unwrap_or(0)));
        let stack = os::stack::Stack::of_this_thread();
        let frames = stack.callers().take(FRAMES).map(frame).collect::<io::Result<_>>()?;
        self.add(&Record::Trace(label, frames))
    }

    fn module(&self, path: PathBuf) -> io::Result<ModuleKey> {
        let mut cells = self.lock();
        if let Some(key) = cells.modules.get(&path) {
            return Ok(*key);
        }
        let mut rest = None;
        for piece in path.as_os_str().as_bytes().rchunks(PATH_PIECE) {
            let place = self.take_cell(&mut cells)?;
            place.write(&Record::Module(piece.into(), rest));
            rest = Some(ModuleKey(place.number));
        }
        Ok(*cells.modules.entry(path).or_insert(rest.ok_or(Errno::INVAL)?))
    }

    /// What the broker last [announced](announce). Whenever it announces another, it sees every
    /// record that was added before this call.
    pub fn announced(&self) -> Stamp {
        fence(SeqCst);
        Stamp(self.header.words()[cell::STAMP].load(Relaxed))
    }

    fn lock(&self) -> MutexGuard<'_, Cells> {
        self.cells.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_cell(&self, cells: &mut Cells) -> io::Result<Place> {
        let number = match cells.free.pop() {
            Some(number) => number,
            None if cells.used == cell::MAX_CELLS => return Err(Errno::NOMEM.into()),
            None => {
                // So that freeing a cell needs no memory.
                cells.free.try_reserve(cells.used as usize).map_err(|_| Errno::NOMEM)?;
                if cells.used.is_multiple_of(CHUNK_CELLS) {
                    let offset = (cells.chunks.len() * CHUNK_LEN) as u64;
                    cells.chunks.push(Mapping::extend(&self.file, offset, CHUNK_LEN)?.into());
                }
                cells.used += 1;
                self.header.words()[cell::USED].store(cells.used.into(), Relaxed);
                cells.used - 1
            }
        };
        Ok(Place { chunk: cells.chunks[(number / CHUNK_CELLS) as usize].clone(), number })
    }
}

impl AsFd for RecordFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Tells the process that writes `record_file` that GID tables with another stamp are out of date.
pub fn announce(record_file: impl AsFd, stamp: Stamp) -> io::Result<()> {
    rustix::io::pwrite(record_file, &stamp.0.to_ne_bytes(), 8 * cell::STAMP as u64)?;
    fence(SeqCst);
    Ok(())
}

impl Place {
    #[inline]
    fn words(&self) -> &[AtomicU64] {
        &self.chunk.words()[(self.number % CHUNK_CELLS) as usize * cell::WORDS..][..cell::WORDS]
    }

    /// The checksum goes last.
    fn write(&self, record: &Record) {
        for (word, value) in self.words().iter().zip(cell::encode(record)).rev() {
            word.store(value, Release);
        }
    }
}

impl Entry {
    #[inline]
    pub(super) fn words(&self) -> &[AtomicU64] {
        self.place.words()
    }

    /// The cell has the only copy of the record, which keeps each object small.
    pub fn amend(&mut self, change: impl FnOnce(&mut Record)) {
        let mut bytes = [0; cell::LEN];
        for (bytes, word) in bytes.as_chunks_mut().0.iter_mut().zip(self.words()) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        if let cell::Content::Whole(mut record) = cell::decode(&bytes) {
            change(&mut record);
            self.place.write(&record);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.record_file.generation.is_inherited() {
            self.place.words()[0].store(0, Release);
            self.record_file.lock().free.push(self.place.number);
        }
    }
}
