//! Writing a timeline in Chrome's trace event format, which Perfetto reads.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::Result;
use control::trace::Track;
use serde_json::{Value, json};

use super::timeline::{Step, Timeline};

/// How long a step is drawn if it has no length of its own and nothing follows sooner.
const SHORTEST_NANOSECONDS: u64 = 5000;

/// QPNs have 24 bits.
fn thread(track: Track) -> (u32, String) {
    match track {
        Track::Qp(qpn) => (qpn, format!("qp {qpn}")),
        Track::Srq(number) => ((1 << 24) + number, format!("srq {number}")),
        Track::Process => (1 << 25, "events".into()),
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}

/// When each step's successor on its track begins.
fn next_starts(steps: &[Step]) -> Vec<u64> {
    let mut next = HashMap::new();
    let later = steps.iter().rev().map(|step| next.insert((step.pid, step.track), step.start));
    let mut starts: Vec<_> = later.map(|start| start.unwrap_or(u64::MAX)).collect();
    starts.reverse();
    starts
}

pub fn write(timeline: &Timeline, is_cut: bool, out: &mut impl Write) -> Result<()> {
    let Timeline { processes, steps, arrows, lifetimes } = timeline;
    let origin = steps.first().map_or(0, |step| step.start);
    let event = |phase: &str, name: &str, step: &Step| json!({"ph": phase, "name": name, "cat": "rdma", "pid": step.pid, "tid": thread(step.track).0, "ts": microseconds(step.start - origin)});
    let with = |mut event: Value, key: &str, value: Value| {
        event[key] = value;
        event
    };

    let names = processes.iter().map(|(pid, name)| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
    let tracks: BTreeSet<_> = steps.iter().map(|step| (step.pid, step.track)).collect();
    let tracks = tracks.into_iter().map(|(pid, track)| {
        let (tid, name) = thread(track);
        json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
    });
    let slices = steps.iter().zip(next_starts(steps)).map(|(step, next)| {
        let end = step.end.max(step.start + SHORTEST_NANOSECONDS).min(next);
        let slice =
            with(event("X", &step.name, step), "dur", microseconds(end - step.start).into());
        with(slice, "args", step.details.clone())
    });
    let flows = arrows.iter().enumerate().flat_map(|(id, &(from, to))| {
        let ends = [
            event("s", "request", &steps[from]),
            with(event("f", "request", &steps[to]), "bp", "e".into()),
        ];
        ends.map(|end| with(end, "id", id.into()))
    });
    let outstanding = lifetimes.iter().enumerate().flat_map(|(id, &(post, poll))| {
        let (post, name) = (&steps[post], format!("{} outstanding", thread(steps[post].track).1));
        let begin = with(event("b", &name, post), "args", post.details.clone());
        let ends = [begin].into_iter().chain(poll.map(|poll| event("e", &name, &steps[poll])));
        ends.map(move |end| with(end, "id2", json!({"local": id.to_string()})))
    });
    let cut = steps
        .last()
        .filter(|_| is_cut)
        .map(|last| with(event("i", "the trace is cut here", last), "s", "g".into()));

    writeln!(out, r#"{{"displayTimeUnit":"ns","otherData":{{"cut":{is_cut}}},"traceEvents":["#)?;
    for (index, event) in
        names.chain(tracks).chain(slices).chain(flows).chain(outstanding).chain(cut).enumerate()
    {
        write!(out, "{}{}", if index == 0 { "" } else { "," }, crate::json::line(&event)?)?;
    }
    Ok(writeln!(out, "]}}")?)
}
