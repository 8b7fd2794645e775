//! What only the wire link does. The C cases that these tests drive are in `tests/behaviour/wire`.

mod bad_packets;
mod choice;
mod headers;
mod linux;
mod loss;

use crate::rig::{Finished, Rig, Start, wire_cases};

#[track_caller]
fn passes(rig: &Rig, case: &str) -> Finished {
    rig.run_cases(&wire_cases(), case).finish().success().prints("1 cases, 0 failed")
}
