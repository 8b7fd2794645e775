//! Checks a range against the process's mappings, without touching its pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::MsyncFlags;

use crate::fork::Private;

const PATH: &str = "/proc/thread-self/maps";

struct Area {
    range: Range<u64>,
    readable: bool,
    writable: bool,
    shared: bool,
    inode: u64,
    offset: u64,
}

/// Pages that belong to a file or a segment, and so are the same whenever that is mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedPages {
    pub range: Range<u64>,
    pub inode: u64,
    /// Of the first page, in the file.
    pub offset: u64,
}

impl SharedPages {
    /// The addresses at which both have the same pages.
    pub fn in_common_with(&self, other: &Self) -> Range<u64> {
        let file = |it: &Self| (it.inode, it.range.start.wrapping_sub(it.offset));
        let (start, end) =
            (self.range.start.max(other.range.start), self.range.end.min(other.range.end));
        start..if file(self) == file(other) { end } else { start }
    }
}

/// The process's mappings. It keeps their file open, since opening that costs more than a query.
pub struct Maps(OnceLock<Private<File>>);

impl Maps {
    /// The file is opened now if it can be, since the program may change its root later.
    pub fn open() -> Self {
        let maps = Self(OnceLock::new());
        let _tried_again_later = maps.file();
        maps
    }

    /// The shared mappings that `range` touches, or `None` unless all of it is mapped for reading, and
    /// for writing if `write` is set. Without `/proc` we learn only whether it is mapped.
    pub fn inspect(&self, range: Range<u64>, write: bool) -> Option<Vec<SharedPages>> {
        let check = |next: NextArea| covers(range.clone(), write, next);
        let queried = self.file().and_then(|file| check(&mut |address| query(file, address)));
        let found = queried.or_else(|_| check(&mut scanner(File::open(PATH)?)));
        found.unwrap_or_else(|_| is_mapped(range).then(Vec::new))
    }

    fn file(&self) -> io::Result<&File> {
        match self.0.get() {
            Some(file) => Ok(file),
            None => File::open(PATH).map(|file| &**self.0.get_or_init(|| Private::new(file))),
        }
    }
}

/// Whether another process may be writing to a mapping that is not ours.
pub(crate) fn program_shares_memory() -> bool {
    let is_programs = |line: &str| {
        let is_any_of = |names: &[&str]| names.iter().any(|name| line.contains(name));
        // libc maps some files for reading that nobody writes, and valgrind has one for its debugger.
        let may_change =
            |it: &Area| it.writable || is_any_of(&["/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"]);
        parse(line).is_some_and(|it| it.shared && may_change(&it))
            && !is_any_of(&["/memfd:softverbs", "/vgdb-pipe-shared-mem"])
    };
    let text = std::fs::read(PATH).ok();
    text.is_none_or(|text| String::from_utf8_lossy(&text).lines().any(is_programs))
}

/// `MS_ASYNC` only checks the range.
fn is_mapped(Range { start, end }: Range<u64>) -> bool {
    let start = start - start % rustix::param::page_size() as u64;
    // SAFETY: this changes no contents and no mapping.
    unsafe {
        rustix::mm::msync(start as _, (end - start) as usize, MsyncFlags::ASYNC)
            != Err(Errno::NOMEM)
    }
}

/// Where the mapping of a file ends that has its first page at `start`. It may be several areas.
pub(super) fn end_of_file_mapping(start: u64) -> Option<u64> {
    let find = |next: NextArea| -> io::Result<u64> {
        let (mut end, mut inode) = (start, None);
        while let Some(area) = next(end)?
            && (area.shared, area.range.start, area.offset) == (true, end, end - start)
            && *inode.get_or_insert(area.inode) == area.inode
        {
            end = area.range.end;
        }
        Ok(end)
    };
    let file = File::open(PATH).ok()?;
    find(&mut |address| query(&file, address)).or_else(|_| find(&mut scanner(file))).ok()
}

/// Gives the first area that ends after an address, if that may hold it. The addresses only rise.
type NextArea<'a> = &'a mut dyn FnMut(u64) -> io::Result<Option<Area>>;

fn covers(
    mut range: Range<u64>,
    write: bool,
    next: NextArea,
) -> io::Result<Option<Vec<SharedPages>>> {
    let mut shared = Vec::new();
    while !range.is_empty() {
        match next(range.start)?.filter(|area| area.range.contains(&range.start)) {
            Some(area) if area.writable || (area.readable && !write) => {
                range.start = area.range.end;
                let Area { range, inode, offset, .. } = area;
                shared.extend(area.shared.then_some(SharedPages { range, inode, offset }));
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(shared))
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
    page_size: u64,
    offset: u64,
    inode: u64,
    unused: [u64; 4],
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
            shared: query.flags & 8 != 0,
            inode: query.inode,
            offset: query.offset,
        })),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Before Linux 6.11 there is only the text, whose cost grows with the number of mappings.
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
    let mut fields = line.split_whitespace();
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    let hexadecimal = |text| u64::from_str_radix(text, 16).ok();
    Some(Area {
        range: hexadecimal(start)?..hexadecimal(end)?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        shared: rights.contains('s'),
        offset: hexadecimal(fields.next()?)?,
        inode: fields.nth(1)?.parse().ok()?,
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
            let text = &mut scanner(File::open("/proc/self/maps").unwrap());
            let answers = [
                covers(range.clone(), write, text).unwrap(),
                Maps::open().inspect(range.clone(), write),
            ];
            assert_eq!(answers.map(|it| it.is_some()), [expected; 2], "{range:x?}");
        }
    }

    #[test]
    fn the_mappings_stay_current_after_the_thread_that_opened_them_has_ended() {
        let maps = std::thread::spawn(Maps::open).join().unwrap();
        let start = three_pages();
        assert!(maps.inspect(start..start + PAGE, true).is_some());
        assert!(maps.inspect(start..start + PAGE + 1, true).is_none());
    }

    #[test]
    fn the_query_and_the_text_both_name_a_shared_file() {
        use crate::mapping::{Mapping, Sharing};

        let (mapping, file) = Mapping::create("test", 8192, Sharing::Writable).unwrap();
        let start = crate::memory::address_of(mapping.words());
        let (range, inode) = (start..start + 8192, rustix::fs::fstat(file).unwrap().st_ino);
        let text = &mut scanner(File::open("/proc/self/maps").unwrap());
        for answer in [
            covers(start..start + 1, true, text).unwrap(),
            Maps::open().inspect(start..start + 1, true),
        ] {
            assert_eq!(answer.unwrap(), [SharedPages { range: range.clone(), inode, offset: 0 }]);
        }
        assert_eq!(end_of_file_mapping(start), Some(range.end));
    }
}
