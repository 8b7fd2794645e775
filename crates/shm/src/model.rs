//! The ring, the doorbell and revocation under every interleaving that loom finds. A lost wake-up shows as a
//! deadlock, and a missing ordering as a stale value.

use std::sync::Arc;

use loom::sync::atomic::Ordering::{Relaxed, SeqCst};
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use os::thread::Tid;
use queue::{Address, Key, PdId, Remote};
use wire::{Qpn, Slot};

use crate::descriptor::{Chunk, CopyDescriptor, Revoked};
use crate::doorbell::Doorbell;
use crate::offer::{Offer, OfferWords, Outcome, Transfer};
use crate::ring::{HEADER_WORDS, Position, Producer, Ring};
use crate::stand_ins::explore;

/// Holds two records, or two bulk payloads.
type Tiny<'a> = Ring<'a, 2, 256>;
const BULK_LEN: u32 = 100;
const PEER: Slot = Slot::new(1).unwrap();

fn words(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

/// A process, with a flag in place of the socket that wakes it.
struct Process {
    doorbell: Vec<AtomicU64>,
    woken: Mutex<bool>,
    changed: Condvar,
}

impl Process {
    fn new() -> Self {
        Self { doorbell: words(Doorbell::WORDS), woken: Mutex::new(false), changed: Condvar::new() }
    }

    fn doorbell(&self) -> Doorbell<'_> {
        Doorbell::new(&self.doorbell)
    }

    fn ring(&self) {
        self.doorbell().ring(PEER, || {
            *self.woken.lock().unwrap() = true;
            self.changed.notify_one();
        });
    }

    /// What the background thread does, until the peer is active and `has_work`.
    fn sleep_until(&self, has_work: impl Fn() -> bool) {
        loop {
            self.doorbell().ask_for_wake_up(false);
            if self.doorbell().active(1).any(|_| has_work()) {
                return self.doorbell().stay_awake();
            }
            let mut woken = self.woken.lock().unwrap();
            while !std::mem::take(&mut *woken) {
                woken = self.changed.wait(woken).unwrap();
            }
        }
    }
}

fn try_send(ring: Tiny, producer: &mut Producer, serial: u64, len: u32) -> bool {
    let Some(reservation) = ring.reserve(producer, len) else { return false };
    reservation.payload[0].store(serial, Relaxed);
    reservation.publish(producer, [serial; HEADER_WORDS]);
    true
}

fn try_receive(ring: Tiny, consumer: &mut Position, serial: u64) -> bool {
    let Some(record) = ring.peek(*consumer).unwrap() else { return false };
    assert_eq!(record.header, [serial; HEADER_WORDS]);
    assert_eq!(record.payload[0].load(Relaxed), serial);
    ring.consume(consumer, &record);
    true
}

#[test]
fn records_arrive_whole_while_the_ring_wraps() {
    for len in [8, BULK_LEN] {
        explore(move || {
            let memory = Arc::new(words(Tiny::WORDS));
            let shared = memory.clone();
            let sender = thread::spawn(move || {
                let mut producer = Producer::default();
                (1..=3).take_while(|&n| try_send(Tiny::new(&shared), &mut producer, n, len)).count()
            });
            let (ring, mut consumer) = (Tiny::new(&memory), Position::default());
            let early = (1..=3).take_while(|&n| try_receive(ring, &mut consumer, n)).count();
            let sent = sender.join().unwrap();
            assert!(sent >= 2);
            assert!((early + 1..=sent).all(|n| try_receive(ring, &mut consumer, n as u64)));
            assert!(!ring.has_record(consumer));
        });
    }
}

