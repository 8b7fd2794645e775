//! Starting a program that has no tie to this process.
//!
//! We are a guest, so the application must see nothing: no `SIGCHLD`, no child for its `wait` to
//! find, and no run of its fork handlers. A short-lived go-between, cloned without an exit signal,
//! spawns the program and leaves it an orphan.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Resource, WaitOptions};

const STACK_LEN: usize = 256 * 1024;

/// All that the go-between needs, made beforehand because it must not allocate.
struct Plan<'a> {
    program: &'a CStr,
    arguments: Vec<*mut c_char>,
    environment: Vec<*mut c_char>,
    stdin: BorrowedFd<'a>,
}

/// Starts `program` in a new session and the root directory, with default signal handling and
/// only the given environment. Its descriptors are `stdin` and null output streams.
pub fn spawn(
    program: &Path,
    arguments: &[&str],
    environment: &[(&str, &str)],
    stdin: BorrowedFd<'_>,
) -> io::Result<()> {
    let program = CString::new(std::path::absolute(program)?.as_os_str().as_bytes())?;
    let mut words = vec![program.clone()];
    for argument in arguments {
        words.push(CString::new(*argument)?);
    }
    let variables = environment.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
    let variables = variables.collect::<Result<Vec<_>, _>>()?;
    let plan = Plan {
        program: &program,
        arguments: null_terminated(&words),
        environment: null_terminated(&variables),
        stdin,
    };

    let go_between = clone_go_between(&plan)?;
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
    let status = retry_on_intr(|| rustix::process::waitpid(Some(go_between), any_kind))?;
    match status.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        None => Err(Errno::INTR.into()),
    }
}

fn null_terminated(strings: &[CString]) -> Vec<*mut c_char> {
    strings.iter().map(|string| string.as_ptr().cast_mut()).chain([ptr::null_mut()]).collect()
}

fn signal_set(init: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeros is a valid set, and `init` only writes to it.
    unsafe {
        init(set.as_mut_ptr());
        set.assume_init()
    }
}

fn swap_signal_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut previous = signal_set(libc::sigemptyset);
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &mut previous) };
    previous
}

/// Returns once the go-between has exited.
fn clone_go_between(plan: &Plan<'_>) -> io::Result<Pid> {
    extern "C" fn run(plan: *mut c_void) -> c_int {
        // SAFETY: this is the `Plan` passed below, whose owner is suspended until we exit.
        let plan = unsafe { &*plan.cast::<Plan<'_>>() };
        detach(plan.stdin).map_or_else(Errno::raw_os_error, |()| launch(plan))
    }

    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_LEN / size_of::<u128>());
    let top = stack.as_mut_ptr_range().end.cast();
    // The go-between shares our memory, so the application's handlers must not run in it.
    let mask = swap_signal_mask(&signal_set(libc::sigfillset));
    let flags = libc::CLONE_VM | libc::CLONE_VFORK;
    // SAFETY: CLONE_VFORK suspends this thread, so the stack, the plan and our thread-local
    // storage are the go-between's alone until it exits.
    let pid = unsafe { libc::clone(run, top, flags, ptr::from_ref(plan).cast_mut().cast()) };
    let error = io::Error::last_os_error();
    swap_signal_mask(&mask);
    Pid::from_raw(pid.max(0)).ok_or(error)
}

/// Runs in the go-between, whose descriptor table is its own copy.
fn detach(stdin: BorrowedFd<'_>) -> Result<(), Errno> {
    // SAFETY: it takes no arguments. rustix's form rejects the 0 that gVisor returns for success.
    if unsafe { libc::setsid() } < 0 {
        return Err(Errno::PERM);
    }
    rustix::process::chdir(c"/")?;
    // Either descriptor may itself have a stream's number, if the application closed that stream.
    let above_streams = |fd: BorrowedFd<'_>| rustix::io::fcntl_dupfd_cloexec(fd, 3);
    let stdin = above_streams(stdin)?;
    let opened = rustix::fs::open(c"/dev/null", OFlags::RDWR, Mode::empty())?;
    let null = above_streams(std::os::fd::AsFd::as_fd(&opened))?;
    rustix::stdio::dup2_stdin(&stdin)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    let _closed_below = [stdin, opened, null].map(IntoRawFd::into_raw_fd);

    // SAFETY: nothing in the go-between uses a descriptor from here on.
    unsafe { close_from(3) };
    Ok(())
}

