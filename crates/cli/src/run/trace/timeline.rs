//! Joining up the events of each request, which come from the two ends of its connection.

use std::collections::{BTreeMap, HashMap, VecDeque};

use control::Name;
use control::trace::{Event, Request, Track, What};
use serde_json::{Value, json};

/// Something that has happened on a track. Times are in nanoseconds.
pub struct Step {
    pub pid: u32,
    pub track: Track,
    pub start: u64,
    pub end: u64,
    pub name: String,
    pub details: Value,
}

/// Steps are named by their place in `steps`.
#[derive(Default)]
pub struct Timeline {
    pub processes: BTreeMap<u32, Name>,
    pub steps: Vec<Step>,
    pub arrows: Vec<(usize, usize)>,
    /// Each request's post, and the poll that has covered it.
    pub lifetimes: Vec<(usize, Option<usize>)>,
}

struct Posted<'a> {
    request: &'a Request,
    step: usize,
    lifetime: usize,
    served: Option<usize>,
    /// A responder notes its step only after answering, so this may be noted first.
    result: Option<usize>,
}

#[derive(Default)]
struct Qp<'a> {
    /// By index. The poll of one may be noted before its responder's step, so they are all kept.
    requests: BTreeMap<u64, Posted<'a>>,
    /// The first that no poll has covered.
    uncovered: u64,
    /// The steps that have taken a receive whose completion is still to be polled.
    arrivals: VecDeque<usize>,
    latest_served: Option<usize>,
}

/// A sender's QP and a PSN.
type Packet = (u32, u32);

struct Builder<'a> {
    timeline: Timeline,
    qps: HashMap<u32, Qp<'a>>,
    /// The index of the request that began with each packet. A sender notes that only after sending.
    first_packets: HashMap<Packet, VecDeque<u64>>,
}

impl Timeline {
    /// `events` are in the order of time.
    pub fn of(events: &[Event]) -> Self {
        let mut first_packets = HashMap::<_, VecDeque<_>>::new();
        for event in events {
            if let (Track::Qp(qpn), What::Sent { index, psn }) = (event.track, &event.what) {
                first_packets.entry((qpn, *psn)).or_default().push_back(*index);
            }
        }
        let mut builder = Builder { timeline: Self::default(), qps: HashMap::new(), first_packets };
        events.iter().for_each(|event| builder.add(event));
        builder.timeline
    }
}

fn hex(address: u64) -> String {
    format!("{address:#x}")
}

impl<'a> Builder<'a> {
    fn step(
        &mut self,
        &Event { time, pid, track, .. }: &Event,
        name: String,
        details: Value,
    ) -> usize {
        self.timeline.steps.push(Step { pid, track, start: time, end: time, name, details });
        self.timeline.steps.len() - 1
    }

