//! Noticing the calls that take pages away from an address, before they take effect.
//!
//! The preloaded object brings the program's own calls here, and [`super::libc_calls`] those that
//! the C library makes inside itself. They may come from inside `malloc`, so nothing on their way
//! allocates.

use std::ffi::{c_int, c_long};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use once_cell::race::OnceBox;

use super::maps::{self, SharedPages};
use crate::fork;
use crate::signals::deferring;
use crate::thread::NoCancel;

/// What a call does to the pages that were at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Unmap,
    Replace,
    Move,
    /// Private pages are freed. Shared ones stay in their file, and come back at the next touch.
    DiscardPrivate,
    Discard,
}

/// Tells one announced change from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeId(pub u64);

/// Who is told, with signals deferred. All ranges are whole pages, and no call may allocate.
pub trait Observer: Sync {
    /// The change goes ahead once this returns.
    fn before_change(&self, pages: Range<u64>, change: Change) -> ChangeId;
    /// The kernel has refused the change for these of its pages, so they are as they were.
    fn after_refusal(&self, pages: Range<u64>, id: ChangeId);
    fn after_mapping(&self, pages: &SharedPages);
}

static OBSERVER: OnceBox<&dyn Observer> = OnceBox::new();

/// From now on, `observer` hears of all that [`intercept`] sees. Only the first call counts.
pub fn observe(observer: &'static dyn Observer) {
    OBSERVER.get_or_init(|| Box::new(observer));
}

/// The integer arguments of a C function or a system call.
pub type Arguments = [usize; 6];

/// Those that [`intercept`] knows.
pub const SYSTEM_CALLS: [c_long; 7] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_brk,
    libc::SYS_shmat,
    libc::SYS_shmdt,
];

/// The number for libc's `sbrk`, which is no system call.
pub const SBRK: c_long = -1;

const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_GUARD_INSTALL: c_int = 102;
const FAILED: isize = -1;

/// Has `perform` make the call that has this system call's `number`, and tells the observer.
/// As in libc, a result of -1 is a failure, with the cause in `errno`.
#[inline]
pub fn intercept(
    number: c_long,
    arguments: Arguments,
    perform: impl Fn(Arguments) -> isize,
) -> isize {
    // A child has its own pages, and until our fork handler has run it would use its parent's state.
    match OBSERVER.get().filter(|_| !fork::is_unannounced_child()) {
        Some(&observer) => Call { observer, arguments, perform: &perform }.run(number),
        None => perform(arguments),
    }
}

struct Call<'a> {
    observer: &'a dyn Observer,
    arguments: Arguments,
    perform: &'a dyn Fn(Arguments) -> isize,
}

