//! The answers for `rdma resource`, from the record files of the host's processes.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use control::records::{CmIdDetail, Detail, Kind, Label, Object, QpDetail, Snapshot};
use control::stats::StatsSnapshot;
use control::{Client, Name, Owner, Role};
use rustix::io::Errno;
use rustix::net::AddressFamily;

use super::numbers::Attribute::{self, *};
use super::reply::Attributes;
use super::request::Request;
use super::{Outcome, PORT, Refusal, naming};
use crate::Device;

/// Our records' names, at the places of the kernel's numbers for them.
const QP_TYPES: [&str; 11] = ["", "", "RC", "UC", "UD", "", "", "", "", "XRC_SEND", "XRC_RECV"];
const QP_STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
const CM_STATES: [&str; 10] = [
    "IDLE",
    "ADDR_QUERY",
    "ADDR_RESOLVED",
    "ROUTE_QUERY",
    "ROUTE_RESOLVED",
    "CONNECT",
    "DISCONNECT",
    "ADDR_BOUND",
    "LISTEN",
    "DEVICE_REMOVAL",
];
const MIGRATED: u8 = 0;
const BASIC_SRQ: u8 = 0;
const XRC_SRQ: u8 = 1;
const SOCKADDR_STORAGE_LEN: usize = 128;
/// An SRQ's entry must fit one datagram.
const MOST_QPN_RANGES: usize = 128;

struct Process {
    owner: Owner,
    records: Snapshot,
    stats: Option<StatsSnapshot>,
    /// The ids of the objects that use each.
    users: HashMap<Label, Vec<u64>>,
}

/// Only the processes themselves know their present PSNs.
fn processes(client: &Client, with_psns: bool) -> control::Result<Vec<Process>> {
    let mut all = Vec::new();
    client.for_each_member(|member| -> control::Result<()> {
        if member.profile.role == Role::Process {
            let is_asked = with_psns && !member.is_stopped();
            let stats = if is_asked { client.stats(member.profile.key)? } else { None };
            let records = member.records()?;
            all.push(Process { owner: member.owner(), users: records.users(), records, stats });
        }
        Ok(())
    })?;
    Ok(all)
}

pub fn summaries(client: &Client, devices: &[Device]) -> Outcome {
    let processes = processes(client, false)?;
    let summary = |device| {
        let entry = |kind: Kind| {
            let count = processes.iter().flat_map(|it| it.objects(device, kind)).count();
            Attributes::default()
                .text(ResSummaryEntryName, kind.name())
                .u64(ResSummaryEntryCurr, count as u64)
        };
        naming(device).table([ResSummary, ResSummaryEntry], Kind::TRACKED_BY_LINUX.map(entry))
    };
    Ok(devices.iter().map(summary).collect())
}

pub fn list(request: &Request, client: &Client, device: &Device, kind: Kind) -> Outcome {
    let (nesting, id) = match kind {
        Kind::Qp => ([ResQp, ResQpEntry], ResLqpn),
        Kind::CmId => ([ResCmId, ResCmIdEntry], ResCmIdn),
        Kind::Cq => ([ResCq, ResCqEntry], ResCqn),
        Kind::Mr => ([ResMr, ResMrEntry], ResMrn),
        Kind::Pd => ([ResPd, ResPdEntry], ResPdn),
        Kind::Srq => ([ResSrq, ResSrqEntry], ResSrqn),
        _ => ([ResCtx, ResCtxEntry], ResCtxn),
    };
    let wanted = (!request.is_dump()).then(|| request.needed_number(id)).transpose()?;
    let mut messages = Vec::new();
    for process in processes(client, kind == Kind::Qp)? {
        for object in process.objects(device, kind) {
            let number = object.label.id as u32;
            if wanted.is_none_or(|wanted| wanted == number) {
                // `rdma -r` insists on the hardware's own state of the object, and we have none.
                let entry = process.owned().u32(id, number).bytes(ResRaw, &[]);
                let entry = process.describe(entry, object);
                messages.push(naming(device).table(nesting, [entry]));
            }
        }
    }
    match wanted.is_some() && messages.is_empty() {
        // `rdma` goes on with a dump, so there is nothing to explain.
        true => Err(Refusal::new(Errno::NOENT, "")),
        false => Ok(messages),
    }
}

impl Process {
    fn objects(&self, device: &Device, kind: Kind) -> impl Iterator<Item = &Object> {
        let name = Name::from(&*device.name);
        let all = self.records.objects.iter();
        all.filter(move |it| it.label.kind == kind && self.records.is_on(it, &name))
    }

