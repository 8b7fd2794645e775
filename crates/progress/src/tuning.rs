//! The constants that trade one kind of speed for another. None of them decides a completion's
//! status. Each names the row of `scripts/bench` that it serves, so change one only with that row
//! measured.

use std::ops::RangeInclusive;
use std::time::Duration;

// Turns

/// What a QP may send on the local link before the others get a turn. It is also the longest direct
/// copy, and so bounds how long a revocation waits. Rows: WRITE stream, 1 MiB; ping-pong beside a stream.
pub const BYTES_PER_TURN: u32 = 1 << 20;
/// What a poll takes from one local peer. Row: SEND stream, 8 B.
pub const REQUESTS_PER_POLL: u32 = 64;
/// Reads of the UDP socket in one turn. Row: wire WRITE stream.
pub const READS_PER_TURN: usize = 16;
/// A turn also ends after this many bytes, read or sent in answer. A longer poll would be taken for
/// a pause between polls. Row: ping-pong beside a stream, on the wire.
pub const WIRE_BYTES_PER_TURN: u32 = 192 << 10;
/// The QPs that send to one remote host in one turn. Row: 1,000 busy QPs on the wire.
pub const TURNS_PER_HOST: usize = 64;
/// The timers that fire before the background thread looks at its peers again. Row: a ping-pong
/// beside 100 QPs that are out of receives.
pub const ALARMS_PER_TURN: usize = 32;

// Polling

/// A thread reads the clock once in so many polls. Row: SEND latency.
pub const POLLS_PER_SAMPLE: u32 = 16;
/// That takes as long as several polls. So if they come within this time, it is once in so many.
pub const GAP_OF_QUICK_POLLS: Duration = Duration::from_nanos(150);
pub const QUICK_POLLS_PER_SAMPLE: u32 = 128;
/// Those polls stand for at most this much time, besides the work that they did. A thread that
/// polls less often serves peers worse than the background thread would. Row: a target that polls every 500 µs.
pub const COVERED_BY_SAMPLE: Duration = Duration::from_micros(100);
/// After finding nothing for this long, a poll wakes the local peers that have not read its
/// requests. It is longer than their background thread's look at a lease, which would otherwise cause
/// a second look each time. Rows: WRITE latency without direct copies; SEND stream, 8 B.
pub const NUDGE_AFTER: Duration = Duration::from_micros(10);
/// After finding nothing for this long, a poll may give up its core. Row: SEND latency on one core.
pub const YIELD_AFTER: Duration = Duration::from_micros(20);
/// It does so after this long if its last yield let another thread run and yield back, which takes
/// longer than this too. Rows: SEND latency on one core; eight processes on two cores.
pub const YIELD_AFTER_ON_SHARED_CORE: Duration = Duration::from_micros(2);
/// A thread that polls again within this time does nothing in between.
pub const GAP_OF_SPIN: Duration = Duration::from_nanos(300);
/// One that takes longer than this surely does. In between, it may be polling other things.
pub const GAP_OF_WORK: Duration = Duration::from_micros(10);
/// A yield that takes longer than this has given the core to a thread that does not yield back.
pub const COSTLY_YIELD: Duration = Duration::from_micros(200);

// Waiting for events. Row: SEND latency with events.

/// A thread whose last wait was shorter than this spins before it sleeps.
pub const SHORT_WAIT_FOR_EVENT: Duration = Duration::from_micros(60);
/// It spins at most this long, which covers a peer's waking up.
pub const LONGEST_SPIN_FOR_EVENT: Duration = Duration::from_micros(100);
/// After a spin in vain, so many waits sleep at once.
pub const WAITS_BETWEEN_SPINS: RangeInclusive<u32> = 32..=1024;

// The background thread

/// How often it checks that the polls go on, while it leaves the work to them. Row: SEND latency.
pub const LEASE: Duration = Duration::from_millis(1);
/// The longest that it refuses a lease to polls which keep stopping without notice. Row: wire WRITE latency.
pub const LONGEST_LEASE_BAN: Duration = Duration::from_millis(128);
/// Polls whose last lease has held nobody up earn the next in this time. Row: eight processes on two cores.
pub const QUICK_LEASE_AFTER: Duration = Duration::from_micros(125);
/// How long it stays awake for a peer's next request, while the application is away. Row: READ
/// latency on the wire.
pub const LINGER: Duration = Duration::from_micros(30);
/// In a stream it stays as long as it has worked, up to this. Each time that it sleeps, the kernel
/// may wake it on the sender's core. Row: a target that polls every 500 µs.
pub const LONGEST_LINGER: Duration = Duration::from_millis(1);
/// After so much work without sleeping, it is serving a stream. The same row.
pub const WORK_OF_STREAM: Duration = Duration::from_micros(250);
/// How often polls stop looking at local peers that have gone quiet, which costs a barrier on every
/// core of the host. Row: latency beside idle peers.
pub const QUIET_PEER_CHECK: Duration = Duration::from_millis(50);

