//! The connection manager's ids and channels, as the application holds them.
//!
//! An id's lock comes before the manager's. The manager's is never held while waiting for the
//! broker or touching a QP.

mod address;
mod channel;
mod connect;
mod id;
mod multicast;
mod qp;

use std::sync::Arc;

pub use cm::Handle;
use os::fork::Generation;

pub use self::channel::{Acknowledgement, Channel, Fetched};
pub use self::connect::{Delivery, Parameters};
pub use self::id::{Addresses, Id, Lookup};
pub use self::qp::ManagedQp;
pub use crate::cm_agent::Location;
use crate::cm_agent::{State, World};
use crate::engine::{Attachment, Engine};
pub use crate::error::Refusal;
use crate::{Error, Result};

fn world(engine: &Engine) -> World<'_> {
    World { agent: &engine.cm, services: &engine.services }
}

/// What each of the application's objects holds to reach the agent.
#[derive(Clone)]
struct Service {
    attachment: Arc<Attachment>,
    generation: Generation,
}

impl Service {
    fn current() -> Result<Self> {
        Ok(Self { attachment: Attachment::acquire()?, generation: Generation::current() })
    }

    /// Fails in a forked child, where the engine is the parent's and its locks may be held for good.
    fn engine(&self) -> Result<&Engine> {
        if self.generation.is_inherited() {
            Err(Error::Inherited)
        } else {
            Ok(&self.attachment.engine)
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let engine = self.engine()?;
        engine.cm.step(&engine.services, action)
    }
}
