//! `run --pcap`: writing the packets that the run's processes copy to us.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use control::tap::Direction;
use tempfile::TempDir;

const MAGIC: u32 = 0xa1b2_c3d4;
const VERSION: [u16; 2] = [2, 4];
const LONGEST: usize = 1 << 16;
const LINKTYPE_RAW: u32 = 101;
/// A packet is recognised on arrival for at least so many later ones.
const REMEMBERED: usize = 1 << 16;

pub struct Capture {
    path: PathBuf,
    file: File,
    socket: UnixDatagram,
    folder: TempDir,
    writer: Option<JoinHandle<io::Result<()>>>,
}

impl Capture {
    pub fn create(path: PathBuf) -> Result<Self> {
        let version = VERSION.map(u16::to_ne_bytes).concat();
        let rest = [0, 0, LONGEST as u32, LINKTYPE_RAW].map(u32::to_ne_bytes).concat();
        let header = [&MAGIC.to_ne_bytes()[..], &version, &rest].concat();
        let file = File::create(&path).and_then(|mut file| file.write_all(&header).map(|()| file));
        let file = file.with_context(|| cannot_write(&path))?;
        let folder = crate::scratch::folder()?;
        let socket = UnixDatagram::unbound()?;
        os::unix::in_folder(folder.path(), "s", |address| rustix::net::bind(&socket, address))
            .context("cannot make a socket for the capture")?;
        crate::scratch::open_to_run(&folder.path().join("s"))?;
        Ok(Self { path, file, socket, folder, writer: None })
    }

    pub fn address(&self) -> PathBuf {
        self.folder.path().join("s")
    }

    /// Call it once signals are blocked, which its thread inherits.
    pub fn start(&mut self) -> Result<()> {
        let (socket, file) = (self.socket.try_clone()?, self.file.try_clone()?);
        self.writer = Some(std::thread::spawn(move || {
            // The processes must not be left waiting for us.
            copy(&socket, file).inspect_err(|_| discard(&socket))
        }));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.socket.shutdown(Shutdown::Read)?;
        let written = self.writer.map(|writer| writer.join().expect("the writer has panicked"));
        written.unwrap_or(Ok(())).with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the capture {path:?}")
}

fn discard(socket: &UnixDatagram) {
    while socket.recv(&mut [0]).is_ok_and(|len| len > 0) {}
}

fn copy(socket: &UnixDatagram, mut file: File) -> io::Result<()> {
    let (mut buffer, mut sent) = (vec![0; LONGEST], Sent::default());
    loop {
        let len = socket.recv(&mut buffer)?;
        let Some((&direction, packet)) = buffer[..len].split_first() else { return Ok(()) };
        if direction == Direction::Sent as u8 {
            sent.add(packet);
        } else if sent.take(packet) {
            continue;
        }
        let (time, len) =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), packet.len() as u32);
        let header = [time.as_secs() as u32, time.subsec_micros(), len, len].map(u32::to_ne_bytes);
        file.write_all(&[header.as_flattened(), packet].concat())?;
    }
}

/// The run's own packets, so that one between two of its processes is written only once.
#[derive(Default)]
struct Sent {
    hasher: RandomState,
    /// The newer and the older.
    counts: [HashMap<u64, u32>; 2],
}

impl Sent {
    /// The ICRC stands for the addresses, without the fields that change on the way.
    fn key(&self, packet: &[u8]) -> u64 {
        let ip_len = if packet.first() == Some(&0x45) { 20 } else { 40 };
        self.hasher.hash_one(packet.get(ip_len..))
    }

    fn add(&mut self, packet: &[u8]) {
        if self.counts[0].len() == REMEMBERED {
            self.counts[1] = std::mem::take(&mut self.counts[0]);
        }
        *self.counts[0].entry(self.key(packet)).or_default() += 1;
    }

    fn take(&mut self, packet: &[u8]) -> bool {
        let key = self.key(packet);
        let mut counts = self.counts.iter_mut().filter_map(|counts| counts.get_mut(&key));
        counts.find(|count| **count > 0).map(|count| *count -= 1).is_some()
    }
}
