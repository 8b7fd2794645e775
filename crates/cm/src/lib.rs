//! The connection state machines, their ids and event queues.

#![forbid(unsafe_code)]
