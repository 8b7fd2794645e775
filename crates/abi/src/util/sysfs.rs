//! Reading the small text files of sysfs, and telling the preloaded object where they are.

use std::ffi::{CStr, c_char, c_int};
use std::os::unix::ffi::OsStringExt;

use device::Error;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::edge::{call, errno, set_errno};

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// The plain file that stands for a path of our devices, or `None` for any other path. After a
/// failure it is the empty path, which does not exist.
fn relocate(path: &[u8], room: usize) -> Option<Vec<u8>> {
    if device::sysfs::is_left_to_interface(path) {
        return None;
    }
    let errno = errno();
    let located = call("reading sysfs", || {
        let real = device::sysfs::locate(path)?.map(|it| it.into_os_string().into_vec());
        match real {
            Some(real) if real.len() >= room => Err(Error::from(Errno::NAMETOOLONG)),
            real => Ok(real),
        }
    });
    set_errno(errno);
    located.0.unwrap_or(Some(Vec::new()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_locate(path: *const c_char, real: *mut u8, room: usize) -> bool {
    // SAFETY: the preloaded object passes a C string.
    let Some(found) = relocate(unsafe { CStr::from_ptr(path) }.to_bytes(), room) else {
        return false;
    };
    // SAFETY: its buffer has `room` bytes, which is more than `found` has.
    unsafe { write_c_string(real, &found) };
    true
}

#[unsafe(no_mangle)]
extern "C" fn softverbs_needs_loopback() -> bool {
    device::sysfs::needs_loopback()
}

/// Reads `dir/file` into `buf` as a C string without its final newline, and returns its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    dir: *const c_char,
    file: *const c_char,
    buf: *mut c_char,
    size: usize,
) -> c_int {
    if dir.is_null() || file.is_null() || buf.is_null() {
        return fail(Errno::INVAL);
    }
    // SAFETY: the caller passes C strings, and they are not null.
    let (dir, file) = unsafe { (CStr::from_ptr(dir), CStr::from_ptr(file)) };
    match read_text(dir.to_bytes(), file.to_bytes(), size) {
        Ok(text) => {
            // SAFETY: the caller's buffer holds `size` bytes, which is more than `text` has.
            unsafe { write_c_string(buf.cast(), &text) };
            text.len() as c_int
        }
        Err(errno) => fail(errno),
    }
}

/// Providers call this with the record of a kernel device, and we never hand them one.
///
/// The C function goes on with a format string and its arguments, which need no reading.
#[unsafe(no_mangle)]
extern "C" fn ibv_read_ibdev_sysfs_file() -> c_int {
    fail(Errno::NOENT)
}

/// The file's text, if it leaves room for a terminator in `capacity` bytes.
fn read_text(dir: &[u8], file: &[u8], capacity: usize) -> Result<Vec<u8>, Errno> {
    /// A sysfs attribute is at most a page, and no page is larger than this.
    const LONGEST: usize = 64 << 10;

    if dir.is_empty() {
        return Err(Errno::INVAL);
    }
    // rustix's calls are not cancellation points, so no thread is cancelled inside our frames.
    let path = [dir, b"/", file].concat();
    let is_ours = path.starts_with(b"/sys/class/infiniband");
    let path = is_ours.then(|| relocate(&path, usize::MAX)).flatten().unwrap_or(path);
    let fd = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut text = vec![0; capacity.min(LONGEST)];
    let length = rustix::io::read(&fd, &mut text)?;
    text.truncate(length);
    text.pop_if(|last| *last == b'\n');
    if text.len() < capacity { Ok(text) } else { Err(Errno::OVERFLOW) }
}

/// # Safety
/// `to` has room for `text` and a terminator.
unsafe fn write_c_string(to: *mut u8, text: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        to.copy_from_nonoverlapping(text.as_ptr(), text.len());
        to.add(text.len()).write(0);
    }
}

fn fail(errno: Errno) -> c_int {
    set_errno(errno.raw_os_error());
    -1
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn read(content: &str, capacity: usize) -> Result<Vec<u8>, Errno> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("board_id"), content).unwrap();
        read_text(dir.path().as_os_str().as_bytes(), b"board_id", capacity)
    }

    #[test]
    fn the_terminator_replaces_the_newline() {
        assert_eq!(read("abc\n", 4), Ok(b"abc".to_vec()));
    }

    #[test]
    fn text_that_leaves_no_room_for_the_terminator_is_refused() {
        assert_eq!(read("abcd", 4), Err(Errno::OVERFLOW));
        assert_eq!(read("", 0), Err(Errno::OVERFLOW));
    }
}