/// # Safety
/// Nothing uses a descriptor from `first` up again.
unsafe fn close_range(first: u32) -> bool {
    // SAFETY: the caller's promise.
    unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) == 0 }
}

/// It came with Linux 5.9, and many seccomp filters refuse it.
pub(crate) fn can_close_ranges() -> bool {
    // SAFETY: no descriptor has so high a number.
    unsafe { close_range(u32::MAX) }
}

/// It does not allocate.
///
/// # Safety
/// As for [`close_range`].
unsafe fn close_from(first: RawFd) {
    /// Linux's default `fs.nr_open`. A container's limit can be 2^30, which takes minutes to try.
    const MOST_TO_TRY: u64 = 1 << 20;

    // SAFETY: the caller's promise.
    if unsafe { close_range(first as u32) } {
        return;
    }
    // SAFETY: the caller's promise.
    let close = |fd: RawFd| _ = unsafe { libc::syscall(libc::SYS_close, fd) };
    if for_each_open(first, close).is_err() {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (first..limit.min(MOST_TO_TRY) as RawFd).for_each(close);
    }
}

/// Fails where `/proc` is hidden. It does not allocate.
fn for_each_open(first: RawFd, mut visit: impl FnMut(RawFd)) -> Result<(), Errno> {
    let folder = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        number
            .filter(|fd| *fd >= first && *fd != folder.as_raw_fd())
            .into_iter()
            .for_each(&mut visit);
    }
    Ok(())
}

/// Runs in the go-between, and returns an errno or 0.
fn launch(plan: &Plan<'_>) -> c_int {
    let mut attributes = MaybeUninit::uninit();
    let attributes = attributes.as_mut_ptr();
    let flags = libc::POSIX_SPAWN_SETSIGMASK | libc::POSIX_SPAWN_SETSIGDEF;
    // SAFETY: the attributes are initialised first, and own nothing that needs destroying.
    unsafe {
        libc::posix_spawnattr_init(attributes);
        libc::posix_spawnattr_setsigmask(attributes, &signal_set(libc::sigemptyset));
        libc::posix_spawnattr_setsigdefault(attributes, &signal_set(libc::sigfillset));
        libc::posix_spawnattr_setflags(attributes, flags as libc::c_short);
    }
    let (arguments, environment) = (plan.arguments.as_ptr(), plan.environment.as_ptr());
    // SAFETY: both arrays end in null, and their strings outlive the plan.
    unsafe {
        libc::posix_spawn(
            &mut 0,
            plan.program.as_ptr(),
            ptr::null(),
            attributes,
            arguments,
            environment,
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn the_program_inherits_nothing_but_its_input() {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let inheritable = rustix::io::fcntl_dupfd_cloexec(&theirs, 100).unwrap();
        rustix::io::fcntl_setfd(&inheritable, rustix::io::FdFlags::empty()).unwrap();
        let script = "test -e /dev/fd/100; echo $? $GIVEN ${CARGO-unset} $(pwd) >&0";
        spawn("/bin/sh".as_ref(), &["-c", script], &[("GIVEN", "yes")], theirs.as_fd()).unwrap();
        drop((theirs, inheritable));

        let mut report = String::new();
        ours.read_to_string(&mut report).unwrap();
        assert_eq!(report, "1 yes unset /\n");
    }

    /// Trying every number up to the limit instead can take minutes.
    #[test]
    fn without_close_range_only_open_descriptors_are_visited() {
        let open = [900, 905].map(|fd| rustix::io::fcntl_dupfd_cloexec(io::stdout(), fd).unwrap());
        let mut visited = Vec::new();
        for_each_open(901, |fd| visited.push(fd)).unwrap();
        assert_eq!(visited, [open[1].as_raw_fd()]);
    }

    #[test]
    fn a_missing_program_is_an_error() {
        let error = spawn("/no/such/program".as_ref(), &[], &[], io::stdin().as_fd()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::NotFound);
    }
}
