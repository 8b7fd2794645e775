//! Checks a range against the process's mappings, without touching its pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

struct Area {
    range: Range<u64>,
    readable: bool,
    writable: bool,
}

/// Whether all of `range` is mapped for reading, and for writing if `write` is set.
pub fn is_accessible(range: Range<u64>, write: bool) -> io::Result<bool> {
    let maps = File::open("/proc/thread-self/maps")?;
    match covers(range.clone(), write, |address| query(&maps, address)) {
        // Before Linux 6.11 there is only the text, whose cost grows with the number of mappings.
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
            covers(range, write, scanner(maps))
        }
        answer => answer,
    }
}

/// `next` gives the first area that ends after an address.
fn covers(
    mut range: Range<u64>,
    write: bool,
    mut next: impl FnMut(u64) -> io::Result<Option<Area>>,
) -> io::Result<bool> {
    while !range.is_empty() {
        match next(range.start)?.filter(|area| area.range.contains(&range.start)) {
            Some(area) if area.writable || (area.readable && !write) => {
                range.start = area.range.end;
            }
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// `struct procmap_query` of `linux/fs.h`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    unused: [u64; 7],
}

fn query(maps: &File, address: u64) -> io::Result<Option<Area>> {
    const PROCMAP_QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
    let mut query = Query { size: size_of::<Query>() as u64, address, ..Query::default() };
    // SAFETY: the request takes this struct, and its pointers to further buffers are null.
    match unsafe { ioctl(maps, Updater::<PROCMAP_QUERY, _>::new(&mut query)) } {
        Ok(()) => Ok(Some(Area {
            range: query.start..query.end,
            readable: query.flags & 1 != 0,
            writable: query.flags & 2 != 0,
        })),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn scanner(maps: File) -> impl FnMut(u64) -> io::Result<Option<Area>> {
    let mut lines = BufReader::new(maps).split(b'\n');
    move |address| {
        for line in &mut lines {
            let area = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
            if area.range.end > address {
                return Ok(Some(area));
            }
        }
        Ok(None)
    }
}

fn parse(line: &str) -> Option<Area> {
    let (range, rights) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    Some(Area {
        range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
        readable: rights.starts_with('r'),
        writable: rights.get(1..2)? == "w",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::tests::{PAGE, three_pages};

    #[test]
    fn the_query_and_the_text_both_follow_protections() {
        let start = three_pages();
        for (range, write, expected) in [
            (start..start + PAGE, true, true),
            (start..start + PAGE + 1, true, false),
            (start + 1..start + 2 * PAGE, false, true),
            (start..start + 2 * PAGE + 1, false, false),
            (0..8, false, false),
            (0..0, true, true),
        ] {
            let text = scanner(File::open("/proc/self/maps").unwrap());
            assert_eq!(covers(range.clone(), write, text).unwrap(), expected, "{range:x?}");
            assert_eq!(is_accessible(range.clone(), write).unwrap(), expected, "{range:x?}");
        }
    }
}
