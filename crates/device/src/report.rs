//! What the libraries tell the user.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use control::Settings;
use os::fork::PerProcess;

/// A program that fails in a loop gets this many lines in each period.
const LINES: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);

static RECENT: PerProcess<Mutex<Option<(Instant, u32)>>> = PerProcess::new();

/// Writes one line to standard error, unless the user asked for quiet.
pub fn say(message: impl Display) {
    {
        let mut recent = crate::lock(RECENT.get());
        recent.take_if(|(since, _)| since.elapsed() > PERIOD);
        let (_, lines) = recent.get_or_insert((Instant::now(), 0));
        if *lines == LINES {
            return;
        }
        *lines += 1;
    }
    say_each([message]);
}

/// Like [`say`], with no limit: for lines that the program can cause only once each.
pub(crate) fn say_each(messages: impl IntoIterator<Item = impl Display>) {
    if !Settings::from_env().is_ok_and(|settings| settings.quiet) {
        for message in messages {
            // One write keeps the line whole, and this one is not a cancellation point.
            let line = format!("softverbs: {message}\n");
            let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
        }
    }
}
