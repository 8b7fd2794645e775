//! Every state against every input, as a table to read beside the specification's.

use std::fmt::Write;
use std::net::IpAddr;

use wire::cm::{Mra, SidrReq};

use super::*;

const OURS: CommId = CommId(1);
const THEIRS: CommId = CommId(2);
const INBOUND: Ids = Ids { sender: THEIRS, receiver: OURS };

type Input = fn(&mut Connection, Instant) -> Result<Step>;

fn datagram(message: impl Into<Message>) -> Datagram {
    let address = IpAddr::from([127, 0, 0, 1]).into();
    Datagram {
        scope: 0,
        source: address,
        destination: address,
        mad: Mad { transaction: 0, message: message.into() },
    }
}

fn deliver(end: &mut Connection, message: impl Into<Message>, now: Instant) -> Result<Step> {
    Ok(end.receive(&datagram(message), now))
}

fn mra(subject: Subject) -> Mra {
    Mra { ids: INBOUND, subject, service_time: TimeCode::new(24) }
}

const INPUTS: &[(&str, Input)] = &[
    ("accept", |end, now| end.accept(Offer::default(), &[], now)),
    ("reject", |end, now| end.reject(RejectReason::CONSUMER, &[], now)),
    ("establish", |end, _| end.establish()),
    ("notify", Connection::notify),
    ("disconnect", |end, now| Ok(end.disconnect(now))),
    ("destroy", |end, now| Ok(end.abandon(now))),
    ("timer", |end, now| Ok(end.expire(now))),
    ("last timer", |end, now| {
        end.timer.iter_mut().for_each(|timer| timer.retries_left = 0);
        Ok(end.expire(now))
    }),
    ("peer lost", |end, now| Ok(end.lose_peer(now))),
    ("REQ", |end, now| deliver(end, Req::default(), now)),
    ("MRA of REQ", |end, now| deliver(end, mra(Subject::Req), now)),
    ("MRA of REP", |end, now| deliver(end, mra(Subject::Rep), now)),
    ("REJ", |end, now| deliver(end, Rej { reason: RejectReason::CONSUMER, ..Rej::default() }, now)),
    ("REJ stale", |end, now| {
        deliver(end, Rej { reason: RejectReason::STALE_CONNECTION, ..Rej::default() }, now)
    }),
    ("REP", |end, now| deliver(end, Rep { ids: INBOUND, ..Rep::default() }, now)),
    ("RTU", |end, now| deliver(end, Rtu::default(), now)),
    ("DREQ", |end, now| deliver(end, Dreq::default(), now)),
    ("DREQ, wrong QPN", |end, now| {
        deliver(end, Dreq { ids: INBOUND, receiver_qpn: Qpn::new(9) }, now)
    }),
    ("DREP", |end, now| deliver(end, Drep::default(), now)),
    ("SIDR_REQ", |end, now| deliver(end, SidrReq::default(), now)),
    ("SIDR_REP", |end, now| deliver(end, SidrRep::default(), now)),
];

fn ends_in_every_state(now: Instant) -> Vec<Connection> {
    let path = wire::cm::Path { ack_timeout: TimeCode::new(17), ..Default::default() };
    let req = datagram(Req {
        path,
        sender_response_time: RESPONSE_TIME,
        max_cm_retries: 15,
        ..Req::default()
    });
    let lookup = datagram(SidrReq::default());
    let key = EndKey { role: Role::Passive, requester: req.source, request: THEIRS };
    let active = |request| Connection::active(OURS, 0, request, now).0;
    let passive = |request| Connection::passive(OURS, key, 0, request, Psn::default());
    let after = |mut end: Connection, inputs: &[&str]| {
        for name in inputs {
            INPUTS.iter().find(|input| input.0 == *name).unwrap().1(&mut end, now).unwrap();
        }
        end
    };
    vec![
        active(&req),
        passive(&req),
        after(passive(&req), &["accept"]),
        after(active(&req), &["REP"]),
        after(active(&req), &["REP", "establish"]),
        after(active(&req), &["REP", "establish", "disconnect"]),
        after(active(&req), &["REP", "establish", "DREQ"]),
        after(active(&req), &["REP", "establish", "DREQ", "disconnect"]),
        active(&lookup),
        passive(&lookup),
        after(active(&req), &["REJ"]),
    ]
}

fn describe(before: &Connection, input: Input, now: Instant) -> Vec<String> {
    let mut end = before.clone();
    let Ok(step) = input(&mut end, now) else {
        assert_eq!(format!("{end:?}"), format!("{before:?}"), "a refused call changes nothing");
        return vec!["refused".into()];
    };
    let sent = step.send.map(|datagram| match datagram.mad.message {
        Message::Rej(rej) => format!("send Rej {}", rej.reason.0),
        Message::SidrRep(rep) => format!("send SidrRep {}", rep.status.0),
        message => format!("send {}", format!("{message:?}").split('(').next().unwrap()),
    });
    let timer = end.deadline().filter(|due| Some(*due) != before.deadline());
    let effects = [
        (end.state != before.state).then(|| format!("-> {}", end.state)),
        sent,
        step.event.map(|event| format!("event {}", event.name())),
        timer.map(|due| format!("timer {} ms", (due - now).as_millis())),
        end.disconnect_when_established.then(|| "remembered".into()),
    ];
    effects.into_iter().flatten().collect()
}

#[test]
fn every_state_and_input() {
    let start = Instant::now();
    let mut table = String::from("Inputs that are not listed are ignored.\n");
    for end in ends_in_every_state(start) {
        writeln!(table, "\n{}", end.state).unwrap();
        for (name, input) in INPUTS {
            let effects = describe(&end, *input, start + Duration::from_millis(1));
            if !effects.is_empty() {
                writeln!(table, "  {name:16} {}", effects.join(", ")).unwrap();
            }
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn the_ack_timeout_is_the_nearer_power_of_two() {
    let timeout = |delay| ack_timeout(TimeCode::new(17), TimeCode::new(delay)).get();
    assert_eq!([0, 15, 16, 17, 18, 19, 31].map(timeout), [17, 17, 18, 18, 19, 19, 31]);
}
