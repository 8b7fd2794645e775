//! The scheduler: what runs next, for how long, and when to sleep or yield.
//!
//! It makes no system call and reads no clock. Times are passed in, as durations since any fixed
//! moment. Work is done by two kinds of thread:
//!
//! - The application's, inside its polls. A [`Poller`] measures how much of the time a thread
//!   spends polling, and decides when it gives up its core.
//! - One background thread. [`Background`] decides whether it works or leaves that to the polls,
//!   and how long it sleeps.
//!
//! Either does one bounded *turn* at a time. A QP that has more to send after its turn goes to the
//! back of the [`RunQueue`].

#![forbid(unsafe_code)]

mod background;
mod budget;
mod long_sends;
mod poller;
mod run_queue;
mod sharing;
pub mod tuning;
mod waiter;

pub use background::{Background, Observed, Plan, Rest};
pub use budget::{Budget, Work};
pub use long_sends::{CopyWay, LongSends};
pub use poller::{Poller, Sample, Usage};
pub use run_queue::RunQueue;
pub use sharing::Sharing;
pub use waiter::Waiter;
