//! The layout of a record file: a header, then a record in each cell that is in use.
//!
//! A cell's first word is zero if it is free, [`COUNTERS`] or [`OWED_ACK`] if it has plain words, and otherwise a
//! checksum of the rest. So a reader needs no lock, and can tell a record that is being written
//! from a whole one.

use std::io;
use std::os::fd::AsFd;

use super::Record;

pub const LEN: usize = 128;
pub const WORDS: usize = LEN / 8;
/// More than all the objects that a process may have, and their GID references.
pub const MAX_CELLS: u32 = 1 << 22;

/// The words of cell 0. The broker writes the stamp of its GID tables, and the process how many
/// cells it has ever used.
pub const STAMP: usize = 0;
pub const USED: usize = 1;

/// No checksum has these values.
pub const COUNTERS: u64 = 2 << 32;
pub const OWED_ACK: u64 = 3 << 32;

/// The cells in one read.
const BATCH: u32 = 2048;

pub enum Content {
    Free,
    Words,
    Whole(Record),
    Torn,
}

pub fn encode(record: &Record) -> [u64; WORDS] {
    let mut bytes = [0; LEN];
    postcard::to_slice(record, &mut bytes[8..]).expect("every record fits a cell");
    let mut words = std::array::from_fn(|at| word(&bytes, at));
    words[0] = checksum(&bytes);
    words
}

pub fn decode(bytes: &[u8; LEN]) -> Content {
    match word(bytes, 0) {
        0 => Content::Free,
        COUNTERS | OWED_ACK => Content::Words,
        sum if sum != checksum(bytes) => Content::Torn,
        _ => postcard::from_bytes(&bytes[8..]).map_or(Content::Torn, Content::Whole),
    }
}

/// Up to `count` cells, from `first` on.
pub fn read(record_file: impl AsFd, first: u32, count: u32) -> io::Result<Vec<[u8; LEN]>> {
    let mut cells = vec![[0; LEN]; count as usize];
    let offset = u64::from(first) * LEN as u64;
    let len = rustix::io::pread(record_file, cells.as_flattened_mut(), offset)?;
    cells.truncate(len / LEN);
    Ok(cells)
}

/// Shows `visit` each cell that has ever been used, with its number.
pub fn for_each(
    record_file: impl AsFd,
    mut visit: impl FnMut(u32, &[u8; LEN]) -> io::Result<()>,
) -> io::Result<()> {
    let used = read(&record_file, 0, 1)?.first().map_or(0, |header| word(header, USED));
    let used = used.min(MAX_CELLS.into()) as u32;
    for first in (1..used).step_by(BATCH as usize) {
        let cells = read(&record_file, first, BATCH.min(used - first))?;
        (first..).zip(&cells).try_for_each(|(number, bytes)| visit(number, bytes))?;
    }
    Ok(())
}

pub fn word(bytes: &[u8; LEN], at: usize) -> u64 {
    u64::from_ne_bytes(bytes.as_chunks().0[at])
}

fn checksum(bytes: &[u8; LEN]) -> u64 {
    1 << 32 | u64::from(crc32fast::hash(&bytes[8..]))
}
