//! `softverbs top`: a live view of each process and QP.

mod history;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use control::{Scope, Settings};

use self::history::History;
use self::screen::Screen;
use super::{Whom, census};

#[derive(Args)]
pub struct Request {
    #[command(flatten)]
    whom: Whom,
    /// The time between two views
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = control::duration::parse)]
    interval: Duration,
    /// Print this many views as plain text, and exit. Without a terminal it is 1
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u32>,
}

impl Request {
    pub fn show(&self, settings: &Settings) -> Result<()> {
        let (mut hosts, mut history) = (self.whom.reach(settings, Scope::All)?, History::default());
        let mut look = || {
            // Nodes crash and start.
            if settings.cluster.is_some() && self.whom.pid.is_none() {
                hosts = self.whom.reach(settings, Scope::All)?;
            }
            Ok::<_, anyhow::Error>(history.advance(&census::take(&hosts)?, Instant::now()))
        };
        if self.count.is_none() && io::stdout().is_terminal() {
            let mut screen = Screen::open()?;
            while screen.show(&look()?, self.interval)? {}
            return Ok(());
        }
        look()?;
        for _ in 0..self.count.unwrap_or(1) {
            std::thread::sleep(self.interval);
            let view = look()?;
            let rows: String = view.rows.iter().map(|row| format!("{row}\n")).collect();
            writeln!(io::stdout(), "{}\n{}\n{rows}", view.summary, view.header)?;
        }
        Ok(())
    }
}
