//! `run --require-rdma`: noticing that a program has fallen back to another transport.

use anyhow::{Context, Result};
use control::stats::Counter;

use super::monitors::Monitors;
use crate::complain;

/// Whether any request of the run has succeeded. If none has, it says so.
pub fn check(monitors: &Monitors) -> Result<bool> {
    let hosts = monitors.counters().context("cannot learn whether the program has used RDMA")?;
    let totals: Vec<_> = hosts.iter().flat_map(|totals| totals.values()).collect();
    let is_used = totals.iter().any(|it| it[Counter::Sends] > 0 || it[Counter::Receives] > 0);
    if !is_used {
        let detail = match totals.is_empty() {
            true => "no process created a QP",
            false => "QPs were created, but none of their requests succeeded",
        };
        complain(format_args!("--require-rdma fails the run: {detail}"));
    }
    Ok(is_used)
}
