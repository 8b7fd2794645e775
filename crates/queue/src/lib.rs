//! What verbs mean: QP states, work queues, CQs, keys, errors and flushing.
//!
//! A [`QueuePair`] decides whether a request is allowed, where its bytes go and which completion
//! follows. It does no I/O: it reaches application memory through [`Memory`], and collects
//! completions and events for its owner to deliver.

#![deny(unsafe_code)]

mod attributes;
mod completion;
mod cq;
mod error;
mod failure;
pub mod limits;
mod memory;
mod qp;
mod receive_queue;
mod region;
mod request;
mod rule;
mod send_queue;
mod span;
mod storage;
mod transition;
mod window;

pub use attributes::{AddressVector, Attributes, Capacity, Mask, Path, QpState, QpType};
pub use completion::{Completion, Cqe, Event, Network, Opcode, Origin, Side, Status};
pub use cq::{Arm, CompletionQueue, Pushed, WqId};
pub use error::{Error, ErrorKind};
pub use failure::{AckTimeout, Cause, Failure, KeyError, NakReason, ResponderError};
pub use memory::{Address, Fault, Inbound, Loss, Memory, Piece, Placement, Purpose, Stretch};
pub use qp::{
    Config, ErrorCounters, LastPacket, Note, QueueDepths, QueuePair, ReadSource, Refusal, Rights,
    Traffic,
};
pub use receive_queue::{ReceiveQueue, RecvWqe, SharedReceives, Srq, SrqDomain};
pub use region::{Access, Key, PdId, Region};
pub use request::{
    Atomic, Command, Destination, ExpressRequest, Flush, Local, Operation, Remote, SendFlags,
    SendRequest, Sge,
};
pub use rule::Rule;
pub use send_queue::{SendWqe, SqIndex, WqeError};
pub use span::Span;
pub use storage::Occupancy;
pub use window::{Binding, Window, WindowError, WindowType};
pub use wire::packet::ImmOrInv;
