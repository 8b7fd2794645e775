//! The clock, the timers and the UDP sockets of all processes, with Linux's default buffers.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use os::udp::Received;
use wire::packet;

use super::scenario::NetworkPlan;

/// Twice `net.core.rmem_max` and `wmem_max`, which is what a socket gets when it asks for more.
const SOCKET_BUFFER: usize = 2 * 212_992;
/// What the kernel's own record of a datagram takes of that.
const OVERHEAD: usize = 768;
const SYSTEM_CALL: Duration = Duration::from_micros(1);

type Datagrams = (Received, Vec<u8>);

/// One process's part of the kernel.
struct Endpoint {
    timer: Option<Duration>,
    /// When all that it has sent will have left.
    sent_by: Duration,
    /// What fills its socket for each other process: when each packet leaves, and its length.
    unsent: BTreeMap<usize, VecDeque<(Duration, usize)>>,
    received: VecDeque<Datagrams>,
    buffer_used: usize,
    overflows: u32,
    /// A real socket pair, which holds a byte while anything has been received.
    signal: [OwnedFd; 2],
}

pub struct Kernel {
    network: NetworkPlan,
    endpoints: Vec<Endpoint>,
    /// By arrival and serial number, each with the process that it is for.
    in_flight: BTreeMap<(Duration, u64), (usize, Datagrams)>,
    serial: u64,
    trace: bool,
    /// The process that is running, and how far its thread has got.
    pub running: usize,
    pub now: Duration,
}

impl Kernel {
    pub fn new(network: NetworkPlan, trace: bool) -> Self {
        let (endpoints, in_flight, serial, running, now) = Default::default();
        Self { network, endpoints, in_flight, serial, trace, running, now }
    }

    /// Returns the socket of the next process, whose slot is one more than its index.
    pub fn add_process(&mut self) -> OwnedFd {
        let signal: [_; 2] = os::unix::pair().unwrap().into();
        let socket = signal[0].try_clone().unwrap();
        let (timer, sent_by, unsent, received, buffer_used, overflows) = Default::default();
        self.running = self.endpoints.len();
        self.endpoints.push(Endpoint {
            timer,
            sent_by,
            unsent,
            received,
            buffer_used,
            overflows,
            signal,
        });
        socket
    }

    pub fn timer(&self, process: usize) -> Option<Duration> {
        self.endpoints[process].timer
    }

    pub fn total_arrivals(&self) -> u64 {
        self.serial - self.in_flight.len() as u64
    }

    pub fn total_overflows(&self) -> u32 {
        self.endpoints.iter().map(|it| it.overflows).sum()
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn deliver_next(&mut self) {
        let ((time, _), (process, datagrams)) = self.in_flight.pop_first().unwrap();
        let endpoint = &mut self.endpoints[process];
        if self.trace {
            let (Received { len, segment, .. }, bytes) = &datagrams;
            let (first, _) = packet::decode(&bytes[..*segment.min(len)]).unwrap();
            let fate = if endpoint.buffer_used >= SOCKET_BUFFER { "loses" } else { "gets" };
            println!("{time:?}: process {process} {fate} {len} bytes: {first:?}");
        }
        if endpoint.buffer_used >= SOCKET_BUFFER {
            endpoint.overflows += 1;
            return;
        }
        if endpoint.received.is_empty() {
            rustix::io::write(&endpoint.signal[1], &[0]).unwrap();
        }
        endpoint.buffer_used += room_for(&datagrams);
        endpoint.received.push_back(datagrams);
    }
}

/// A driver gives each packet a buffer whose size is a power of two.
fn room_for((received, _): &Datagrams) -> usize {
    let is_single = received.len <= received.segment;
    OVERHEAD + if is_single { received.len.next_power_of_two() } else { received.len }
}

impl os::simulation::Kernel for Kernel {
    fn now(&mut self) -> Duration {
        self.now
    }

    fn count_copy(&mut self, len: u64) {
        self.now += Duration::from_nanos(len / 2);
    }

    fn pause(&mut self, time: Duration) {
        self.now += time;
    }

    fn set_timer(&mut self, after: Option<Duration>) {
        self.endpoints[self.running].timer = after.map(|after| self.now + after);
    }

    fn send(&mut self, sent: &Received, bytes: &[u8]) -> io::Result<()> {
        let NetworkPlan { latency, nanoseconds_per_byte, coalesces } = self.network;
        let time_for = |len: usize| Duration::from_nanos(len as u64) * nanoseconds_per_byte;
        self.now += SYSTEM_CALL;
        let (first, _) = packet::decode(&bytes[..sent.segment.min(bytes.len())]).unwrap();
        let process = first.destination.slot().index() - 1;
        let Endpoint { sent_by, unsent, .. } = &mut self.endpoints[self.running];
        let unsent = unsent.entry(process).or_default();
        while unsent.pop_front_if(|(leaves, _)| *leaves <= self.now).is_some() {}
        if unsent.iter().map(|(_, len)| len).sum::<usize>() >= SOCKET_BUFFER {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        for part in bytes.chunks(if coalesces { bytes.len() } else { sent.segment }) {
            *sent_by = self.now.max(*sent_by) + time_for(part.len());
            unsent.push_back((*sent_by, part.len()));
            let datagrams = (Received { len: part.len(), ..*sent }, part.to_vec());
            self.serial += 1;
            self.in_flight.insert((*sent_by + latency, self.serial), (process, datagrams));
        }
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        let endpoint = &mut self.endpoints[self.running];
        self.now += SYSTEM_CALL;
        let datagrams = endpoint.received.pop_front()?;
        if endpoint.received.is_empty() {
            rustix::io::read(&endpoint.signal[0], &mut [0]).unwrap();
        }
        endpoint.buffer_used -= room_for(&datagrams);
        buffer[..datagrams.1.len()].copy_from_slice(&datagrams.1);
        Some(datagrams.0)
    }

    fn overflows(&mut self) -> u32 {
        self.endpoints[self.running].overflows
    }

    fn queued_memory(&mut self) -> u32 {
        self.endpoints[self.running].buffer_used as u32
    }
}
