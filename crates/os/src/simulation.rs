//! Lets a simulator stand in for the clock, the timer and the network, on its own thread.
//!
//! Without the `simulation` feature, which the libraries never have, all of this compiles to nothing.

use std::io;
use std::time::Duration;
#[cfg(feature = "simulation")]
use std::{cell::RefCell, rc::Rc};

use crate::udp::Received;

/// Each call is for the process that the simulator is running just then.
pub trait Kernel {
    /// The time since the simulation began.
    fn now(&mut self) -> Duration;
    /// So that copying can take time.
    fn count_copy(&mut self, len: u64);
    fn pause(&mut self, time: Duration);
    fn set_timer(&mut self, after: Option<Duration>);
    fn send(&mut self, datagrams: &Received, bytes: &[u8]) -> io::Result<()>;
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received>;
    fn overflows(&mut self) -> u32;
    fn queued_memory(&mut self) -> u32;
}

#[cfg(feature = "simulation")]
thread_local! {
    pub static KERNEL: RefCell<Option<Rc<RefCell<dyn Kernel>>>> = const { RefCell::new(None) };
}

/// `None` unless this thread is in a simulation.
#[cfg(feature = "simulation")]
pub(crate) fn ask<T>(call: impl FnOnce(&mut dyn Kernel) -> T) -> Option<T> {
    KERNEL.try_with(|it| Some(call(&mut *it.borrow().as_ref()?.borrow_mut()))).ok().flatten()
}

#[cfg(not(feature = "simulation"))]
#[inline(always)]
pub(crate) fn ask<T>(_: impl FnOnce(&mut dyn Kernel) -> T) -> Option<T> {
    None
}

#[inline(always)]
pub fn count_copy(len: u64) {
    ask(|kernel| kernel.count_copy(len));
}
