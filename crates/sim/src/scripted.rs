//! What random runs between two of our own ends cannot show: other requesters' habits, and timing.

use std::time::{Duration, Instant};

use queue::{Operation, QpState, QpType, Remote, SendRequest, Sge};
use wire::packet::{self, Ack, Body, Header, ImmOrInv, Nak, Syndrome, Target};
use wire::{Mtu, Psn};

use crate::host::{Host, KEY, Pairing};

const MIB: u32 = 1 << 20;
const PAIRING: Pairing = Pairing {
    qp_type: QpType::Rc,
    mtu: Mtu::Bytes1024,
    psns: [Psn::new(0); 2],
    read_depth: 4,
    rnr_timer: 1,
};

fn host(side: usize, qps: usize) -> Host {
    let host = Host::new(side, false, &vec![PAIRING; qps]);
    host.ram.allocate(&vec![7; MIB as usize]);
    host
}

fn give(host: &mut Host, psn: u32, body: Body, now: Instant) {
    host.handle(&Header::new(host.qps[0].0.qpn(), Psn::new(psn), body), &[], now);
    host.with(0, now, |connection, qp, world| connection.acknowledge(qp, world));
}

fn take(host: &mut Host) -> Vec<Header> {
    host.sent.drain(..).map(|packet| packet::decode(&packet).unwrap().0).collect()
}

fn post_write(host: &mut Host, index: usize, len: u32, now: Instant) {
    let operation = Operation::Write { remote: Remote { iova: 0, key: KEY }, immediate: None };
    let sges = &[Sge { iova: 0, len, key: KEY }];
    let request = SendRequest { wr_id: 0, operation, sges, ..SendRequest::default() };
    host.with(index, now, |connection, qp, world| {
        qp.post_send(&request, world.memory).unwrap();
        connection.transmit(qp, world);
    });
}

fn run_timer(host: &mut Host) -> Option<Instant> {
    let (at, index) = host.deadline()?;
    host.with(index, at, |connection, qp, world| connection.on_timer(qp, world));
    Some(at)
}

#[test]
fn a_long_read_is_paced_and_later_responses_wait_behind_it() {
    let (mut host, now) = (host(1, 1), Instant::now());
    give(&mut host, 0, Body::Read(Target { address: 0, rkey: KEY.0, len: MIB }), now);
    let target = Some(Target { address: 0, rkey: 0, len: 0 });
    give(&mut host, 1024, Body::Write { reliable: true, target, end: Some(ImmOrInv::None) }, now);
    let mut all = take(&mut host);
    assert!((1..=128).contains(&all.len()));
    while run_timer(&mut host).is_some() {
        let burst = take(&mut host);
        assert!(burst.len() <= 128);
        all.extend(burst);
    }
    assert!(all.iter().map(|header| header.psn.get()).eq(0..=1024));
    assert!(matches!(all[1023].body, Body::ReadResponse { first: false, last: true, .. }));
    assert!(matches!(all[1024].body, Body::Ack(_)));
}

#[test]
fn a_resumed_read_replaces_the_one_under_way() {
    let (mut host, now) = (host(1, 1), Instant::now());
    give(&mut host, 0, Body::Read(Target { address: 0, rkey: KEY.0, len: MIB }), now);
    take(&mut host);
    give(
        &mut host,
        5,
        Body::Read(Target { address: 5 * 1024, rkey: KEY.0, len: MIB - 5 * 1024 }),
        now,
    );
    while run_timer(&mut host).is_some() {}
    assert!(take(&mut host).iter().map(|header| header.psn.get()).eq(5..1024));
}

#[test]
fn an_unsupported_operation_is_refused_as_invalid() {
    let mut host = host(1, 1);
    give(&mut host, 0, Body::Unsupported(0x17), Instant::now());
    let nak = Syndrome::Nak(Nak::InvalidRequest);
    assert!(
        matches!(take(&mut host)[..], [Header { body: Body::Ack(Ack { syndrome, .. }), .. }] if syndrome == nak)
    );
    assert_eq!(host.qps[0].0.state(), QpState::Err);
}

#[test]
fn a_lost_tail_is_sent_again_long_before_the_timeout() {
    let (mut host, now) = (host(0, 1), Instant::now());
    post_write(&mut host, 0, 8, now);
    give(&mut host, 0, Body::Ack(Ack::default()), now + Duration::from_micros(50));
    post_write(&mut host, 0, 8, now + Duration::from_micros(50));
    take(&mut host);
    assert!(run_timer(&mut host).unwrap() < now + Duration::from_millis(2));
    assert_eq!(take(&mut host).iter().map(|header| header.psn.get()).collect::<Vec<_>>(), [1]);
}

#[test]
fn qps_to_one_host_share_its_window_evenly() {
    let (mut sender, mut receiver, now) = (host(0, 3), host(1, 3), Instant::now());
    (0..3).for_each(|index| (0..20).for_each(|_| post_write(&mut sender, index, MIB, now)));
    assert!(
        sender.sent.iter().map(Vec::len).sum::<usize>() < 200 << 10,
        "the first burst fits a default buffer"
    );
    while sender.qps.iter().all(|(qp, _)| qp.cqes.len() < 10) {
        for packet in std::mem::take(&mut sender.sent) {
            let index = receiver.receive(&packet, now).unwrap();
            receiver.with(index, now, |connection, qp, world| connection.acknowledge(qp, world));
        }
        assert!(!receiver.sent.is_empty());
        for packet in std::mem::take(&mut receiver.sent) {
            sender.receive(&packet, now);
        }
    }
    assert!(sender.qps.iter().all(|(qp, _)| qp.cqes.len() >= 9));
}

fn sent_bytes(host: &mut Host) -> usize {
    host.sent.drain(..).map(|packet| packet.len()).sum()
}

#[test]
fn a_cnp_shrinks_the_window() {
    let first_burst = |is_notified| {
        let (mut host, now) = (host(0, 1), Instant::now());
        if is_notified {
            give(&mut host, 0, Body::Cnp, now);
        }
        post_write(&mut host, 0, MIB, now);
        sent_bytes(&mut host)
    };
    assert!(first_burst(true) < first_burst(false) * 3 / 4);
}

#[test]
fn a_thousand_silent_qps_share_one_budget_of_probes() {
    let (mut host, start) = (host(0, 1000), Instant::now());
    (0..1000).for_each(|index| post_write(&mut host, index, 1024, start));
    while run_timer(&mut host).unwrap() < start + Duration::from_secs(1) {}
    host.sent.clear();
    while run_timer(&mut host).unwrap() < start + Duration::from_secs(2) {}
    assert!((100_000..400_000).contains(&sent_bytes(&mut host)));
}
