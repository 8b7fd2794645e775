//! Appending events to the run's trace. Each is written at once, so a crash loses none.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use control::Owner;
use control::trace::{Event, MOST_BYTES, Request, Track, What};
use os::fork::Private;
use queue::{Completion, Note, Operation, QueuePair, SendFlags, SendWqe, Sge, SqIndex};
use wire::Qpn;

/// Two nodes may use one pid, and a trace must tell them apart. Linux has fewer than this.
const PIDS_PER_NODE: u32 = 10_000_000;

pub(crate) struct Trace {
    file: Private<OwnedFd>,
    pid: u32,
    has_ended: AtomicBool,
}

impl Trace {
    pub fn open(path: &Path, owner: &Owner) -> io::Result<Self> {
        let file = Private::new(File::options().append(true).open(path)?.into());
        let has_ended = (rustix::fs::fstat(&file)?.st_size as u64 >= MOST_BYTES).into();
        let pid = owner.pid + owner.node.map_or(0, |node| PIDS_PER_NODE * u32::from(node.number()));
        let name = owner.node.map(|node| format!("{node}: {}", owner.comm.raw()).as_str().into());
        let trace = Self { file, pid, has_ended };
        trace.add(Track::Process, || What::Attached(name.unwrap_or(owner.comm.clone())));
        Ok(trace)
    }

    pub fn add(&self, track: Track, what: impl FnOnce() -> What) {
        if !self.has_ended.load(Relaxed) {
            let event = Event { time: os::clock::timestamp(), pid: self.pid, track, what: what() };
            let end = rustix::io::write(&self.file, &event.encode())
                .and_then(|_| rustix::fs::tell(&self.file));
            self.has_ended.fetch_or(!end.is_ok_and(|end| end < MOST_BYTES), Relaxed);
        }
    }

    pub fn posted(
        &self,
        qp: &QueuePair,
        peer: Qpn,
        (index, send): (SqIndex, &SendWqe),
        sges: &[Sge],
    ) {
        self.add(Track::Qp(qp.qpn().get()), || {
            What::Posted(Request {
                index: index.get(),
                wr_id: send.wr_id,
                opcode: send.operation.opcode().to_string(),
                iova: sges.first().map_or(0, |sge| sge.iova),
                len: send.len,
                peer: peer.get(),
                remote_iova: send.operation.remote().map(|remote| remote.iova),
                is_signaled: send.flags.contains(SendFlags::SIGNALED),
                takes_receive: matches!(
                    send.operation,
                    Operation::Send { .. } | Operation::Write { immediate: Some(_), .. }
                ),
            })
        });
    }

    pub fn receive_posted(&self, track: Track, wr_id: u64, sges: &[Sge]) {
        let (iova, len) = (sges.first().map_or(0, |sge| sge.iova), Sge::total(sges));
        self.add(track, || What::ReceivePosted { wr_id, iova, len });
    }

    pub fn noted(&self, qpn: Qpn, note: Note) {
        self.add(Track::Qp(qpn.get()), || match note {
            Note::Sent { index, psn } => What::Sent { index: index.get(), psn: psn.get() },
            Note::Answered { index } => What::Answered { index: index.get() },
            Note::Continued { len } => What::Continued { len },
            Note::Served { from, psn, opcode, iova, len } => What::Served {
                from: from.get(),
                psn: psn.map(|psn| psn.get()),
                opcode: opcode.to_string(),
                iova,
                len,
            },
        });
    }

    pub fn polled(&self, &Completion { wr_id, qpn, status, opcode, len, .. }: &Completion) {
        self.add(Track::Qp(qpn.get()), || What::Polled {
            wr_id,
            opcode: opcode.to_string(),
            is_receive: opcode.is_receive(),
            status: status.to_string(),
            len,
        });
    }
}