    fn qp(&mut self, event: &Event) -> &mut Qp<'a> {
        self.qps.entry(if let Track::Qp(qpn) = event.track { qpn } else { 0 }).or_default()
    }

    fn add(&mut self, event: &'a Event) {
        match &event.what {
            What::Attached(name) => _ = self.timeline.processes.insert(event.pid, name.clone()),
            What::Sent { .. } => {}
            What::Posted(request) => self.add_post(event, request),
            What::ReceivePosted { wr_id, iova, len } => {
                self.step(
                    event,
                    "post RECV".into(),
                    json!({"wr_id": wr_id.to_string(), "address": hex(*iova), "bytes": len}),
                );
            }
            What::Served { from, psn, opcode, iova, len } => {
                let verb = if matches!(&**opcode, "SEND" | "WRITE") { "place" } else { "serve" };
                let step = self.step(
                    event,
                    format!("{verb} {opcode}"),
                    json!({"from_qp": from, "address": hex(*iova), "bytes": len}),
                );
                let takes_receive =
                    psn.and_then(|psn| self.join(step, (*from, psn))).unwrap_or(opcode == "SEND");
                let qp = self.qp(event);
                qp.latest_served = Some(step);
                qp.arrivals.extend(takes_receive.then_some(step));
            }
            What::Continued { len } => {
                if let Some(step) = self.qp(event).latest_served {
                    let Step { end, details, .. } = &mut self.timeline.steps[step];
                    (*end, details["bytes"]) = (
                        event.time,
                        (details["bytes"].as_u64().unwrap_or(0) + u64::from(*len)).into(),
                    );
                }
            }
            What::Answered { index } => self.add_result(event, *index),
            What::Polled { wr_id, opcode, is_receive, status, len } => {
                let name = if status == "SUCCESS" {
                    format!("poll {opcode}")
                } else {
                    format!("poll {opcode}: {status}")
                };
                let step = self.step(
                    event,
                    name,
                    json!({"wr_id": wr_id.to_string(), "status": status, "bytes": len}),
                );
                if *is_receive {
                    let arrival = self.qp(event).arrivals.pop_front();
                    self.timeline.arrows.extend(arrival.map(|arrival| (arrival, step)));
                } else {
                    self.cover(event, step, |it| {
                        it.wr_id == *wr_id && (it.is_signaled || status != "SUCCESS")
                    });
                }
            }
            What::State(state) => {
                self.step(event, format!("to {state}"), json!({}));
                if state == "RESET" {
                    *self.qp(event) = Qp::default();
                }
            }
            What::Cm { id, event: name } => {
                _ = self.step(event, name.clone(), json!({"cm_id": id}))
            }
        }
    }

    fn add_post(&mut self, event: &Event, request: &'a Request) {
        let Request { index, wr_id, opcode, iova, len, peer, remote_iova, is_signaled, .. } =
            request;
        // A viewer would round a large number, and a `wr_id` is often a pointer.
        let mut details = json!({"wr_id": wr_id.to_string(), "address": hex(*iova), "bytes": len, "to_qp": peer, "signaled": is_signaled});
        if let Some(iova) = remote_iova {
            details["remote_address"] = hex(*iova).into();
        }
        let (step, lifetime) =
            (self.step(event, format!("post {opcode}"), details), self.timeline.lifetimes.len());
        self.timeline.lifetimes.push((step, None));
        self.qp(event)
            .requests
            .insert(*index, Posted { request, step, lifetime, served: None, result: None });
    }

    /// Joins a step of the responder to its request, and says whether that takes a receive.
    fn join(&mut self, step: usize, packet @ (from, _): Packet) -> Option<bool> {
        let (indices, Qp { requests, .. }) =
            (self.first_packets.get_mut(&packet)?, self.qps.get_mut(&from)?);
        let oldest = *requests.keys().next()?;
        // An earlier connection of that QP may have used the PSN in vain.
        indices.retain(|index| *index >= oldest);
        let posted = requests.get_mut(&indices.pop_front()?)?;
        posted.served = Some(step);
        self.timeline.arrows.push((posted.step, step));
        self.timeline.arrows.extend(posted.result.map(|result| (step, result)));
        self.timeline.steps[step].details["wr_id"] = posted.request.wr_id.to_string().into();
        Some(posted.request.takes_receive)
    }

    fn add_result(&mut self, event: &Event, index: u64) {
        let Some(&Posted { request, served, .. }) = self.qp(event).requests.get(&index) else {
            return;
        };
        let details = json!({"wr_id": request.wr_id.to_string(), "address": hex(request.iova), "bytes": request.len});
        let step = self.step(event, format!("place result of {}", request.opcode), details);
        self.timeline.arrows.extend(served.map(|served| (served, step)));
        self.qp(event).requests.entry(index).and_modify(|posted| posted.result = Some(step));
    }

    /// A completion covers its own request, and the unsignaled ones before it.
    fn cover(&mut self, event: &Event, poll: usize, is_its_own: impl Fn(&Request) -> bool) {
        let Qp { requests, uncovered, .. } = self.qp(event);
        let Some((&own, _)) = requests.range(*uncovered..).find(|(_, it)| is_its_own(it.request))
        else {
            return;
        };
        let covered: Vec<_> = requests
            .range(std::mem::replace(uncovered, own + 1)..=own)
            .map(|(_, it)| it.lifetime)
            .collect();
        covered.into_iter().for_each(|lifetime| self.timeline.lifetimes[lifetime].1 = Some(poll));
    }
}
