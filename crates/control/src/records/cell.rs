//! The layout of a ledger's file: a header, then a record in each cell that is in use.
//!
//! A cell's first word is zero if it is free, and otherwise a checksum of the rest. So a reader
//! needs no lock, and can tell a record that is being written from a whole one.

use super::Record;

pub const LEN: usize = 128;
pub const WORDS: usize = LEN / 8;
/// More than all the objects that a process may have, and their GID references.
pub const MAX_CELLS: u32 = 1 << 22;

/// The words of cell 0. The broker writes the stamp of its GID tables, and the process how many
/// cells it has ever used.
pub const STAMP: usize = 0;
pub const USED: usize = 1;

pub enum Content {
    Free,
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
        sum if sum != checksum(bytes) => Content::Torn,
        _ => postcard::from_bytes(&bytes[8..]).map_or(Content::Torn, Content::Whole),
    }
}

pub fn word(bytes: &[u8; LEN], at: usize) -> u64 {
    u64::from_ne_bytes(bytes.as_chunks().0[at])
}

fn checksum(bytes: &[u8; LEN]) -> u64 {
    1 << 32 | u64::from(crc32fast::hash(&bytes[8..]))
}