// Streams of posts

/// Posts that follow each other within so many processor ticks are a stream. Row: WRITE stream, 8 B.
pub const STREAM_GAP_TICKS: u64 = 2000;
/// From this score on, the peer is offered half of a direct copy. Row: WRITE stream, 64 KiB.
pub const STREAM_SHARES_COPIES: u16 = 4;
/// From this score on, packets wait to leave together. Row: wire SEND stream, 8 B.
pub const STREAM_GATHERS_PACKETS: u16 = 64;
/// From this score on, short WRITEs take the ring. Row: WRITE stream, 8 B.
pub const STREAM_PREFERS_RING: u16 = 256;

// The local link

/// The longest record in a ring. The reader copies one while the writer copies the next. Row: SEND
/// stream, 64 KiB.
pub const FRAGMENT: u32 = 32 << 10;
/// Each look at how far the peer has read makes its next update wait for the cache line. So polls
/// leave this many processor ticks between looks. Row: SEND stream, 8 B.
pub const TICKS_BETWEEN_LOOKS: u64 = 1000;
/// They leave more after a request, because the next is likely to say it. Row: SEND latency.
pub const TICKS_AFTER_REQUEST: u64 = 4000;
/// A round trip this short shows that cache lines move quickly. It then pays to look at once, and to
/// complete the send while the peer prepares its answer. The same row.
pub const TICKS_OF_QUICK_ROUND_TRIP: u64 = 1900;
pub const TICKS_BETWEEN_QUICK_LOOKS: u64 = 100;
/// A reader that keeps up with a stream takes each slot from under its writer, and halves the rate
/// of both. So it reads in batches, which begin at least this far apart. Row: SEND stream, 8 B.
pub const TICKS_BETWEEN_BATCHES: u64 = 4000;
/// How many slots ahead each end asks for cache lines. Row: SEND stream, 8 B.
pub const READER_PREFETCH: u32 = 8;
pub const WRITER_PREFETCH: u32 = 6;
/// In a stream, a WRITE up to this long is quicker through the ring. Row: WRITE stream, 8 B.
pub const SHORT_WRITE: u32 = 1 << 10;
/// From this length on, a request waits until it can be copied directly. Row: WRITE stream, 64 KiB.
pub const LONG_DIRECT_COPY: u32 = 16 << 10;
/// From this length on, so does one that takes a receive. A ring could not hold it, so its sender has
/// to wait for the receiver either way. Beyond the caches, pinning each page makes the ring quicker
/// again. Rows: SEND stream, 1 MiB; huge SENDs.
pub const LONG_SEND: RangeInclusive<u32> = 512 << 10..=64 << 20;
/// Those are timed over so many bytes, since the ring may be quicker all the same. The same row.
pub const BYTES_PER_TIMING: u32 = 4 << 20;
/// The way that is not in use is tried after so many timings, and then once for each so many.
pub const TIMINGS_BEFORE_FIRST_TRIAL: u32 = 16;
pub const TIMINGS_PER_TIMING_OF_TRIAL: u32 = 48;
/// The speed of direct copies changes little. So they are tried this many times more rarely, for as
/// long as the ring beats their last timing.
pub const RARER_TRIALS_OF_DIRECT_COPIES: u32 = 8;
/// In a stream, the peer is offered half of a direct copy this long, or of a shorter one whose last
/// word needs no system call of its own. Row: WRITE stream, 64 KiB.
pub const SHARED_IN_STREAM: u32 = 192 << 10;
pub const SHARED_IF_RELAXED: u32 = 64 << 10;
/// Otherwise it must be so long that the half takes longer than [`LINGER`]. Row: WRITE stream, 1 MiB.
pub const SHARED_SINGLY: u32 = 768 << 10;
/// The requester takes this much more than half, since the peer begins later. Row: WRITE stream, 64 KiB.
pub const HEAD_START: u32 = 6 << 10;
/// A second system call, and perhaps a wake-up. Rows of this and the next two: WRITE stream, 64 KiB;
/// 64 KiB on one core.
pub const COST_OF_UNTAKEN_OFFER: Duration = Duration::from_micros(4);
/// What offers may cost before one is taken. It covers the peer's waking up.
pub const TRIAL_OF_OFFERS: Duration = Duration::from_micros(80);
/// Offers outlast one time slice for which the peer has lost its core.
pub const MOST_SAVED_BY_OFFERS: Duration = Duration::from_millis(5);
/// A requester spins for the peer's half for so many ticks, and one more for each 8 bytes. Row:
/// WRITE stream, 64 KiB.
pub const TICKS_AWAITING_HALF: u64 = 15_000;
/// After this long it takes the half back, as from a peer that is stopped. A peer that has only lost
/// its core is usually back by then.
pub const WAIT_FOR_HALF: Duration = Duration::from_millis(10);
/// After copying a half, the background thread spins so long for the next. The same row.
pub const TICKS_AWAITING_OFFER: u64 = 10_000;

