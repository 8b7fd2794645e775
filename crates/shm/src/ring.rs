//! A ring with one producer and one consumer, in memory that both map.
//!
//! A record is a slot, which the consumer polls by the stamp in its first word, so a small message
//! costs one cache line. A payload too long for its slot goes to a bulk area, where both sides
//! work out its place from the stamps alone. Slots never hold old payload where a stamp is read.
//!
//! A link's request ring has a third party. The peer is only its *reader*, and leaves the records in
//! place. The sender's own process consumes each once it knows the result.

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};

pub const HEADER_WORDS: usize = 5;
pub type Header = [u64; HEADER_WORDS];

/// Two cache lines, since processors fetch them in pairs.
const SLOT_WORDS: usize = 16;
const LINE: u32 = 64;
const INLINE_LEN: u32 = 8 * (SLOT_WORDS - 1 - HEADER_WORDS) as u32;

/// Written by the consumer: its [`Position`].
const TAIL: usize = 0;
/// Written by the producer: while it waits for room, `WAITING` and the slots consumed until then.
const STALL: usize = SLOT_WORDS;
const WAITING: u64 = 1 << 32;
/// Beside `WAITING`: the stall holds up more than one sender.
const CONTENDED: u64 = 1 << 33;
/// Written by a reader that goes ahead of the consumer, if there is one: its [`Count`].
const READ: usize = 2 * SLOT_WORDS;
/// Written by a producer that calls `mark_written`: its [`Count`], which may lag.
const WRITTEN: usize = 3 * SLOT_WORDS;
const FIRST_SLOT: usize = 4 * SLOT_WORDS;

/// In a stamp: the payload is at the start of the bulk area, although it would have fitted before the end.
const RESTART: u64 = 1 << 63;

/// The other side has written something that no record can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// Slots and bulk bytes since the start, wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    slots: u32,
    bulk: u32,
}

/// Records since the start, wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count(pub u32);

impl Count {
    #[inline]
    pub fn precedes(self, other: Self) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }

    #[inline]
    pub fn plus(self, records: u32) -> Self {
        Self(self.0.wrapping_add(records))
    }

    #[inline]
    pub fn later(self, other: Self) -> Self {
        if self.precedes(other) { other } else { self }
    }
}

impl Position {
    #[inline]
    pub fn count(self) -> Count {
        Count(self.slots)
    }

    fn pack(self) -> u64 {
        u64::from(self.slots) | u64::from(self.bulk) << 32
    }

    fn unpack(word: u64) -> Self {
        Self { slots: word as u32, bulk: (word >> 32) as u32 }
    }
}

/// The producer's private state.
#[derive(Debug, Default)]
pub struct Producer {
    head: Position,
    /// The consumer's position when last read. It is read again only for lack of room.
    tail: Position,
    /// It keeps to about this much of the bulk area, so that the rest takes up no memory.
    pub bulk_limit: Option<u32>,
}

/// Room for one record. Dropping it instead of publishing it leaves the ring as it was.
pub struct Reservation<'a> {
    slot: &'a [AtomicU64; SLOT_WORDS],
    pub payload: &'a [AtomicU64],
    len: u32,
    restarts: bool,
    after: Position,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub header: Header,
    pub payload: &'a [AtomicU64],
    pub len: u32,
    pub after: Position,
}

/// A ring of `SLOTS` records and `BULK` bytes, both powers of two. It starts as all zeros.
#[derive(Clone, Copy)]
pub struct Ring<'a, const SLOTS: u32, const BULK: u32>(&'a [AtomicU64]);

