//! `softverbs res`: every object, with the fields of iproute2's `rdma res` and then our own.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use control::records::{CmIdDetail, Detail, Kind, Label, Object, QpDetail};
use control::stats::Arming;
use control::{Name, Scope, Settings};

use super::census::{self, Process};
use super::row::Row;
use super::{Format, Whom};

#[derive(Args)]
pub struct Request {
    /// List the objects of a type, such as qp, cq, mr or cm_id. Without one, count them
    #[arg(value_name = "TYPE", value_parser = parse_kind)]
    kind: Option<Kind>,
    #[command(flatten)]
    whom: Whom,
    #[command(flatten)]
    format: Format,
}

fn parse_kind(text: &str) -> Result<Kind, String> {
    control::choose(text, &Kind::ALL, Kind::name)
}

impl Request {
    pub fn print(&self, settings: &Settings) -> Result<()> {
        let mut rows = Vec::new();
        for host in self.whom.reach(settings, Scope::All)? {
            let processes = census::take_on(&host)?;
            let devices = census::devices(&host.client, settings, &processes)?;
            let found = match self.kind {
                None => summary(&processes, &devices),
                Some(kind) => processes.iter().flat_map(|it| list(it, kind, &devices)).collect(),
            };
            rows.extend(found.into_iter().map(|row| row.on(host.node)));
        }
        self.format.print(&rows)
    }
}

fn summary(processes: &[Process], devices: &[Name]) -> Vec<Row> {
    let row = |(index, device)| {
        let count = |kind| {
            let objects = processes
                .iter()
                .flat_map(|it| it.records.objects.iter().map(move |object| (it, object)));
            objects
                .filter(|(it, object)| {
                    object.label.kind == kind && it.records.is_on(object, device)
                })
                .count()
        };
        let row = Row::default().text(format_args!("{index}: {device}:")).device(index, device);
        let usual = Kind::TRACKED_BY_LINUX;
        let ours = Kind::ALL.into_iter().filter(|kind| !usual.contains(kind) && count(*kind) > 0);
        usual.into_iter().chain(ours).fold(row, |row, kind| row.with(kind.name(), count(kind)))
    };
    devices.iter().enumerate().map(row).collect()
}

fn list(process: &Process, kind: Kind, devices: &[Name]) -> Vec<Row> {
    let (lister, mut rows) = (Lister::new(process), Vec::new());
    let start = if matches!(kind, Kind::Qp | Kind::CmId) { Row::of_port } else { Row::of_device };
    for object in process.records.objects.iter().filter(|object| object.label.kind == kind) {
        let places =
            devices.iter().enumerate().filter(|(_, device)| process.records.is_on(object, device));
        let mut starts: Vec<_> = places.map(|(index, device)| start(index, device)).collect();
        if starts.is_empty() {
            starts.push(Row::default());
        }
        rows.extend(starts.into_iter().map(|row| lister.describe(row, object)));
    }
    rows
}

struct Lister<'a> {
    process: &'a Process,
    /// The ids of the objects that use each.
    users: HashMap<Label, Vec<u64>>,
}

impl<'a> Lister<'a> {
    fn new(process: &'a Process) -> Self {
        Self { process, users: process.records.users() }
    }

    fn users(&self, object: &Object) -> &[u64] {
        self.users.get(&object.label).map_or(&[], Vec::as_slice)
    }

    fn owned(&self, row: Row) -> Row {
        row.with("pid", self.process.owner.pid).with("comm", self.process.owner.comm.raw())
    }

