//! Packets: through the parser, and on into a connected QP that has requests outstanding.

use std::time::{Duration, Instant};

use queue::{Atomic, Operation, QpType, Remote, SendRequest, Sge};
use sim::host::{Host, KEY, Pairing};
use wire::packet::{self, Carrier, Header};
use wire::{Mtu, Psn};

use crate::Input;

pub const MEMORY: u32 = 4096;
pub const PAIRING: Pairing = Pairing {
    qp_type: QpType::Rc,
    mtu: Mtu::Bytes256,
    psns: [Psn::new(0); 2],
    read_depth: 2,
    rnr_timer: 1,
};

/// The operation and the buffer of some request.
pub fn request(input: &mut Input) -> (Operation, Sge) {
    let (remote, len) = (Remote { iova: 0, key: KEY }, u32::from(input.byte()) * 3);
    let (operation, len) = match input.byte() % 4 {
        0 => (Operation::default(), len),
        1 => (Operation::Write { remote, immediate: None }, len),
        2 => (Operation::Read { remote }, len),
        _ => (Operation::Atomic { remote, atomic: Atomic::FetchAdd(1) }, Atomic::LEN),
    };
    (operation, Sge { iova: 0, len, key: KEY })
}

/// The simulator's memory panics on an access outside its one region.
pub fn packets(input: &[u8]) {
    let (mut input, mut now) = (Input(input), Instant::now());
    let qp_type = if input.byte() < 200 { QpType::Rc } else { QpType::Uc };
    let mut host = Host::new(0, false, &[Pairing { qp_type, ..PAIRING }]);
    host.ram.allocate(&[0; MEMORY as usize]);
    let carrier = Carrier::new([10, 0, 0, 2].into(), 1, [10, 0, 0, 1].into());

    while let Some(step) = input.next_step() {
        match step % 8 {
            0 => host.with(0, now, |connection, qp, world| {
                let (operation, sge) = request(&mut input);
                let _ = qp.post_send(
                    &SendRequest { operation, sges: &[sge], ..Default::default() },
                    world.memory,
                );
                connection.transmit(qp, world);
            }),
            1 => drop(host.qps[0].0.post_receive(0, &[request(&mut input).1])),
            2 => {
                now += Duration::from_millis(1 << (step / 16));
                host.with(0, now, |connection, qp, world| connection.on_timer(qp, world));
            }
            _ => {
                // With the top bit, a whole MTU of payload follows.
                let len = input.byte().into();
                let mut bytes = input.take(len).to_vec();
                bytes.resize(bytes.len() + usize::from(step >> 7) * 256, 0);
                carrier.verify(&bytes, 0);
                let Ok((header, payload)) = packet::decode(&bytes) else { continue };
                assert_eq!(
                    packet::decode(&header.to_packet(payload, &carrier)),
                    Ok((header, payload))
                );
                host.handle(&Header { destination: host.qps[0].0.qpn(), ..header }, payload, now);
                host.with(0, now, |connection, qp, world| connection.acknowledge(qp, world));
            }
        }
    }
    assert!(host.sent.iter().all(|sent| packet::decode(sent).is_ok()));
}