impl<'a, const SLOTS: u32, const BULK: u32> Ring<'a, SLOTS, BULK> {
    const FIRST_BULK: usize = FIRST_SLOT + SLOTS as usize * SLOT_WORDS;
    pub const WORDS: usize = Self::FIRST_BULK + BULK as usize / 8;
    /// A longer payload might not fit even an empty ring.
    pub const MAX_LEN: u32 = BULK / 2;

    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(&words[..Self::WORDS])
    }

    #[inline]
    fn slot(self, index: u32) -> &'a [AtomicU64; SLOT_WORDS] {
        &self.0[FIRST_SLOT..Self::FIRST_BULK].as_chunks().0[(index % SLOTS) as usize]
    }

    /// Where the payload of a record at `at` lies, and where the next record is.
    #[inline(always)]
    fn place(self, at: Position, len: u32, restarts: bool) -> (&'a [AtomicU64], Position) {
        let slots = at.slots.wrapping_add(1);
        if len <= INLINE_LEN {
            return (&self.slot(at.slots)[1 + HEADER_WORDS..], Position { slots, ..at });
        }
        let (size, until_end) = (len.next_multiple_of(LINE), BULK - at.bulk % BULK);
        let start = at.bulk.wrapping_add(if size > until_end || restarts { until_end } else { 0 });
        let words = &self.0[Self::FIRST_BULK + (start % BULK) as usize / 8..][..size as usize / 8];
        (words, Position { slots, bulk: start.wrapping_add(size) })
    }

    /// A payload is never put where even an empty ring would have no room for it.
    #[inline(always)]
    fn should_restart(producer: &Producer, len: u32) -> bool {
        let (offset, size) = (producer.head.bulk % BULK, len.next_multiple_of(LINE));
        len > INLINE_LEN
            && producer.bulk_limit.is_some_and(|limit| offset + size > limit && size <= offset)
    }

    /// Whether a record of `len` bytes fits. If not, the consumer is asked to
    /// ring once it has made room, and [`Self::has_new_room`] will tell.
    #[inline(always)]
    pub fn has_room(self, producer: &mut Producer, len: u32) -> bool {
        assert!(len <= Self::MAX_LEN);
        let (_, end) = self.place(producer.head, len, Self::should_restart(producer, len));
        Self::fits(end, producer.tail) || self.look_for_room(producer, end)
    }

    #[inline]
    fn fits(end: Position, tail: Position) -> bool {
        end.slots.wrapping_sub(tail.slots) <= SLOTS && end.bulk.wrapping_sub(tail.bulk) <= BULK
    }

    fn look_for_room(self, producer: &mut Producer, end: Position) -> bool {
        producer.tail = self.tail();
        if !Self::fits(end, producer.tail) {
            // An earlier stall that has not been seen to yet keeps its place.
            if self.0[STALL].load(Relaxed) == 0 {
                self.0[STALL].store(WAITING | u64::from(producer.tail.slots), Relaxed);
            }
            // Pairs with the fence before `producer_waits`: one side sees the other's store.
            fence(SeqCst);
            producer.tail = self.tail();
        }
        Self::fits(end, producer.tail)
    }

    #[inline]
    fn tail(self) -> Position {
        Position::unpack(self.0[TAIL].load(Acquire))
    }

    #[inline(always)]
    pub fn reserve(self, producer: &mut Producer, len: u32) -> Option<Reservation<'a>> {
        self.has_room(producer, len).then(|| self.reserve_if_known(producer, len))?
    }

    /// Like [`Self::reserve`], without a look at the consumer.
    #[inline(always)]
    pub fn reserve_if_known(self, producer: &Producer, len: u32) -> Option<Reservation<'a>> {
        self.reserve_at(producer, len, Self::should_restart(producer, len))
    }

    /// Succeeds if [`Self::has_room`] has, for at least `len`.
    #[inline(always)]
    pub fn reserve_promised(self, producer: &Producer, len: u32) -> Option<Reservation<'a>> {
        self.reserve_if_known(producer, len).or_else(|| self.reserve_at(producer, len, false))
    }

    #[inline(always)]
    fn reserve_at(self, producer: &Producer, len: u32, restarts: bool) -> Option<Reservation<'a>> {
        assert!(len <= Self::MAX_LEN);
        let (payload, after) = self.place(producer.head, len, restarts);
        let slot = self.slot(producer.head.slots);
        Self::fits(after, producer.tail).then_some(Reservation {
            slot,
            payload,
            len,
            restarts,
            after,
        })
    }

    /// The slot `ahead` records after the next one to be written, if it is known to be free.
    #[inline]
    pub fn free_slot(self, producer: &Producer, ahead: u32) -> Option<&'a AtomicU64> {
        let index = producer.head.slots.wrapping_add(ahead);
        (index.wrapping_sub(producer.tail.slots) < SLOTS).then(|| &self.slot(index)[0])
    }

    /// The slot `ahead` records after the next one to be read.
    #[inline]
    pub fn later_slot(self, consumer: Position, ahead: u32) -> &'a AtomicU64 {
        &self.slot(consumer.slots.wrapping_add(ahead))[0]
    }

    /// Lets a reader learn how many records there are without touching the slots still to come.
    #[inline]
    pub fn mark_written(self, producer: &Producer) {
        self.0[WRITTEN].store(producer.head.slots.into(), Release);
    }

    #[inline]
    pub fn written_count(self) -> Count {
        Count(self.0[WRITTEN].load(Acquire) as u32)
    }

    /// For a reader that has passed all records before `position`, and leaves them in the ring.
    #[inline]
    pub fn mark_read(self, position: Position) {
        self.0[READ].store(position.slots.into(), Release);
    }

    #[inline]
    pub fn read_count(self) -> Count {
        Count(self.0[READ].load(Acquire) as u32)
    }

    /// How far the reader has come, if it has not read everything.
    pub fn backlog_at(self, producer: &Producer) -> Option<Count> {
        Some(self.read_count()).filter(|read| *read != producer.head.count())
    }

    /// Whether the producer waits for room. The consumer asks after consuming and a fence.
    #[inline]
    pub fn producer_waits(self) -> bool {
        self.0[STALL].load(Relaxed) != 0
    }

    /// Whether the producer waits, and the consumer has moved since it began to.
    #[inline]
    pub fn has_new_room(self) -> bool {
        let stall = self.0[STALL].load(Relaxed);
        stall != 0 && stall as u32 != self.tail().slots
    }

    /// For a producer that waits: tells the consumer that this holds up more than one sender.
    pub fn mark_contended(self) {
        self.0[STALL].store(self.0[STALL].load(Relaxed) | CONTENDED, Relaxed);
    }

    pub fn is_contended(self) -> bool {
        self.0[STALL].load(Relaxed) & CONTENDED != 0
    }

    /// For the producer, before it tries again.
    pub fn stop_waiting(self) {
        self.0[STALL].store(0, Relaxed);
    }

    #[inline]
    pub fn has_record(self, consumer: Position) -> bool {
        self.slot(consumer.slots)[0].load(Acquire) as u32 == consumer.slots.wrapping_add(1)
    }

    /// The next record. Its payload stays in place until it is consumed.
    #[inline(always)]
    pub fn peek(self, consumer: Position) -> Result<Option<Record<'a>>, Corrupt> {
        let slot = self.slot(consumer.slots);
        let stamp = slot[0].load(Acquire);
        if stamp as u32 != consumer.slots.wrapping_add(1) {
            return Ok(None);
        }
        let len = ((stamp & !RESTART) >> 32) as u32;
        if len > Self::MAX_LEN {
            return Err(Corrupt);
        }
        let (payload, after) = self.place(consumer, len, stamp & RESTART != 0);
        let header = std::array::from_fn(|index| slot[1 + index].load(Relaxed));
        Ok(Some(Record { header, payload, len, after }))
    }

    #[inline]
    pub fn consume(self, consumer: &mut Position, record: &Record) {
        *consumer = record.after;
        self.0[TAIL].store(consumer.pack(), Release);
    }
}