impl Call<'_> {
    fn run(&self, number: c_long) -> isize {
        let [address, len, third, ..] = self.arguments;
        match number {
            libc::SYS_munmap => self.changing(pages(address, len), Change::Unmap),
            libc::SYS_mmap => self.mmap(),
            libc::SYS_mremap => self.mremap(),
            libc::SYS_madvise => match third as c_int {
                // After MADV_FREE a pinned page stays where it is, so a NIC goes on working.
                libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED => self.madvise(Change::DiscardPrivate),
                libc::MADV_REMOVE | MADV_GUARD_INSTALL => self.madvise(Change::Discard),
                _ => self.unchanged(),
            },
            // A break of 0 only asks where it is.
            libc::SYS_brk if address != 0 => self.lower_break(address),
            SBRK if (address as isize) < 0 => {
                self.lower_break(current_break().wrapping_add(address))
            }
            libc::SYS_shmat => self.shmat(),
            libc::SYS_shmdt => self.shmdt(),
            _ => self.unchanged(),
        }
    }

    fn unchanged(&self) -> isize {
        (self.perform)(self.arguments)
    }

    fn changing(&self, pages: Range<u64>, change: Change) -> isize {
        self.announced(pages, change, || self.unchanged())
    }

    fn announced(&self, pages: Range<u64>, change: Change, call: impl Fn() -> isize) -> isize {
        if pages.is_empty() {
            return call();
        }
        let id = deferring(|| self.observer.before_change(pages.clone(), change));
        let result = call();
        if result == FAILED {
            deferring(|| self.observer.after_refusal(pages, id));
        }
        result
    }

    fn madvise(&self, change: Change) -> isize {
        let range = pages(self.arguments[0], self.arguments[1]);
        if range.is_empty() {
            return self.unchanged();
        }
        let id = deferring(|| self.observer.before_change(range.clone(), change));
        let result = self.unchanged();
        if was_advice_refused(result) {
            let cause = errno();
            let kept = self.first_refused_page(range.clone())..range.end;
            deferring(|| self.observer.after_refusal(kept, id));
            set_errno(cause);
        }
        result
    }

    /// The kernel has discarded all before the mapping that it refused, such as a locked one. So it
    /// does no harm to discard that again, in pieces that show where it ends.
    fn first_refused_page(&self, mut suspects: Range<u64>) -> u64 {
        let page = page_size() as u64;
        // Mostly it is the very first.
        let mut len = page;
        while suspects.end - suspects.start > page {
            let piece = [suspects.start as usize, len as usize, self.arguments[2], 0, 0, 0];
            match was_advice_refused((self.perform)(piece)) {
                true => suspects.end = suspects.start + len,
                false => suspects.start += len,
            }
            len = (suspects.end - suspects.start) / page / 2 * page;
        }
        suspects.start
    }

    fn mmap(&self) -> isize {
        let [address, len, _, flags, fd, offset] = self.arguments;
        let has = |flag: c_int| flags as c_int & flag != 0;
        let result = match has(libc::MAP_FIXED) && !has(libc::MAP_FIXED_NOREPLACE) {
            true => self.changing(pages(address, len), Change::Replace),
            false => self.unchanged(),
        };
        if result != FAILED && has(libc::MAP_SHARED) && !has(libc::MAP_ANONYMOUS) {
            // SAFETY: the kernel has just mapped this descriptor, so it is open.
            let file = unsafe { BorrowedFd::borrow_raw(fd as c_int) };
            if let Ok(file) = rustix::fs::fstat(file) {
                self.mapped(pages(result as usize, len), file.st_ino, offset);
            }
        }
        result
    }

    fn mapped(&self, range: Range<u64>, inode: u64, offset: usize) {
        let pages = SharedPages { range, inode, offset: offset as u64 };
        deferring(|| self.observer.after_mapping(&pages));
    }

    fn mremap(&self) -> isize {
        let [address, old_len, new_len, flags, target, _] = self.arguments;
        let (old, flags) = (pages(address, old_len), flags as c_int);
        let moving = || self.changing(old.clone(), Change::Move);
        if flags & libc::MREMAP_FIXED != 0 {
            return self.announced(pages(target, new_len), Change::Replace, moving);
        }
        if flags & libc::MREMAP_DONTUNMAP != 0 {
            return moving();
        }
        let new = pages(address, new_len);
        if new.end <= old.end || flags & libc::MREMAP_MAYMOVE == 0 {
            return self.changing(new.end..old.end, Change::Unmap);
        }
        // The kernel grows a mapping in place if it can, and then every page stays.
        let errno_before = errno();
        match (self.perform)([address, old_len, new_len, 0, 0, 0]) {
            FAILED => {
                set_errno(errno_before);
                moving()
            }
            in_place => in_place,
        }
    }

    fn lower_break(&self, to: usize) -> isize {
        let [start, end] =
            [to, current_break()].map(|address| page_end(address).unwrap_or(u64::MAX));
        self.changing(start..end, Change::Unmap)
    }

    fn shmat(&self) -> isize {
        let [id, address, flags, ..] = self.arguments;
        let mut segment = MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: all zeros is a valid description, and the call only writes to it.
        let len = unsafe {
            libc::shmctl(id as c_int, libc::IPC_STAT, segment.as_mut_ptr());
            segment.assume_init().shm_segsz
        };
        let result = match flags as c_int & libc::SHM_REMAP {
            0 => self.unchanged(),
            _ => self.changing(pages(address - address % page_size(), len), Change::Replace),
        };
        if result != FAILED {
            // The kernel gives a segment's file its id for an inode number.
            self.mapped(pages(result as usize, len), u64::from(id as u32), 0);
        }
        result
    }

    fn shmdt(&self) -> isize {
        let (start, _no_cancel) = (self.arguments[0] as u64, NoCancel::begin());
        self.changing(start..maps::end_of_file_mapping(start).unwrap_or(start), Change::Unmap)
    }
}

/// A range with a hole in it gives ENOMEM, and the rest is discarded all the same.
fn was_advice_refused(result: isize) -> bool {
    result == FAILED && errno() != libc::ENOMEM
}

fn page_size() -> usize {
    rustix::param::page_size()
}

fn page_end(address: usize) -> Option<u64> {
    address.checked_next_multiple_of(page_size()).map(|end| end as u64)
}

/// Empty where the kernel would refuse the range.
fn pages(start: usize, len: usize) -> Range<u64> {
    let end = start.checked_add(len).and_then(page_end);
    start as u64..end.filter(|_| start.is_multiple_of(page_size())).unwrap_or(start as u64)
}

fn current_break() -> usize {
    unsafe extern "C" {
        static __curbrk: usize;
    }
    // SAFETY: libc keeps the break in this word, and changes it only in the calls that come here.
    unsafe { (&raw const __curbrk).read_volatile() }
}

fn errno() -> c_int {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() }
}

fn set_errno(errno: c_int) {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() = errno }
}