#[test]
fn a_consumer_that_dismisses_its_peer_and_sleeps_is_woken() {
    explore(|| {
        let shared = Arc::new((words(Tiny::WORDS), Process::new()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let mut producer = Producer::default();
            for serial in 1..=2 {
                assert!(try_send(Tiny::new(&theirs.0), &mut producer, serial, 8));
                theirs.1.ring();
            }
        });
        let (ring, process, mut consumer) = (Tiny::new(&shared.0), &shared.1, Position::default());
        for serial in 1..=2 {
            process.doorbell().dismiss(&[PEER], false, |_| ring.has_record(consumer));
            process.sleep_until(|| ring.has_record(consumer));
            assert!(try_receive(ring, &mut consumer, serial));
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_producer_that_waits_for_room_is_woken() {
    explore(|| {
        let shared = Arc::new((words(Tiny::WORDS), Process::new()));
        let (ring, process, mut producer) = (Tiny::new(&shared.0), &shared.1, Producer::default());
        assert!((1..=2).all(|serial| try_send(ring, &mut producer, serial, BULK_LEN)));
        let theirs = shared.clone();
        let receiver = thread::spawn(move || {
            let ring = Tiny::new(&theirs.0);
            assert!(try_receive(ring, &mut Position::default(), 1));
            fence(SeqCst);
            if ring.producer_waits() {
                theirs.1.ring();
            }
        });
        while !try_send(ring, &mut producer, 3, BULK_LEN) {
            process.sleep_until(|| ring.has_new_room());
            ring.stop_waiting();
        }
        receiver.join().unwrap();
    });
}

/// Peers ring without a fence while polls are announced. Arming a CQ or the end of the lease must
/// not miss such a ring.
#[test]
fn work_that_came_during_a_lease_is_seen_before_sleeping() {
    for dismisses in [false, true] {
        explore(move || {
            let shared = Arc::new((words(Tiny::WORDS), Process::new()));
            let (ring, process, consumer) = (Tiny::new(&shared.0), &shared.1, Position::default());
            process.ring();
            assert!(process.doorbell().announce_polling());
            let theirs = shared.clone();
            let sender = thread::spawn(move || {
                assert!(try_send(Tiny::new(&theirs.0), &mut Producer::default(), 1, 8));
                theirs.1.ring();
            });
            if dismisses {
                process.doorbell().dismiss(&[PEER], true, |_| ring.has_record(consumer));
            }
            process.sleep_until(|| ring.has_record(consumer));
            sender.join().unwrap();
        });
    }
}

#[test]
fn no_direct_copy_lands_after_its_revocation() {
    const KEY: Key = Key(7);
    fn descriptor(words: &[AtomicU64]) -> CopyDescriptor<'_> {
        CopyDescriptor {
            range: words.first_chunk().unwrap(),
            subject: &words[2],
            copier: &words[3],
        }
    }
    explore(|| {
        let shared = Arc::new((words(4), AtomicU64::new(1), AtomicU64::new(0)));
        let theirs = shared.clone();
        let copier = thread::spawn(move || {
            let (descriptor, is_granted, memory) = (descriptor(&theirs.0), &theirs.1, &theirs.2);
            let (start, qpn, thread) = (Address(8), Qpn::new(2), Tid(3));
            descriptor.announce(Chunk { start, len: 8, qpn, key: KEY, serial: 1, thread }, || {
                if is_granted.load(Relaxed) != 0 && descriptor.range[1].load(Relaxed) != 0 {
                    memory.store(1, Relaxed);
                }
            });
        });
        let (is_granted, memory) = (&shared.1, &shared.2);
        is_granted.store(0, Relaxed);
        fence(SeqCst);
        descriptor(&shared.0).quiesce(Revoked::Region(KEY));
        memory.store(2, Relaxed);
        copier.join().unwrap();
        assert_eq!(memory.load(Relaxed), 2);
    });
}

#[test]
fn an_offered_half_is_copied_once_and_its_requester_hears_of_it() {
    fn offer_in(words: &[AtomicU64]) -> OfferWords<'_> {
        OfferWords(words.first_chunk().unwrap())
    }
    explore(|| {
        let shared = Arc::new((words(OfferWords::WORDS), Process::new(), AtomicU64::new(0)));
        let (words, place) = (offer_in(&shared.0), Remote { iova: 8, key: Key(7) });
        let offer = Offer {
            transfer: Transfer::Read,
            requester: Qpn::new(2),
            epoch: 3,
            pd: PdId(4),
            local: place,
            responder: Qpn::new(5),
            remote: place,
            len: 6,
        };
        let theirs = shared.clone();
        let peer = thread::spawn(move || {
            let Some(taken) = offer_in(&theirs.0).take(1) else { return false };
            assert_eq!(taken, offer);
            theirs.2.store(1, Relaxed);
            if offer_in(&theirs.0).finish(Outcome::Copied) {
                theirs.1.ring();
            }
            true
        });
        words.open(&offer, 0);
        let outcome = words.outcome_or_await().or_else(|| {
            shared.1.sleep_until(|| words.has_news());
            assert_eq!(words.take_news(), Some(offer.requester));
            words.outcome()
        });
        let is_copied = outcome.unwrap() == Outcome::Copied;
        assert_eq!(shared.2.load(Relaxed) == 1, is_copied);
        assert_eq!(peer.join().unwrap(), is_copied);
    });
}
