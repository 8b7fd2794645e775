//! Signal handling for a single-threaded parent that stands in for its child.

mod deferral;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Pid, Signal};

pub use self::deferral::{Deferral, deferring};

static WAS_PIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so only a constructor sees what we have inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = note_pipe_action;

extern "C" fn note_pipe_action() {
    let handler = crate::memory::current_action(libc::SIGPIPE).sa_sigaction;
    WAS_PIPE_IGNORED.store(handler == libc::SIG_IGN, Relaxed);
}

/// Takes every signal that can be blocked, as data.
pub struct Signals {
    fd: OwnedFd,
    inherited_mask: libc::sigset_t,
    inherited_child_action: libc::sighandler_t,
}

#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub signal: Signal,
    /// The process that sent it, if one did and is visible from our pid namespace.
    pub sender: Option<Pid>,
    /// True of what a terminal generates.
    pub from_kernel: bool,
}

impl Signals {
    pub fn capture() -> io::Result<Self> {
        let (all, mut inherited_mask) = (set_of(None), set_of(None));
        // SAFETY: both sets are valid, and the default action needs no handler.
        let (fd, inherited_child_action) = unsafe {
            libc::sigprocmask(libc::SIG_BLOCK, &all, &mut inherited_mask);
            // While SIGCHLD is ignored, the kernel discards children's exit statuses.
            let action = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            (libc::signalfd(-1, &all, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK), action)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and ours alone.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(Self { fd, inherited_mask, inherited_child_action })
    }

    /// Starts a child with the signal state that we inherited. It is killed if we are.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let Self { inherited_mask, inherited_child_action, .. } = *self;
        let parent = rustix::process::getpid();
        let restore = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // We may have died before that call. The first process of a pid namespace sees no parent.
            if rustix::process::getppid().is_some_and(|it| it != parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let on_pipe =
                if WAS_PIPE_IGNORED.load(Relaxed) { libc::SIG_IGN } else { libc::SIG_DFL };
            // SAFETY: the actions survived an `exec`, so they are no handlers; the set is valid.
            unsafe {
                libc::signal(libc::SIGPIPE, on_pipe);
                libc::signal(libc::SIGCHLD, inherited_child_action);
                libc::sigprocmask(libc::SIG_SETMASK, &inherited_mask, std::ptr::null_mut());
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe between `fork` and `exec`.
        unsafe { command.pre_exec(restore) }.spawn()
    }

    /// The next pending signal, without waiting.
    pub fn take(&self) -> io::Result<Option<Received>> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        match rustix::io::read(&self.fd, &mut bytes) {
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            result => result?,
        };
        // SAFETY: the struct is integers only, and the sizes are equal.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
        Ok(Some(Received {
            // SAFETY: it is in our set, from which libc leaves out the signals that it reserves.
            signal: unsafe { Signal::from_raw_unchecked(info.ssi_signo as i32) },
            sender: Pid::from_raw(info.ssi_pid as i32),
            from_kernel: info.ssi_code == libc::SI_KERNEL,
        }))
    }

    /// Takes a signal's default action. Returns after a stop, or at once in PID 1, which is immune.
    pub fn act_by_default(&self, signal: i32) {
        let only = set_of(Some(signal));
        // SAFETY: the set is valid, and the default action needs no handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
            libc::sigprocmask(libc::SIG_BLOCK, &only, std::ptr::null_mut());
        }
    }
}

/// Polls readable while a signal is pending.
impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether we have inherited that `signal` is ignored, as under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    match signal.as_raw() {
        libc::SIGPIPE => WAS_PIPE_IGNORED.load(Relaxed),
        number => crate::memory::current_action(number).sa_sigaction == libc::SIG_IGN,
    }
}

/// Has a child lead a session of its own, which no terminal signals.
pub fn in_new_session(command: &mut Command) {
    // SAFETY: the closure only makes a system call, which is safe between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

/// Sends any signal by its number, to a process or to the group that it leads. Errors are ignored.
pub fn send(pid: Pid, number: i32, to_group: bool) {
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(if to_group { -pid.as_raw_pid() } else { pid.as_raw_pid() }, number) };
}

pub fn leads_session() -> bool {
    // SAFETY: these take no pointers. rustix's forms reject the 0 that means another pid namespace.
    unsafe { libc::getsid(0) == libc::getpid() }
}

pub fn is_foreground(terminal: impl AsFd) -> bool {
    // SAFETY: as in `leads_session`.
    unsafe { libc::tcgetpgrp(terminal.as_fd().as_raw_fd()) == libc::getpgid(0) }
}

/// Makes our group the foreground one, if that has no process left. SIGTTOU must be blocked.
pub fn take_abandoned_terminal(terminal: impl AsFd) {
    let fd = terminal.as_fd().as_raw_fd();
    // SAFETY: these take no pointers, and signal 0 is only a question.
    unsafe {
        let group = libc::tcgetpgrp(fd);
        if group > 1 && libc::kill(-group, 0) != 0 {
            libc::tcsetpgrp(fd, libc::getpgid(0));
        }
    }
}

pub fn shares_our_group(pid: Pid) -> bool {
    // SAFETY: as in `leads_session`.
    unsafe { libc::getpgid(pid.as_raw_pid()) == libc::getpgid(0) }
}

/// The set of one signal, or of all.
fn set_of(only: Option<i32>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeros is the empty set, and the calls only write to it.
    unsafe {
        match only {
            Some(signal) => libc::sigaddset(set.as_mut_ptr(), signal),
            None => libc::sigfillset(set.as_mut_ptr()),
        };
        set.assume_init()
    }
}
