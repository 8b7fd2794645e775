//! Runs the queues, the transport, the connection manager and the packet format on a virtual clock
//! and a bad network, and checks them against a model. [`load`] runs whole processes.
//! A seed decides everything about a run.

#![deny(unsafe_code)]

pub mod connections;
mod flow;
pub mod host;
pub mod load;
mod network;
pub mod run;
#[cfg(test)]
mod scripted;

fn pick<T: Copy>(rng: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