    /// A process of a pid namespace that we cannot see has only its name.
    fn owned(&self) -> Attributes {
        match self.owner.pid {
            0 => Attributes::default().text(ResKernName, self.owner.comm.raw()),
            pid => Attributes::default().u32(ResPid, pid),
        }
    }

    fn describe(&self, entry: Attributes, object: &Object) -> Attributes {
        let users = self.users.get(&object.label).map_or(&[][..], Vec::as_slice);
        let used = |entry: Attributes| {
            with_id(entry.u64(ResUsecnt, users.len() as u64), ResCtxn, object.context)
        };
        match &object.detail {
            Detail::Qp(detail) => self.qp(entry, object.label.id, detail),
            Detail::CmId(detail) => cm_id(entry, detail),
            Detail::Cq { entries, .. } => used(entry.u32(ResCqe, *entries).u8(DevDim, 0)),
            Detail::Mr { pd, key, len, .. } => {
                entry.u32(ResRkey, *key).u32(ResLkey, *key).u64(ResMrlen, *len).u32(ResPdn, *pd)
            }
            Detail::Srq { pd, .. } => {
                let is_xrc = object.uses().any(|used| used.kind == Kind::Xrcd);
                let entry = entry.u8(ResType, if is_xrc { XRC_SRQ } else { BASIC_SRQ });
                entry.u32(ResPdn, *pd).table([ResQp, ResQpEntry], qpn_ranges(users))
            }
            _ if object.label.kind == Kind::Pd => used(entry),
            _ => entry,
        }
    }

    fn qp(&self, entry: Attributes, qpn: u64, qp: &QpDetail) -> Attributes {
        let stats = self.stats.as_ref().and_then(|stats| stats.qps.get(&qpn));
        let entry = with_id(entry, ResPdn, Some(qp.pd).filter(|pd| *pd != 0))
            .u32(PortIndex, PORT)
            .u8(ResType, number_of(&qp.qp_type, &QP_TYPES))
            .u8(ResState, number_of(&qp.state, &QP_STATES))
            .u32(ResSqPsn, stats.map_or(qp.sq_psn, |it| it.sq_psn));
        if qp.qp_type == "UD" {
            return entry;
        }
        entry
            .u32(ResRqpn, qp.peer.map_or(0, |peer| peer.qpn))
            .u32(ResRqPsn, stats.map_or(qp.rq_psn, |it| it.rq_psn))
            .u8(ResPathMigState, MIGRATED)
    }
}

fn cm_id(entry: Attributes, id: &CmIdDetail) -> Attributes {
    let entry = entry
        .u32(PortIndex, PORT)
        .u32(ResPs, id.space as u32)
        .u8(ResState, number_of(&id.state, &CM_STATES))
        .bytes(ResSrcAddr, &sockaddr(id.source))
        .bytes(ResDstAddr, &sockaddr(id.destination));
    let Some(qpn) = id.qpn else { return entry };
    entry.u32(ResLqpn, qpn).u8(ResType, number_of(&id.qp_type, &QP_TYPES))
}

fn with_id(entry: Attributes, attribute: Attribute, id: Option<u32>) -> Attributes {
    id.into_iter().fold(entry, |entry, id| entry.u32(attribute, id))
}

/// `rdma` prints a number beyond the list as UNKNOWN.
fn number_of(name: &str, names: &[&str]) -> u8 {
    names.iter().position(|it| *it == name).unwrap_or(names.len() + 1) as u8
}

/// Of numbers that are in order.
fn qpn_ranges(qpns: &[u64]) -> impl Iterator<Item = Attributes> {
    let range = |run: &[u64]| match *run {
        [first, .., last] => {
            Attributes::default().u32(MinRange, first as u32).u32(MaxRange, last as u32)
        }
        _ => Attributes::default().u32(ResLqpn, run[0] as u32),
    };
    qpns.chunk_by(|one, next| one.wrapping_add(1) == *next).take(MOST_QPN_RANGES).map(range)
}

fn sockaddr(address: Option<SocketAddr>) -> Vec<u8> {
    let address = address.unwrap_or(SocketAddr::from(([0; 4], 0)));
    let (family, rest) = match address.ip() {
        IpAddr::V4(ip) => (AddressFamily::INET, ip.octets().to_vec()),
        // The flow label comes first.
        IpAddr::V6(ip) => (AddressFamily::INET6, [&[0; 4][..], &ip.octets()].concat()),
    };
    let mut bytes =
        [&family.as_raw().to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat();
    bytes.resize(SOCKADDR_STORAGE_LEN, 0);
    bytes
}
