//! What the processes of a run append to one file, from which the run makes its trace.

use serde::{Deserialize, Serialize};

use crate::Name;

/// No event is begun beyond this many bytes, which hold some 250,000.
pub const MOST_BYTES: u64 = 8 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    /// Nanoseconds on the host's monotonic clock.
    pub time: u64,
    pub pid: u32,
    pub track: Track,
    pub what: What,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Track {
    /// For the CM's events too.
    Process,
    Qp(u32),
    Srq(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum What {
    Attached(Name),
    Posted(Request),
    ReceivePosted {
        wr_id: u64,
        iova: u64,
        len: u64,
    },
    /// These four are `queue::Note`s.
    Sent {
        index: u64,
        psn: u32,
    },
    Answered {
        index: u64,
    },
    Served {
        from: u32,
        psn: Option<u32>,
        opcode: String,
        iova: u64,
        len: u32,
    },
    Continued {
        len: u32,
    },
    Polled {
        wr_id: u64,
        opcode: String,
        is_receive: bool,
        status: String,
        len: u32,
    },
    State(String),
    Cm {
        id: u64,
        event: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// Its place in the QP's order of posting.
    pub index: u64,
    pub wr_id: u64,
    pub opcode: String,
    pub iova: u64,
    pub len: u32,
    pub peer: u32,
    pub remote_iova: Option<u64>,
    pub is_signaled: bool,
    pub takes_receive: bool,
}

impl Event {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("an event has only plain fields")
    }

    /// The events of a file, up to one that a full disk has cut short.
    pub fn decode_all(mut bytes: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let event;
            (event, bytes) = postcard::take_from_bytes(bytes).ok()?;
            Some(event)
        })
    }
}
