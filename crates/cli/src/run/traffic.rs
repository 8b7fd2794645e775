//! `run --require-rdma`: noticing that a program has fallen back to another transport.

use anyhow::{Context, Result};
use control::stats::Counter;
use control::{Client, Scope, Settings};

use crate::complain;

/// Whether any request of the run has succeeded. If none has, it says so.
pub fn check(settings: &Settings) -> Result<bool> {
    let run = settings.run.context("there is no run")?;
    let totals = Client::connect(settings).and_then(|client| client.counters(Scope::Run(run)));
    let totals = totals.context("cannot learn whether the program has used RDMA")?;
    let is_used = totals.values().any(|it| it[Counter::Sends] > 0 || it[Counter::Receives] > 0);
    if !is_used {
        let detail = match totals.is_empty() {
            true => "no process created a QP",
            false => "QPs were created, but none of their requests succeeded",
        };
        complain(format_args!("--require-rdma fails the run: {detail}"));
    }
    Ok(is_used)
}
