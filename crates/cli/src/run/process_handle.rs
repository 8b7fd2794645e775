//! A process that a timeout ends, held so that no later one with its pid is taken for it.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use control::Member;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::process::{self, Pid, PidfdFlags, Signal};

pub enum ProcessHandle {
    Pidfd(OwnedFd),
    /// For a kernel without pidfds. An open folder of `/proc` is empty once its process has gone.
    Folder(OwnedFd, Pid),
}

impl ProcessHandle {
    pub fn open(pid: Pid) -> Option<Self> {
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
        pidfd.ok().map(Self::Pidfd).or_else(|| Self::open_folder(pid))
    }

    pub fn of(member: Member) -> Option<Self> {
        if let Some(pidfd) = member.pidfd {
            return Some(Self::Pidfd(pidfd));
        }
        // The pid is as the member sees it, which may be in another namespace than ours.
        let pid = member.pid?;
        Self::open_folder(Pid::from_raw(pid as i32)?).filter(|_| member.is_process(pid))
    }

    fn open_folder(pid: Pid) -> Option<Self> {
        // Without this, `/proc` may have the numbers of another namespace.
        os::thread::pid_namespace()?;
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Some(Self::Folder(fs::open(format!("/proc/{pid}"), flags, Mode::empty()).ok()?, pid))
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = match self {
            Self::Pidfd(pidfd) => process::pidfd_send_signal(pidfd, signal),
            Self::Folder(folder, pid) if is_running(folder, *pid) => {
                process::kill_process(*pid, signal)
            }
            Self::Folder(..) => Ok(()),
        };
    }

    pub fn await_end(&self, deadline: Instant) {
        const PERIOD: Duration = Duration::from_millis(5);

        match self {
            Self::Pidfd(pidfd) => {
                let left = deadline.saturating_duration_since(Instant::now()).try_into().ok();
                let _ =
                    rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], left.as_ref());
            }
            Self::Folder(folder, pid) => {
                while is_running(folder, *pid) && Instant::now() < deadline {
                    std::thread::sleep(PERIOD);
                }
            }
        }
    }
}

fn is_running(folder: &OwnedFd, pid: Pid) -> bool {
    control::status_of(pid.as_raw_pid() as u32).is_some_and(|(state, _)| state != 'Z')
        && fs::statat(folder, "stat", AtFlags::empty()).is_ok()
}
