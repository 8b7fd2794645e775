//! The commands that look into running programs.

pub mod census;
pub mod link;
pub mod res;
mod row;
pub mod stat;
pub mod top;
pub mod why;

use anyhow::Result;
use clap::Args;
use control::{Scope, Settings};

use crate::hosts::{self, Reached};

#[derive(Args)]
pub struct Whom {
    /// Show only this process, or this `softverbs run`
    #[arg(long)]
    pid: Option<u32>,
}

impl Whom {
    /// Without a pid, it is `usual`.
    fn reach(&self, settings: &Settings, usual: Scope) -> Result<Vec<Reached>> {
        self.pid.map_or_else(|| hosts::all(settings, usual), |pid| hosts::of_pid(settings, pid))
    }
}

#[derive(Args)]
pub struct Format {
    /// Print JSON, with the keys that iproute2's `rdma` has
    #[arg(long, short)]
    json: bool,
}
