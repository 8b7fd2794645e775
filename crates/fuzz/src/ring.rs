//! A local link: two QPs use it, and the fuzzer scribbles on its memory.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use os::mapping::{Mapping, Sharing};
use os::memory::address_of;
use queue::{
    Access, Address, Atomic, Fault, Key, Memory, PdId, QueuePair, Region, SendRequest, Span,
};
use shm::{ConnHeader, Endpoint, HeaderTemplate, Introduction, Link, Receiver, Urgency};
use sim::host::{Host, KEY};
use transport::roce::Connection;
use wire::Slot;

use crate::Input;
use crate::packets::{MEMORY, PAIRING, request};

const WORDS: usize = MEMORY as usize / 8;

static ENDPOINT: LazyLock<(Endpoint, [OwnedFd; 2])> = LazyLock::new(|| {
    let (_, spare, regions) = memory::RegionTable::create().unwrap();
    let (endpoint, doorbell) = Endpoint::new(spare).unwrap();
    (endpoint, [doorbell, regions])
});

/// A region between two guards of its size.
struct Guarded([AtomicU64; 3 * WORDS]);

impl Memory for Guarded {
    fn region(&self, key: Key) -> Option<Region> {
        #[expect(unsafe_code)]
        // SAFETY: these are atomic words, and the key is good only while we have them.
        let memory = unsafe { Span::new(Address(address_of(&self.0[WORDS])), MEMORY.into()) };
        (key == KEY).then_some(Region { pd: PdId(1), access: Access::all(), memory, iova: 0 })
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault> {
        memory::read(from, into)
    }

    fn write(&self, to: Span, bytes: &[u8]) -> Result<(), Fault> {
        memory::write(to, bytes)
    }

    fn atomic(&self, word: Span, operation: Atomic) -> Result<u64, Fault> {
        memory::atomic(word, operation)
    }
}

struct End {
    link: Arc<Link>,
    receiver: Receiver,
    conn_header: ConnHeader,
    qp: QueuePair,
    transport: Connection,
}

impl End {
    fn new(side: usize, socket: OwnedFd, shared: &OwnedFd) -> Self {
        let ((endpoint, files), shared) = (&*ENDPOINT, shared.try_clone().unwrap());
        let [own_slot, peer_slot] = [1 + side, 2 - side].map(|slot| Slot::new(slot).unwrap());
        let peer = Introduction {
            own_slot,
            peer_slot,
            first: side == 0,
            peer_info: &[],
            files,
            socket,
            shared,
        };
        let (qp, transport) = Host::new(side, false, &[PAIRING]).qps.remove(0);
        let (source, destination) = (qp.qpn(), qp.qpn());
        let conn_header =
            ConnHeader { source, destination, reliable: true, ..ConnHeader::default() };
        Self {
            link: endpoint.link(peer).unwrap(),
            receiver: Receiver::default(),
            conn_header,
            qp,
            transport,
        }
    }

    fn drain(&mut self, urgency: Urgency, memory: &Guarded, now: Instant) {
        let Self {
            link,
            receiver,
            conn_header,
            qp,
            transport: Connection { requester, responder, .. },
        } = self;
        receiver.has_work(link, urgency);
        for _ in 0..16 {
            let mut handle = |it: &shm::RequestResult| {
                it.payload.reason();
                requester.on_response(qp, it.response, &it.payload, memory, &now);
            };
            if receiver.has_response(link) {
                receiver.take_response(link, handle);
            } else if let Some(Some(run)) = receiver.take_acknowledged(link) {
                handle(&run.into());
            }
            if let Some(Some(send)) = receiver.whole_send(link)
                && let Some((psn, last_packet, payload)) =
                    send.open(&HeaderTemplate::new(conn_header))
                && responder.on_express(qp, psn, last_packet, &payload, memory).is_some()
            {
                receiver.pass_express(link, &send);
            } else if let Some(incoming) = receiver.request(link) {
                if let Some(from) = incoming.conn_header() {
                    let (request, payload) = incoming.request(from.mtu);
                    responder.on_request(
                        qp,
                        &request,
                        &payload,
                        &mut receiver.responses(link, &from),
                        memory,
                    );
                    responder.waive_acknowledgement();
                } else {
                    incoming.datagram();
                }
                receiver.pass_request(&incoming);
                receiver.acknowledge(link);
            }
        }
        receiver.finish(link, true);
    }
}

pub fn ring(input: &[u8]) {
    let (mut input, now) = (Input(input), Instant::now());
    let memory = &Guarded(std::array::from_fn(|at| u64::from(at / WORDS == 1).into()));
    let (shared, file) = Mapping::create("fuzz", Link::SHARED_LEN, Sharing::Writable).unwrap();
    let sockets = os::unix::pair().unwrap();
    let mut ends = [End::new(0, sockets.0, &file), End::new(1, sockets.1, &file)];

    while let Some(step) = input.next_step() {
        let end = &mut ends[usize::from(step >> 7)];
        match step % 8 {
            0 => {
                let (operation, sge) = request(&mut input);
                let _ = end.qp.post_send(
                    &SendRequest { operation, sges: &[sge], ..Default::default() },
                    memory,
                );
            }
            1 => drop(end.qp.post_receive(0, &[request(&mut input).1])),
            2 => end.drain(Urgency::Now, memory, now),
            3 => end.drain(Urgency::Soon, memory, now),
            kind => {
                // A ring's positions, or one of its first twelve slots.
                let ring = usize::from(step >> 6) * shared.words().len() / 4;
                let word = &shared.words()[ring + usize::from(input.byte())];
                match kind {
                    4 => word.store(u64::from_le_bytes(input.array()), Relaxed),
                    _ => drop(
                        word.fetch_xor(u64::from(input.byte()) << (input.byte() % 64), Relaxed),
                    ),
                }
            }
        }
        let offered = &mut None;
        let sender = &mut end.link.sender(&end.conn_header, memory, offered);
        end.transport.requester.transmit(&mut end.qp, sender, memory, &now);
    }
    let mut guards = memory.0[..WORDS].iter().chain(&memory.0[2 * WORDS..]);
    assert!(guards.all(|word| word.load(Relaxed) == 0));
}
