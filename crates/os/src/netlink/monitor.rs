//! Word that the interfaces may have changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// How often to look where the kernel announces nothing.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };

/// Polls readable when a link, an address or a route may have changed.
#[derive(Debug)]
pub enum Monitor {
    Announcements(OwnedFd),
    /// For a sandbox without netlink's groups, such as gVisor.
    Timer(OwnedFd),
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        if let Ok(socket) = subscribe() {
            return Ok(Self::Announcements(socket));
        }
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let setting = Itimerspec { it_interval: PERIOD, it_value: PERIOD };
        time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(Self::Timer(timer))
    }

    /// Whether anything may have changed since the last call. It does not block.
    pub fn changed(&self) -> bool {
        match self {
            Self::Announcements(socket) => {
                let mut changed = false;
                // The announcements are not read: they can overflow, and a fresh dump cannot.
                while let Ok(_) | Err(Errno::NOBUFS) =
                    rustix::net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT)
                {
                    changed = true;
                }
                changed
            }
            Self::Timer(timer) => {
                // This fails if no period has ended, but a change can come at any time.
                let _ = rustix::io::read(timer, &mut [0; 8]);
                true
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let (Self::Announcements(fd) | Self::Timer(fd)) = self;
        fd.as_fd()
    }
}

fn subscribe() -> Result<OwnedFd, Errno> {
    let groups = libc::RTMGRP_LINK
        | libc::RTMGRP_IPV4_IFADDR
        | libc::RTMGRP_IPV6_IFADDR
        | libc::RTMGRP_IPV4_ROUTE
        | libc::RTMGRP_IPV6_ROUTE;
    let socket = super::open()?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(socket)
}

pub(crate) fn announces_changes() -> bool {
    subscribe().is_ok()
}
