//! The faults that the user has asked for.

pub(crate) mod faults;
mod netem;
mod plan;

pub(crate) use netem::{Arrival, Netem};
