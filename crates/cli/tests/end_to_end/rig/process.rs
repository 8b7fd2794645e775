//! Child processes that have a deadline, keep their output, and do not outlive the test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tempfile::NamedTempFile;

/// Far longer than anything takes, even on a busy machine.
const DEADLINE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(becomes_true(DEADLINE, condition), "waited {DEADLINE:?} in vain until {what}");
}

fn becomes_true(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// The letter that `ps` shows, or `None` if there is no such process.
pub fn state_of(pid: i32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub trait Start {
    fn start_with_input(&mut self, input: Stdio) -> Process;

    fn start(&mut self) -> Process {
        self.start_with_input(Stdio::null())
    }

    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Start for Command {
    fn start_with_input(&mut self, input: Stdio) -> Process {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        self.stdin(input).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = self.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {self:?}: {error}"));
        Process { description: format!("{self:?}"), child, stdout, stderr }
    }
}

pub struct Process {
    description: String,
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for `text` on either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        let printed = |this: &Self| this.stdout().contains(text) || this.stderr().contains(text);
        becomes_true(DEADLINE, || self.has_ended() || printed(self));
        assert!(printed(self), "{text:?} was never printed");
    }

    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(DEADLINE)
    }

    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        drop(self.child.stdin.take());
        assert!(becomes_true(limit, || self.has_ended()), "still running after {limit:?}");
        Finished {
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Until the leader is reaped, its pid cannot name anybody else's group.
        if !self.has_ended() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        let status = self.child.wait().unwrap();
        // The test harness shows this only if the test fails.
        println!("--- {} ({status})\n{}{}", self.description, self.stdout(), self.stderr());
    }
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "it ended with {}", self.status);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "standard output lacks {text:?}");
        self
    }

    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "standard error lacks {text:?}");
        self
    }
}