    fn describe(&self, row: Row, object: &Object) -> Row {
        let (Label { kind, id }, stats) = (object.label, self.process.stats.as_ref());
        let (users, context) = (self.users(object), object.context);
        match &object.detail {
            Detail::Qp(detail) => self.qp(row, id, detail),
            Detail::CmId(detail) => self.cm_id(row, id, detail),
            Detail::Mr { pd, key, start, len } => {
                let keyed = |row: Row, name| {
                    row.text(format_args!("{name} {key:#x}")).json(name, format!("{key:x}"))
                };
                let row = ["rkey", "lkey"].into_iter().fold(row.with("mrn", id), keyed);
                self.owned(row.with("mrlen", *len).with("pdn", *pd))
                    .with("addr", format!("{start:#x}"))
            }
            Detail::Cq { entries, channel } => {
                let stats = stats.and_then(|stats| stats.cqs.get(&id));
                let row = row.with("cqn", id).with("cqe", *entries).with("users", users.len());
                let row = row.text("adaptive-moderation off").json("adaptive-moderation", false);
                self.owned(row.with("ctxn", context))
                    .with("comp_channeln", *channel)
                    .with("waiting", stats.map(|stats| stats.waiting))
                    .with("armed", stats.map(|stats| stats.arming != Arming::None))
            }
            Detail::Srq { pd, depth } => {
                let mut row = row.with("srqn", id).with("type", "BASIC");
                if !users.is_empty() {
                    let ranges = ranges(users);
                    row = row.text(format_args!("lqpn {}", ranges.join(","))).json("lqpn", ranges);
                }
                let posted = stats.and_then(|stats| stats.srqs.get(&id).copied());
                self.owned(row.with("pdn", *pd)).with("rq-size", *depth).with("rq-depth", posted)
            }
            Detail::Ah { pd, destination } => self
                .owned(row.with("ahn", id).with("pdn", *pd))
                .with("peer", destination.ip().to_string()),
            _ => {
                let is_used = matches!(kind, Kind::Pd | Kind::Channel);
                let row =
                    row.with(&format!("{kind}n"), id).with("users", is_used.then_some(users.len()));
                self.owned(row.with("ctxn", context))
            }
        }
    }

    fn qp(&self, row: Row, qpn: u64, qp: &QpDetail) -> Row {
        let (stats, is_connected) = (self.process.stats(qpn), qp.qp_type != "UD");
        let row = row
            .with("lqpn", qpn)
            .with("rqpn", is_connected.then(|| qp.peer.map_or(0, |peer| peer.qpn)))
            .with("type", &*qp.qp_type)
            .with("state", &*qp.state)
            .with("rq-psn", is_connected.then(|| stats.map_or(qp.rq_psn, |it| it.rq_psn)))
            .with("sq-psn", stats.map_or(qp.sq_psn, |it| it.sq_psn))
            .with("path-mig-state", is_connected.then_some("MIGRATED"))
            .with("pdn", qp.pd);
        self.owned(row)
            .with("sq-depth", stats.map(|stats| stats.unfinished_sends))
            .with("sq-size", qp.send_depth)
            .with("rq-depth", stats.and_then(|stats| stats.posted_receives))
            .with("rq-size", qp.srq.is_none().then_some(qp.recv_depth))
            .with("srqn", qp.srq)
            .with("peer", qp.peer.map(|peer| peer.gid.ip().to_string()))
            .with("via", qp.peer.map(|peer| if peer.by_packets { "udp" } else { "shm" }))
    }

    fn cm_id(&self, row: Row, id: u64, detail: &CmIdDetail) -> Row {
        let nowhere = SocketAddr::from(([0; 4], 0));
        let row = row
            .with("cm-idn", id)
            .with("lqpn", detail.qpn)
            .with("qp-type", (detail.state != "LISTEN").then_some(&*detail.qp_type))
            .with("state", &*detail.state)
            .with("ps", format!("{:?}", detail.space).to_uppercase());
        self.owned(row)
            .with("src-addr", detail.source.unwrap_or(nowhere).to_string())
            .with("dst-addr", detail.destination.unwrap_or(nowhere).to_string())
    }
}

/// Of numbers that are in order.
fn ranges(numbers: &[u64]) -> Vec<String> {
    let range = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|one, next| one + 1 == *next).map(range).collect()
}
