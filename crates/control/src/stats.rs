//! What changes too fast for a record: queue depths, each QP's counters and pending events.
//!
//! A process gathers these only when asked, so they cost posts and polls nothing.
//! The asker sends it a file to fill, and a socket on which to say that it has.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::{AddAssign, Index, IndexMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::records::Label;

/// A process that runs needs far less, even on a busy machine.
const TIME_TO_ANSWER: Duration = Duration::from_secs(4);

/// Objects go by the ids in their labels.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct StatsSnapshot {
    pub qps: BTreeMap<u64, QpStats>,
    pub cqs: BTreeMap<u64, CqStats>,
    /// The receives that each SRQ holds.
    pub srqs: BTreeMap<u64, u32>,
    pub events: Vec<PendingEvents>,
    /// The CM ids that are connecting.
    pub handshakes: BTreeMap<u64, Handshake>,
}

/// What a CM id needs next in order to be connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Handshake {
    AwaitsReply,
    MustAccept,
    MustEstablish,
    AwaitsReadyToUse,
}

/// By device.
pub type Totals = BTreeMap<Name, Counters>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpStats {
    pub sq_psn: u32,
    pub rq_psn: u32,
    pub unfinished_sends: u32,
    /// Finished sends whose slots wait for a signaled one.
    pub unreported_sends: u32,
    /// `None` with an SRQ.
    pub posted_receives: Option<u32>,
    pub oldest: Option<Unfinished>,
    /// Whether it is pausing after an RNR NAK.
    pub awaits_receive: bool,
    /// The port's MTU, if the oldest request's packets are too long for it.
    pub exceeded_mtu: Option<u32>,
    pub port_up: bool,
    pub partitioned: bool,
    pub counters: Counters,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    pub wr_id: u64,
    pub operation: Name,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CqStats {
    pub waiting: u32,
    pub arming: Arming,
    pub overrun: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arming {
    None,
    Solicited,
    Any,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PendingEvents {
    pub object: Label,
    pub event: Name,
    pub unread: u64,
    /// Negative if too many were acknowledged.
    pub unacknowledged: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Sends,
    SendBytes,
    Receives,
    ReceiveBytes,
    Timeouts,
    Probes,
    SequenceNaks,
    RnrNaks,
    RetriesExceeded,
    RnrRetriesExceeded,
    Failed,
    Flushed,
    Refused,
}

impl Counter {
    /// With the name that rxe has for the same thing, if it has one.
    pub const ALL: [(Self, &str); 13] = [
        (Self::Sends, "rdma_sends"),
        (Self::SendBytes, "send_bytes"),
        (Self::Receives, "rdma_recvs"),
        (Self::ReceiveBytes, "recv_bytes"),
        (Self::Timeouts, "completer_retry_err"),
        (Self::Probes, "early_resends"),
        (Self::SequenceNaks, "rcvd_seq_err"),
        (Self::RnrNaks, "rcvd_rnr_err"),
        (Self::RetriesExceeded, "retry_exceeded_err"),
        (Self::RnrRetriesExceeded, "retry_rnr_exceeded_err"),
        (Self::Failed, "cqe_error"),
        (Self::Flushed, "cqe_flush_error"),
        (Self::Refused, "refused_requests"),
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters([u64; Counter::ALL.len()]);

impl Counters {
    /// Every cause of a resend.
    pub fn retries(&self) -> u64 {
        use Counter::*;
        self[Timeouts] + self[Probes] + self[SequenceNaks] + self[RnrNaks]
    }

    /// Requests that have ended, in whatever way.
    pub fn ended(&self) -> u64 {
        use Counter::*;
        self[Sends] + self[Receives] + self[Failed] + self[Flushed]
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum = sum.wrapping_add(count));
    }
}

/// One side's two descriptors for a request for statistics.
#[derive(Debug)]
pub struct StatsRequest {
    file: File,
    done: OwnedFd,
}

impl StatsRequest {
    /// The asker's and the process's.
    pub(crate) fn pair() -> io::Result<[Self; 2]> {
        let file = File::from(rustix::fs::memfd_create(c"softverbs-stats", MemfdFlags::CLOEXEC)?);
        let (ours, theirs) = os::unix::pair()?;
        Ok([Self { file: file.try_clone()?, done: ours }, Self { file, done: theirs }])
    }

    pub(crate) fn from_fds(fds: Vec<OwnedFd>) -> Option<Self> {
        let [file, done] = fds.try_into().ok()?;
        // Only a memfd has seals, and writing one never blocks.
        rustix::fs::fcntl_get_seals(&file).ok().map(|_| Self { file: file.into(), done })
    }

    pub(crate) fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.done.as_fd()]
    }

    pub fn fill(mut self, stats: &StatsSnapshot) -> io::Result<()> {
        let bytes = postcard::to_stdvec(stats).map_err(io::Error::other)?;
        os::file_size::check(bytes.len() as u64)?;
        self.file.write_all(&bytes)?;
        os::unix::send(&self.done, &[0], &[]).map(drop)
    }

    /// `None` if the process has ended, or does not answer.
    pub(crate) fn collect(mut self) -> io::Result<Option<StatsSnapshot>> {
        let (mut done, mut bytes) = ([PollFd::new(&self.done, PollFlags::IN)], Vec::new());
        let limit = TIME_TO_ANSWER.try_into().ok();
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut done, limit.as_ref()))? == 1 {
            self.file.rewind()?;
            self.file.read_to_end(&mut bytes)?;
        }
        Ok(postcard::from_bytes(&bytes).ok())
    }
}
