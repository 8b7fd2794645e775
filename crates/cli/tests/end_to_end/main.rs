//! Runs the built command, with real programs on its libraries. `docs/testing.md` has an overview.

#[macro_use]
mod rig;

mod abuse;
mod behaviour;
mod broker;
mod chaos;
mod clients;
mod cluster;
mod command;
mod control_plane;
mod cycles;
mod discovery;
mod doctor;
mod examples;
mod faults;
mod findings;
mod guest;
mod inspection;
mod kernels;
mod libraries;
mod life_cycle;
mod load;
mod packages;
mod port;
mod pytest;
mod remote_cm;
mod rules;
mod run;
mod runners;
mod soak;
mod software;
mod trace;
mod users;
mod wire;
