//! The commands that look into running programs.

mod census;
pub mod link;
pub mod res;
mod row;
pub mod stat;
pub mod top;
pub mod why;

use anyhow::Result;
use clap::Args;
use control::{Client, Scope};

#[derive(Args)]
pub struct Whom {
    /// Show only this process, or this `softverbs run`
    #[arg(long)]
    pid: Option<u32>,
}

impl Whom {
    fn scope(&self, client: &Client) -> Result<Scope> {
        self.pid.map_or(Ok(Scope::All), |pid| crate::members::scope_of(client, pid))
    }
}

#[derive(Args)]
pub struct Format {
    /// Print JSON, with the keys that iproute2's `rdma` has
    #[arg(long, short)]
    json: bool,
}
