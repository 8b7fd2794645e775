//! Lines on standard error.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use control::Settings;
use os::fork::PerProcess;

use super::stderr;

/// In each period, a program that fails in a loop gets so many lines that differ only in their
/// numbers, and so many kinds of line.
const REPEATS: u32 = 5;
const KINDS: usize = 50;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Recent {
    since: Option<Instant>,
    counts: HashMap<String, u32>,
}

impl Recent {
    /// The line as it is to be printed, if at all.
    fn admit(&mut self, line: String, now: Instant) -> Option<String> {
        if self.since.is_none_or(|since| now - since > PERIOD) {
            *self = Self { since: Some(now), ..Self::default() };
        }
        let kind: String =
            line.split(' ').filter(|word| !word.contains(char::is_numeric)).collect();
        if self.counts.len() == KINDS && !self.counts.contains_key(&kind) {
            return None;
        }
        let count = self.counts.entry(kind).or_default();
        *count = count.saturating_add(1);
        match *count {
            ..REPEATS => Some(line),
            REPEATS => Some(format!("{line} (more like this are left out for now)")),
            _ => None,
        }
    }
}

/// Writes one line to standard error, unless the user asked for quiet or has seen enough like it.
/// It never waits for the reader, so it may be called under a lock.
pub fn say(message: impl Display) {
    static RECENT: PerProcess<Mutex<Recent>> = PerProcess::new();
    let line = message.to_string();
    let line = crate::lock(RECENT.get()).admit(line, Instant::now());
    line.filter(|_| !is_quiet()).into_iter().for_each(|line| stderr::write_soon(whole_line(line)));
}

/// Like [`say`], with no limit: for lines that the program can cause only once each. It may wait.
pub(crate) fn say_each(messages: impl IntoIterator<Item = impl Display>) {
    if !is_quiet() {
        messages.into_iter().for_each(|message| stderr::write(&whole_line(message)));
    }
}

fn whole_line(message: impl Display) -> String {
    format!("softverbs: {message}\n")
}

fn is_quiet() -> bool {
    Settings::of_program().is_ok_and(|settings| settings.quiet)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_limited_and_do_not_hide_other_lines() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        let said: Vec<_> =
            (0..99).filter_map(|n| recent.admit(format!("qp {n} failed"), start)).collect();
        assert_eq!(said.last().unwrap(), "qp 4 failed (more like this are left out for now)");
        assert!(recent.admit("cq 1 has overrun".into(), start).is_some());
        assert!(recent.admit("qp 7 failed".into(), start + 2 * PERIOD).is_some());
    }
}
