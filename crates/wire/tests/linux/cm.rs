//! CM messages against those that Linux sends.

use std::net::IpAddr;

use softverbs_wire::cm::*;
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use crate::captures;

const CAPTURES: [&str; 7] = [
    "rping-v4",
    "rping-v6",
    "cm-mra",
    "cm-reject-consumer",
    "cm-reject-no-listener",
    "sidr-udaddy",
    "sidr-no-listener",
];

/// The payloads of a capture's packets to QP 1.
fn raw_mads(capture: &str) -> Vec<Vec<u8>> {
    let packets = captures::read(capture).into_iter().map(|datagram| datagram.packet);
    let to_qp1 = packets.filter(|packet| packet[5..8] == [0, 0, 1]);
    to_qp1.map(|packet| packet[20..][..MAD_LEN].to_vec()).collect()
}

fn messages(capture: &str) -> Vec<Message> {
    raw_mads(capture).iter().map(|bytes| Mad::parse(bytes).unwrap().message).collect()
}

fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

#[test]
fn every_captured_message_encodes_back_to_its_bytes() {
    let mads: Vec<_> = CAPTURES.into_iter().flat_map(raw_mads).collect();
    assert_eq!(mads.len(), 25);
    for bytes in mads {
        assert_eq!(Mad::parse(&bytes).unwrap().encode()[..], bytes);
    }
}

#[test]
fn a_handshake_has_the_values_that_rping_used() {
    let [
        Message::Req(req),
        Message::Rep(rep),
        Message::Rtu(rtu),
        Message::Dreq(dreq),
        Message::Drep(drep),
    ] = &messages("rping-v4")[..]
    else {
        panic!("not a whole connection");
    };
    let offer = Offer {
        qpn: Qpn::new(17),
        responder_resources: 1,
        initiator_depth: 1,
        rnr_retry_count: 7,
        ..Offer::default()
    };
    let header =
        IpHeader { source: "10.77.0.11:45002".parse().unwrap(), destination: ip("10.77.0.12") };
    let expected = Req {
        sender: CommId(0x873b_2b81),
        service: ServiceId::new(PortSpace::Tcp, 7174),
        guid: 0x0077_00ff_fe00_0011,
        offer,
        psn: Psn::new(0x41_4963),
        transport: Req::RC,
        retry_count: 7,
        receiver_response_time: TimeCode::new(20),
        sender_response_time: TimeCode::new(20),
        max_cm_retries: 15,
        mtu: Mtu::Bytes1024,
        path: Path {
            source: ip("10.77.0.11").into(),
            destination: ip("10.77.0.12").into(),
            flow_label: (45002 * 31 + 7174) & 0xf_ffff,
            traffic_class: 0,
            hop_limit: 64,
            ack_timeout: TimeCode::new(17),
        },
        ip_header: header.encode(),
        private_data: PrivateData::default(),
    };
    assert_eq!(*req, expected);
    assert_eq!(IpHeader::parse(&req.ip_header), Some(header));
    assert_eq!((rep.offer, rep.psn, rep.ack_delay.get()), (offer, Psn::new(0xc7_9b73), 15));
    assert_eq!((rep.ids.receiver, rep.guid), (req.sender, 0x0077_00ff_fe00_0012));
    assert_eq!([rtu.ids, dreq.ids, drep.ids.reversed()], [rep.ids.reversed(); 3]);
    assert_eq!(dreq.receiver_qpn, rep.offer.qpn);
}

#[test]
fn the_ip_header_carries_ipv6() {
    let Message::Req(req) = &messages("rping-v6")[0] else { panic!("not a REQ") };
    let header = IpHeader::parse(&req.ip_header).unwrap();
    assert_eq!((header.source.ip(), header.destination), (ip("fd77::11"), ip("fd77::12")));
    assert_eq!(header.encode(), req.ip_header);
    assert_eq!(IpHeader::parse(&PrivateData::default()), None);
}

#[test]
fn other_answers_have_their_values() {
    let Message::Rej(rej) = &messages("cm-reject-consumer")[1] else { panic!("not a REJ") };
    assert_eq!(rej.reason, RejectReason::CONSUMER);
    assert_eq!(Some(rej.private_data), PrivateData::padded(b"no thanks"));
    let Message::Mra(mra) = &messages("cm-mra")[2] else { panic!("not an MRA") };
    assert_eq!((mra.subject, mra.service_time.duration().as_millis()), (Subject::Req, 65536));
    let Message::SidrRep(rep) = &messages("sidr-udaddy")[1] else { panic!("not a SIDR_REP") };
    assert_eq!((rep.qpn.get(), rep.qkey), (21, 0x0123_4567));
    assert_eq!(rep.service.port(), Some((PortSpace::Udp, 7174)));
}

#[test]
fn a_denial_is_what_linux_sends_where_nobody_listens() {
    for capture in ["cm-reject-no-listener", "sidr-no-listener"] {
        let mads = raw_mads(capture);
        let mad = Mad::parse(&mads[0]).unwrap();
        let request =
            Datagram { source: Gid::default(), destination: Gid::default(), scope: 0, mad };
        assert_eq!(request.deny(Denial::NoService).unwrap().mad.encode()[..], mads[1]);
    }
}

#[test]
fn a_bad_message_says_what_is_wrong() {
    let good = &raw_mads("rping-v4")[0];
    assert_eq!(Mad::parse(&good[1..]), Err(ParseError::Length(255)));
    for (at, byte, field, value) in
        [(1, 4, "management class", 4), (17, 0x19, "attribute", 0x19), (74, 0x67, "path MTU", 6)]
    {
        let mut bad = good.clone();
        bad[at] = byte;
        assert_eq!(Mad::parse(&bad), Err(ParseError::Field { field, value }));
    }
}
