//! What `/proc` says of a thread. Nothing here allocates, so it is safe inside `free`.

use std::ffi::CStr;
use std::io::Write;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::thread::Tid;

/// Whether a thread of another process may be inside a copy to or from ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    /// It is gone, stopped, or asleep in some other call.
    No,
    /// It is asleep inside the copy, waiting for a page.
    Yes,
    /// It is running, or `/proc` does not say.
    Perhaps,
}

pub fn is_copying(Tid(tid): Tid) -> Copying {
    let probe = Pid::from_raw(tid as i32 & i32::MAX).map(rustix::process::test_kill_process);
    if matches!(probe, None | Some(Err(Errno::SRCH))) {
        return Copying::No;
    }
    let mut text = [0; 512];
    let state = read(format_args!("/proc/{tid}/task/{tid}/stat"), &mut text);
    match state.and_then(|stat| fields_after_name(stat)?.next()) {
        Some("T" | "t" | "Z" | "X") => Copying::No,
        Some("S" | "D") => {
            let call = read(format_args!("/proc/{tid}/task/{tid}/syscall"), &mut text);
            match call.and_then(|call| str::from_utf8(call).ok()?.split(' ').next()?.parse().ok()) {
                Some(libc::SYS_process_vm_readv | libc::SYS_process_vm_writev) => Copying::Yes,
                Some(_) => Copying::No,
                None => Copying::Perhaps,
            }
        }
        _ => Copying::Perhaps,
    }
}

/// Whether the main thread has ended, and the caller is the only one left.
pub fn is_last_thread() -> bool {
    /// Counted from the state.
    const THREAD_COUNT: usize = 17;

    let mut text = [0; 512];
    let fields = read(format_args!("/proc/self/stat"), &mut text).and_then(fields_after_name);
    // A main thread that has ended stays a zombie, and is still counted.
    fields.is_some_and(|mut it| it.next() == Some("Z") && it.nth(THREAD_COUNT - 1) == Some("2"))
}

fn read<'a>(path: std::fmt::Arguments<'_>, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let mut name = [0; 64];
    (&mut name[..]).write_fmt(path).ok()?;
    let (name, flags) = (CStr::from_bytes_until_nul(&name).ok()?, OFlags::RDONLY | OFlags::CLOEXEC);
    let len = rustix::io::read(rustix::fs::open(name, flags, Mode::empty()).ok()?, &mut *buffer);
    Some(&buffer[..len.ok()?])
}

/// The name may hold anything, also spaces and brackets.
fn fields_after_name(stat: &[u8]) -> Option<impl Iterator<Item = &str>> {
    Some(str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace())
}
