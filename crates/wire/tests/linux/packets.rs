//! RoCEv2 packets against those that Linux sends.

use softverbs_wire::packet::*;

use crate::captures::{self, Datagram};

fn bodies(capture: &str) -> Vec<(Body, usize)> {
    let datagrams = captures::read(capture);
    let packets = datagrams.iter().map(|datagram| decode(&datagram.packet).unwrap());
    let data = packets.filter(|(header, _)| header.destination.get() != 1);
    data.map(|(header, payload)| (header.body, payload.len())).collect()
}

#[test]
fn every_captured_packet_passes_its_crc_and_encodes_back_to_its_bytes() {
    let names = captures::names();
    assert_eq!(names.len(), 22);
    for name in names {
        let datagrams = captures::read(&name);
        assert!(!datagrams.is_empty());
        for Datagram { carrier, id, packet } in datagrams {
            let id = id.unwrap_or(0);
            assert_eq!(carrier.verify(&packet, 0), Some(id), "{name}");
            let (header, payload) = decode(&packet).unwrap();
            let mut ours = header.to_packet(payload, &carrier);
            carrier.seal(&mut ours, id);
            assert_eq!(ours, packet, "{name}: {header:?}");
        }
    }
}

#[test]
fn fields_mean_what_linux_meant() {
    let atomics: Vec<_> = bodies("rc-atomic").into_iter().map(|(body, _)| body).collect();
    assert!(matches!(atomics[0], Body::FetchAdd { add: 0x10, .. }));
    assert!(matches!(atomics[1], Body::AtomicAck { previous: 0x0102_0304_0506_0708, .. }));
    assert!(matches!(atomics[2], Body::CompareSwap { compare: 0x0102_0304_0506_0718, .. }));

    let end = Some(ImmOrInv::Immediate(0x1122_3344_u32.to_be()));
    assert!(bodies("rc-send").contains(&(Body::Send { reliable: true, first: true, end }, 16)));
    let last = Body::Write { reliable: true, target: None, end };
    assert!(bodies("rc-write").contains(&(last, 3501 % 1024)));
    assert!(matches!(
        bodies("uc-write")[0],
        (Body::Write { reliable: false, target: Some(Target { len: 2503, .. }), end: None }, 1024)
    ));

    let says = |capture, expected| {
        bodies(capture)
            .iter()
            .any(|(body, _)| matches!(body, Body::Ack(ack) if ack.syndrome == expected))
    };
    assert!(says("rc-nak-rnr", Syndrome::RnrNak { timer: 0 }));
    assert!(says("rc-nak-sequence", Syndrome::Nak(Nak::Sequence)));
    assert!(says("rc-nak-remote-access", Syndrome::Nak(Nak::Access)));
}

#[test]
fn no_flipped_bit_passes_the_crc_except_the_congestion_marks() {
    for capture in ["ud-send-v4", "ud-send-v6"] {
        let Datagram { carrier, mut packet, .. } = captures::read(capture).remove(0);
        for bit in 0..packet.len() * 8 {
            packet[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(carrier.verify(&packet, 0).is_some(), bit / 8 == 4, "{capture}, bit {bit}");
            packet[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn damaged_packets_are_refused_by_cause() {
    let is_atomic =
        |it: &Datagram| matches!(decode(&it.packet).unwrap().0.body, Body::FetchAdd { .. });
    let packet = captures::read("rc-atomic").into_iter().find(is_atomic).unwrap().packet;
    for len in 0..packet.len() {
        assert_eq!(decode(&packet[..len]), Err(Malformed::Truncated));
    }
    assert_eq!(decode(&[&packet[..], &[0; 4]].concat()), Err(Malformed::Length));
    let changed = |at: usize, byte| {
        let mut packet = packet.clone();
        packet[at] = byte;
        decode(&packet).map(|(header, _)| header.body)
    };
    assert_eq!(changed(1, 0x30), Err(Malformed::Length));
    assert_eq!(changed(1, 0x01), Err(Malformed::Opcode));
    assert_eq!(changed(0, 0x34), Err(Malformed::Opcode));
    assert_eq!(changed(0, 0x1f), Ok(Body::Unsupported(0x1f)));
}
