//! The run's child: passing signals to it, and learning how it has ended.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;
use os::signals::{Received, Signals};
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::stand_in::STOP_SIGNALS;

pub struct Child {
    pub pid: Pid,
    stopped_by: Option<i32>,
    /// Job control has told us to stop, which we do once the child has.
    stop_wanted: bool,
}

impl Child {
    pub fn new(pid: Pid) -> Self {
        Self { pid, stopped_by: None, stop_wanted: false }
    }

    pub fn relay(&mut self, received: Received) {
        if STOP_SIGNALS.contains(&received.signal) {
            self.stop_wanted = true;
        } else if received.signal == Signal::CONT {
            self.stop_wanted = false;
        }
        let sent_by_family = [Some(self.pid), Some(process::getpid())].contains(&received.sender);
        if received.signal != Signal::CHILD
            && !sent_by_family
            && !self.terminal_sent_it_too(received)
        {
            // This fails only if the child has become another user's, and then nothing can be done.
            let _ = process::kill_process(self.pid, received.signal);
        }
    }

    /// A terminal signals a whole process group, except that a hang-up goes to the session's leader.
    fn terminal_sent_it_too(&self, Received { signal, from_kernel, .. }: Received) -> bool {
        let to_group = match signal {
            Signal::INT | Signal::QUIT | Signal::WINCH => true,
            Signal::HUP => !os::signals::leads_session(),
            _ => STOP_SIGNALS.contains(&signal),
        };
        from_kernel && to_group && os::signals::shares_our_group(self.pid)
    }

    /// Collects every child that has ended, since PID 1 inherits orphans. Returns our own's status.
    pub fn reap(&mut self) -> Result<Option<ExitStatus>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Some((pid, status)) = process::wait(options)? {
            if pid != self.pid {
                continue;
            }
            if status.exited() || status.signaled() {
                return Ok(Some(ExitStatus::from_raw(status.as_raw())));
            }
            self.stopped_by = status.stopping_signal();
        }
        Ok(None)
    }

    /// Lets a shell see the job stop. A child that alone was stopped, as by a debugger, is left so.
    pub fn mirror_stop(&mut self, signals: &Signals) {
        if self.stop_wanted
            && let Some(signal) = self.stopped_by.take()
        {
            self.stop_wanted = false;
            signals.act_by_default(signal);
        }
    }
}
