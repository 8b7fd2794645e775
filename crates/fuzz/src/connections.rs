//! CM messages: two managers talk, and the fuzzer changes, repeats and loses what they say.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use cm::Output;
use sim::connections::process::{Call, Process};
use wire::cm::{Datagram, Mad};

use crate::Input;

const CALLS: [Call; 6] =
    [Call::Accept, Call::Reject, Call::Establish, Call::Notify, Call::Disconnect, Call::Destroy];

pub fn cm(input: &[u8]) {
    let (mut input, mut now, mut random) =
        (Input(input), Instant::now(), fastrand::Rng::with_seed(1));
    let addresses = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
    let mut processes = addresses.map(|address| Process::new(&mut random, address));
    let mut sent: Vec<Datagram> = Vec::new();

    while let Some(step) = input.next_step() {
        let (side, pick) = (usize::from(step >> 7), usize::from(input.byte()));
        let process = &mut processes[side];
        match step % 8 {
            0 => drop(process.connect(&mut random, addresses[1 - side], now)),
            1 => {
                let id = process.ends.keys().rev().nth(pick / CALLS.len() % 4).copied();
                id.into_iter()
                    .for_each(|id| process.call(&mut random, id, CALLS[pick % CALLS.len()], now));
            }
            2 => {
                now += Duration::from_millis(100 * pick as u64);
                process.cm.expire(now);
            }
            changes => {
                let Some(original) = sent.iter().rev().nth(pick % 8) else { continue };
                let mut bytes = original.mad.encode();
                for _ in 3..changes {
                    bytes[usize::from(input.byte())] = input.byte();
                }
                let Ok(mad) = Mad::parse(&bytes) else { continue };
                assert_eq!(Mad::parse(&mad.encode()).as_ref(), Ok(&mad));
                let to = usize::from(original.destination == addresses[1].into());
                processes[to].receive(Datagram { mad, ..original.clone() }, now);
            }
        }
        for process in &mut processes {
            // It checks the order of each id's events.
            while process.fetch().is_some() {}
            for output in process.cm.outputs() {
                if let Output::Send(datagram) = output {
                    sent.push(datagram);
                }
            }
        }
    }
    for mut process in processes {
        process.close(now);
        while let Some(deadline) = process.cm.deadline() {
            process.cm.expire(deadline);
        }
        assert!(process.holds_nothing());
    }
}