/// The payload that a process has on its way, shared evenly among its links. Rows: SEND stream,
/// 64 KiB; 64 processes all busy.
pub const RING_BYTES_PER_PROCESS: usize = 2 << 20;
/// An application that has no receive left, but this many completions to poll, is merely behind.
/// Row: UD SEND stream.
pub const UNPOLLED_WHEN_BEHIND: u32 = 16;
/// How long a message waits for such an application. It covers a few of the kernel's time slices.
pub const WAIT_FOR_RECEIVE: Duration = Duration::from_millis(50);

// The wire

/// The first congestion window, which fits a socket buffer of the default size. Row: 16 senders into
/// one process.
pub const INITIAL_WINDOW: u64 = 128 << 10;
/// Many senders of this much must fit one socket buffer. Row: 16 senders into one process.
pub const SMALLEST_WINDOW: u64 = 4 << 10;
/// After a CNP it stays large enough for this many bytes a microsecond, up to the second size. Senders
/// that wait long for a core would otherwise fall far behind the others. The same row.
pub const LEAST_RATE: u64 = 8;
pub const LARGEST_FOR_LEAST_RATE: u64 = 16 << 10;
/// Row: a round trip of 30 ms.
pub const LARGEST_WINDOW: u64 = 1 << 20;
/// The most that is added in a round trip, once a loss has shown how much is too much. Row: wire WRITE stream, 1 MiB.
pub const WINDOW_GROWTH: u64 = 8 << 10;
/// After a CNP a window grows by so many bytes times the square of the milliseconds since: one byte
/// for each [`ROUND_TRIP_PER_GROWTH`] of the round trip. Row: 16 senders into one process.
pub const GROWTH_AFTER_CNP: RangeInclusive<u64> = 4..=512;
pub const ROUND_TRIP_PER_GROWTH: Duration = Duration::from_micros(50);
/// For this long after a CNP, a probe waits for some of the kernel's time slices. The same row.
pub const CONGESTED_AFTER_CNP: Duration = Duration::from_millis(250);
pub const PROBE_DELAY_WHEN_CONGESTED: Duration = Duration::from_millis(12);
/// A socket that has overflowed lately is checked for more of that after so many bytes. The same row.
pub const BYTES_BETWEEN_OVERFLOW_CHECKS: u64 = 32 << 10;

/// A read of at most so many bytes may be answered, so its ACK can wait for that. Row: wire SEND latency.
pub const LONGEST_ANSWERABLE: usize = 8 << 10;
/// An ACK waits for no more packets than this. Row: wire SEND stream, 8 B.
pub const MOST_UNACKNOWLEDGED: u32 = 16;
/// Nor for more empty polls than this. Row: wire SEND latency.
pub const EMPTY_POLLS_BEFORE_ACK: u32 = 16;
/// The background thread sends an ACK that has waited this long. Row: wire SEND latency.
pub const ACK_DELAY: Duration = Duration::from_micros(300);
/// A poll that finds a SEND after so many empty ones was spinning for it. Row: wire SEND latency.
pub const EMPTY_POLLS_OF_SPIN: u32 = 4;
/// After so many such SENDs, polls take the socket over without waiting for a lease.
pub const SPINS_TO_TAKE_SOCKET: u32 = 4;
/// Polls stop reading a socket that has been quiet for this long. Row: SEND latency beside a wire QP.
pub const QUIET_SOCKET: Duration = Duration::from_millis(100);
/// How long a sender waits after its socket was full. A default buffer lasts as long at 6 Gbit/s.
pub const FULL_SOCKET_PAUSE: Duration = Duration::from_micros(250);