impl Reservation<'_> {
    #[inline(always)]
    pub fn publish(self, producer: &mut Producer, header: Header) {
        for (word, value) in self.slot[1..].iter().zip(header) {
            word.store(value, Relaxed);
        }
        let restart = if self.restarts { RESTART } else { 0 };
        self.slot[0]
            .store(u64::from(self.after.slots) | u64::from(self.len) << 32 | restart, Release);
        producer.head = self.after;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    type Small<'a> = Ring<'a, 8, 1024>;

    fn memory() -> Vec<AtomicU64> {
        (0..Small::WORDS).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn records_of_any_length_come_out_whole_and_in_order() {
        let is_touched = |memory: &[AtomicU64]| {
            memory[Small::WORDS - 16..].iter().any(|it| it.load(Relaxed) != 0)
        };
        assert!(is_touched(&stream(513, None)));
        // A record that is longer than the limit must still get through.
        stream(513, Some(256));
        assert!(is_touched(&stream(257, None)) && !is_touched(&stream(257, Some(256))));
    }

    /// Sends records shorter than `bound`, and returns the ring's memory.
    fn stream(bound: u64, bulk_limit: Option<u32>) -> Vec<AtomicU64> {
        let memory = memory();
        let ring = Small::new(&memory);
        // Starts just before both counters wrap.
        let start = Position { slots: u32::MAX - 20, bulk: u32::MAX - 4095 };
        memory[TAIL].store(start.pack(), Relaxed);
        let (mut producer, mut consumer) =
            (Producer { head: start, tail: start, bulk_limit }, start);
        let mut waiting = VecDeque::new();
        for serial in 0..5000_u64 {
            let len = (serial * serial * 31 % bound) as u32 >> (serial % 4);
            let words = len.div_ceil(8) as usize;
            while !ring.has_room(&mut producer, len) {
                assert!(ring.producer_waits() && !ring.has_new_room());
                let (serial, len, words) = waiting.pop_front().expect("an empty ring has room");
                let record = ring.peek(consumer).unwrap().unwrap();
                assert_eq!((record.header, record.len), ([serial; HEADER_WORDS], len));
                assert!(record.payload[..words].iter().all(|word| word.load(Relaxed) == serial));
                ring.consume(&mut consumer, &record);
                assert!(ring.has_new_room());
                ring.stop_waiting();
            }
            let reservation = ring.reserve(&mut producer, len).unwrap();
            reservation.payload[..words].iter().for_each(|word| word.store(serial, Relaxed));
            reservation.publish(&mut producer, [serial; HEADER_WORDS]);
            waiting.push_back((serial, len, words));
        }
        memory
    }

    #[test]
    fn an_impossible_length_is_refused() {
        let memory = memory();
        memory[FIRST_SLOT].store(1 | 513 << 32, Relaxed);
        assert!(Small::new(&memory).peek(Position::default()).is_err());
    }
}
