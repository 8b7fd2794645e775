//! `softverbs why`: what looks stuck. It looks twice, and leaves out whatever has moved between.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use control::records::{Detail, Kind, Label, Origin, QpDetail};
use control::stats::{Arming, Counter, CqStats, Handshake, PendingEvents, QpStats, StatsSnapshot};
use control::{Name, Node, Rule, Scope, Settings};

use super::Whom;
use super::census::{self, Process};
use crate::hosts::{self, Reached};

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
/// For each process. A thousand QPs are usually stuck for one reason.
const MOST_LINES: usize = 20;
/// Correct programs leave these events unread, so they come last and are not called a cause.
const MERE_NEWS: [&str; 4] = ["COMM_EST", "GID_CHANGE", "PORT_ACTIVE", "TIMEWAIT_EXIT"];

pub fn print(settings: &Settings, whom: &Whom) -> Result<()> {
    let lines = explain(settings, &whom.reach(settings, Scope::All)?)?;
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}

pub fn explain(settings: &Settings, meant: &[Reached]) -> Result<Vec<String>> {
    // Peers may be outside the scope.
    let hosts = hosts::all(settings, Scope::All)?;
    let earlier = census::take(&hosts)?;
    std::thread::sleep(BETWEEN_LOOKS);
    let everyone = census::take(&hosts)?;
    let is_up = |node: &Node| hosts.iter().any(|host| host.node == Some(*node));
    let nodes: Vec<_> = Node::all(settings.nodes).map(|node| (node, is_up(&node))).collect();
    let is_meant = |process: &&Process| {
        meant.iter().any(|host| host.node == process.key.0 && process.profile.is_in(host.scope))
    };
    let mut lines = Vec::new();
    for process in everyone.iter().filter(is_meant) {
        let before =
            earlier.iter().find(|it| it.key == process.key).and_then(|it| it.stats.as_ref());
        let mut causes = match (before, &process.stats) {
            (Some(before), Some(now)) => {
                Case { process, before, now, everyone: &everyone, nodes: &nodes }.causes()
            }
            _ => vec![format!("it {}", process.silence().unwrap_or("has only just started"))],
        };
        if causes.len() > MOST_LINES {
            let rest = causes.split_off(MOST_LINES).len();
            causes.push(format!("and {rest} more"));
        }
        lines.extend(causes.iter().map(|cause| format!("{}: {cause}", process.owner)));
    }
    if lines.is_empty() {
        lines.push("no process has a softverbs device open".into());
    }
    Ok(lines)
}

struct Case<'a> {
    process: &'a Process,
    before: &'a StatsSnapshot,
    now: &'a StatsSnapshot,
    everyone: &'a [Process],
    /// Those of the cluster, and whether each is up.
    nodes: &'a [(Node, bool)],
}

impl Case<'_> {
    /// The likeliest come first.
    fn causes(&self) -> Vec<String> {
        let (mut causes, mut busy_cqs, mut waits) = (Vec::new(), HashSet::new(), Vec::new());
        let mut hints = Vec::new();
        for (qpn, qp) in self.process.qps() {
            let Some(now) = self.now.qps.get(&qpn) else { continue };
            match self.before.qps.get(&qpn) {
                Some(before) if before.counters.ended() == now.counters.ended() => {
                    let about = |cause| format!("qp {qpn} {cause}");
                    causes.extend(self.stuck_qp(qp, before, now).map(about));
                    hints.extend(self.unsignaled(qp, now).map(about));
                    waits.extend(self.waiting_qp(qp, now).map(about));
                }
                _ => busy_cqs.extend([qp.send_cq, qp.recv_cq].map(u64::from)),
            }
        }
        let is_still = |id, now| !busy_cqs.contains(id) && self.before.cqs.get(id) == Some(now);
        let cqs = self.now.cqs.iter().filter(|(id, now)| is_still(*id, *now));
        causes.extend(
            cqs.filter_map(|(id, now)| Some(format!("cq {id} {}", self.stuck_cq(*id, now)?))),
        );

        let lasting: BTreeSet<_> = self.before.events.iter().collect();
        let is_busy = |object: Label| object.kind == Kind::Cq && busy_cqs.contains(&object.id);
        let events = self.now.events.iter().filter(|it| !is_busy(it.object));
        let mut news = Vec::new();
        for pending in events {
            let has_piled_up = |earlier: &PendingEvents| {
                (earlier.object, &earlier.event) == (pending.object, &pending.event)
                    && (1..pending.unread).contains(&earlier.unread)
            };
            if lasting.contains(pending) || self.before.events.iter().any(has_piled_up) {
                let is_news = MERE_NEWS.contains(&pending.event.raw());
                if is_news { &mut news } else { &mut causes }.extend(unread_events(pending));
                if !self.is_synchronous_id(pending.object) {
                    causes.extend(unacknowledged_events(pending));
                }
            }
        }
        causes.extend(self.pending_connects());

        if causes.is_empty() && !busy_cqs.is_empty() {
            causes.push("nothing looks stuck: its requests are completing".into());
            causes.extend(news);
        } else if causes.is_empty() {
            if hints.is_empty() {
                causes.push(
                    "nothing looks stuck: it has no unfinished send, and no completion to poll"
                        .into(),
                );
            }
            causes.extend(hints.into_iter().chain(news).chain(waits).chain(self.waiting_ids()));
        } else {
            causes.extend(hints.into_iter().chain(news));
        }
        causes
    }

    /// Such an id holds its last event until its next call, and its destroy does not wait for that.
    /// Records do not name an id's channel, so this is known only if the program has made none.
    fn is_synchronous_id(&self, object: Label) -> bool {
        let mut objects = self.process.records.objects.iter();
        object.kind == Kind::CmId
            && !objects
                .any(|it| it.label.kind == Kind::CmChannel && it.origin == Origin::Application)
    }

    fn stuck_qp(&self, qp: &QpDetail, before: &QpStats, now: &QpStats) -> Option<String> {
        if let Some(oldest) = now.oldest.as_ref().filter(|_| before.oldest == now.oldest) {
            let (wr_id, operation, len) = (oldest.wr_id, &oldest.operation, oldest.len);
            return Some(format!(
                "has {}, the oldest wr_id {wr_id} ({operation} of {len} bytes): {}",
                count(now.unfinished_sends.into(), "unfinished send"),
                self.obstacle(qp, before, now)
            ));
        }
        match &*qp.state {
            "ERR" | "SQE" => Some(format!("is in {}, so what is posted is only flushed", qp.state)),
            _ if now.unreported_sends > 0 && now.unreported_sends == qp.send_depth => {
                Some(format!(
                    "has all {} send slots taken by unsignaled requests: only a signaled one frees them",
                    qp.send_depth
                ))
            }
            _ => None,
        }
    }

    /// Programs that signal only some sends rest in this state too, so it is no sure cause.
    fn unsignaled(&self, qp: &QpDetail, now: &QpStats) -> Option<String> {
        let is_idle = now.unfinished_sends == 0 && qp.state == "RTS";
        (is_idle && (1..qp.send_depth).contains(&now.unreported_sends)).then(|| {
            format!(
                "has finished {} with no completion: if the program polls cq {} for one, set \
                 IBV_SEND_SIGNALED or sq_sig_all",
                count(now.unreported_sends.into(), "unsignaled send"),
                qp.send_cq
            )
        })
    }

    fn pending_connects(&self) -> impl Iterator<Item = String> {
        let now = self.now.handshakes.iter();
        now.filter(|(id, now)| self.before.handshakes.get(id) == Some(now)).filter_map(|(id, now)| {
            let object = self.process.records.object(Label { kind: Kind::CmId, id: *id })?;
            let Detail::CmId(detail) = &object.detail else { return None };
            let peer = detail.destination.map_or("its peer".into(), |it| it.to_string());
            let wait = match now {
                Handshake::AwaitsReply => format!(
                    "is connecting to {peer}, which has neither accepted nor rejected: its program \
                     has yet to answer, or its host cannot be reached on UDP port 4791"
                ),
                Handshake::MustAccept => format!(
                    "has a connect request from {peer}, which waits for rdma_accept or rdma_reject"
                ),
                Handshake::MustEstablish => format!(
                    "has been accepted by {peer}, which waits until the program has fetched that \
                     event and, if the id has no QP, has called rdma_establish"
                ),
                Handshake::AwaitsReadyToUse => {
                    format!("has accepted {peer}, which has yet to confirm the connection")
                }
            };
            Some(format!("{} {wait}", object.label))
        })
    }

    /// What keeps a QP's oldest request from finishing.
    fn obstacle(&self, qp: &QpDetail, before: &QpStats, now: &QpStats) -> String {
        if now.partitioned {
            return "a partition was injected".into();
        }
        let Some(peer) = qp.peer.filter(|_| now.port_up) else {
            return if now.port_up { "its receiver is not reading" } else { "its port is down" }
                .into();
        };
        if let Some(mtu) = now.exceeded_mtu {
            let rule = Rule::PathMtu;
            return format!("its path_mtu is above the port's active_mtu of {mtu} bytes {rule}");
        }
        let (qpn, naks) = (u64::from(peer.qpn), Counter::RnrNaks);
        let is_refused = now.awaits_receive || now.counters[naks] > before.counters[naks];
        // Another host's QP may have the number of one of ours.
        let far_node = self.nodes.iter().find(|it| Some(it.0) == Node::at(peer.gid.ip()));
        let is_on_peers_host = |process: &&Process| match peer.is_remote {
            true => far_node.is_some_and(|(node, _)| process.key.0 == Some(*node)),
            false => process.key.0 == self.process.key.0,
        };
        let mut neighbours = self.everyone.iter().filter(is_on_peers_host);
        let Some((process, theirs)) = neighbours.find_map(|it| Some((it, it.qp(qpn)?))) else {
            let problem = match far_node {
                Some((node, false)) => format!("is on {node}, which is down"),
                _ if is_refused => "has no receive posted".into(),
                None if peer.is_remote => "does not answer".into(),
                _ => "does not exist".into(),
            };
            return format!("its peer, qp {qpn} at {}, {problem}", peer.gid.ip());
        };
        let problem = match (process.silence(), theirs.peer, process.stats(qpn)) {
            (Some(silence), ..) => silence.into(),
            _ if !["RTR", "RTS"].contains(&&*theirs.state) => {
                format!("is in {}", Name::from(&*theirs.state))
            }
            _ if is_refused => "has no receive posted".into(),
            (_, _, Some(stats)) if !stats.port_up => "has its port down".into(),
            (_, _, Some(stats)) if stats.partitioned => "is behind an injected partition".into(),
            (_, Some(back), _) if self.process.qp(back.qpn.into()) != Some(qp) => {
                format!("is connected to qp {} instead", back.qpn)
            }
            _ => format!(
                "does not answer; it was told to expect PSN {}, and this QP to start at {}",
                theirs.rq_psn, qp.sq_psn
            ),
        };
        format!("its peer, qp {qpn} of {}, {problem}", process.owner)
    }

    fn waiting_qp(&self, qp: &QpDetail, now: &QpStats) -> Option<String> {
        match (&*qp.state, now.posted_receives) {
            ("RESET" | "INIT", _) => Some(format!("is still in {}", qp.state)),
            (_, Some(posted @ 1..)) => {
                Some(format!("waits with {}", count(posted.into(), "posted receive")))
            }
            _ => None,
        }
    }

    fn waiting_ids(&self) -> impl Iterator<Item = String> {
        self.process.records.objects.iter().filter_map(|object| match &object.detail {
            Detail::CmId(id) if id.state == "LISTEN" => {
                Some(format!("{} listens on {}", object.label, id.source?))
            }
            _ => None,
        })
    }

    fn stuck_cq(&self, id: u64, now: &CqStats) -> Option<String> {
        if now.overrun {
            return Some("has overrun, and takes no more completions".into());
        }
        let object = self.process.records.object(Label { kind: Kind::Cq, id })?;
        let has_channel = matches!(object.detail, Detail::Cq { channel: Some(_), .. });
        let cause = match (has_channel, now.arming) {
            (false, _) => "and nobody is polling",
            (true, Arming::None) => "and is not armed, so no event will come: poll it",
            (true, Arming::Solicited) => "and is armed only for solicited ones",
            (true, Arming::Any) => {
                "from before it was armed, which raise no event: poll after arming"
            }
        };
        let is_lost_event = has_channel && now.arming == Arming::Any;
        let rule = if is_lost_event { format!(" {}", Rule::ArmThenPoll) } else { String::new() };
        (now.waiting > 0).then(|| {
            format!("has {} waiting {cause}{rule}", count(now.waiting.into(), "completion"))
        })
    }
}

fn unread_events(pending: &PendingEvents) -> Option<String> {
    let (object, events) = (pending.object, count_events(pending.unread, pending));
    // Programs that poll often leave a CQ's last event unread.
    let rule =
        if object.kind == Kind::Cq { String::new() } else { format!(" {}", Rule::DrainEvents) };
    (pending.unread > 0).then(|| format!("{object} has {events} that nobody has fetched{rule}"))
}

fn unacknowledged_events(pending: &PendingEvents) -> Option<String> {
    let object = pending.object;
    let owed = count_events(pending.unacknowledged.unsigned_abs(), pending);
    match pending.unacknowledged {
        0 => None,
        1.. => Some(format!(
            "{object} has {owed} unacknowledged, for which a destroy waits {}",
            Rule::AckOnce
        )),
        _ => Some(format!(
            "{object} has had {owed} too many acknowledged, so a destroy hangs {}",
            Rule::AckOnce
        )),
    }
}

fn count_events(n: u64, pending: &PendingEvents) -> String {
    count(n, &format!("{} event", pending.event.to_string().trim_end_matches(" event")))
}

fn count(n: u64, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}
