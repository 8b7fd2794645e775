//! Rates from one census to the next, as rows that fit 80 columns.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use control::stats::{Counter, Counters};
use control::{MemberKey, Name, Node};

use crate::inspect::census::Process;

/// The views that a sparkline covers.
const SPAN: usize = 12;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const NAME_WIDTH: usize = 23;

pub struct View {
    pub summary: String,
    pub header: String,
    pub rows: Vec<String>,
}

/// A process, or one of its QPs.
type Key = ((Option<Node>, MemberKey), Option<u64>);

#[derive(Default)]
pub struct History {
    trends: BTreeMap<Key, Trend>,
}

#[derive(Clone)]
struct Trend {
    at: Instant,
    counters: Counters,
    /// Sends, receives and bytes sent, each second.
    rates: [f64; 3],
    /// Requests each second, oldest first.
    activity: [f64; SPAN],
}

impl Trend {
    fn following(earlier: Option<&Self>, counters: Counters, at: Instant) -> Self {
        let Some(earlier) = earlier else {
            return Self { at, counters, rates: [0.0; 3], activity: [0.0; SPAN] };
        };
        let seconds = (at - earlier.at).as_secs_f64();
        let rate = |it| counters[it].saturating_sub(earlier.counters[it]) as f64 / seconds;
        let (rates, mut activity) =
            ([Counter::Sends, Counter::Receives, Counter::SendBytes].map(rate), earlier.activity);
        activity.rotate_left(1);
        activity[SPAN - 1] = rates[0] + rates[1];
        Self { at, counters, rates, activity }
    }

    /// Over the whole span, so that rows do not change places at every view.
    fn rank(&self) -> Reverse<(u64, u64)> {
        Reverse((
            self.activity.iter().sum::<f64>().ceil() as u64,
            self.errors() + self.counters.retries(),
        ))
    }

    fn errors(&self) -> u64 {
        self.counters[Counter::Failed] + self.counters[Counter::Refused]
    }

    fn sparkline(&self) -> String {
        let peak = self.activity.into_iter().fold(0.0, f64::max);
        let bar =
            |rate: f64| if rate > 0.0 { BARS[(rate / peak * 7.0).round() as usize] } else { ' ' };
        self.activity.into_iter().map(bar).collect()
    }
}

impl History {
    /// The processes and then the QPs, each with the busiest first.
    pub fn advance(&mut self, processes: &[Process], now: Instant) -> View {
        let earlier = std::mem::take(&mut self.trends);
        let mut follow = |key, counters: Option<Counters>| {
            let trend = Trend::following(earlier.get(&key), counters?, now);
            self.trends.insert(key, trend.clone());
            Some(trend)
        };
        let rank = |trend: &Option<Trend>| (trend.is_none(), trend.as_ref().map(Trend::rank));
        let (mut rows, mut qps) = (Vec::new(), Vec::new());
        for process in processes {
            let node = process.owner.node.map(|node| format!("{node}:")).unwrap_or_default();
            for (qpn, qp) in process.qps() {
                let trend =
                    follow((process.key, Some(qpn)), process.stats(qpn).map(|it| it.counters));
                let via = qp.peer.map_or("", |peer| if peer.by_packets { "udp" } else { "shm" });
                let name =
                    format!("{node}{}/{qpn} {} {via}", process.owner.pid, Name::from(&*qp.qp_type));
                qps.push((rank(&trend), row(&name, &Name::from(&*qp.state).to_string(), trend)));
            }

            let total = process.stats.is_some().then(|| {
                let mut total = Counters::default();
                process.totals.values().for_each(|counters| total += *counters);
                total
            });
            let trend = follow((process.key, None), total);
            let name = format!("{node}{} {}", process.owner.pid, process.owner.comm);
            let state =
                process.silence().map_or("", |_| if process.stopped { "STOP" } else { "HUNG" });
            rows.push((rank(&trend), row(&name, state, trend)));
        }
        rows.sort_by_key(|(rank, _)| *rank);
        qps.sort_by_key(|(rank, _)| *rank);
        View {
            summary: format!("processes: {}, QPs: {}", rows.len(), qps.len()),
            header: line(
                "PID COMMAND or PID/QPN",
                "STATE",
                ["SEND/s", "RECV/s", "BYTE/s", "RETRY", "ERROR"].map(String::from),
                "REQUESTS/s",
            ),
            rows: rows.into_iter().chain(qps).map(|(_, row)| row).collect(),
        }
    }
}

fn row(name: &str, state: &str, trend: Option<Trend>) -> String {
    let Some(trend) = trend else { return line(name, state, ["-"; 5].map(String::from), "") };
    let ([sends, receives, bytes], retries) = (trend.rates, trend.counters.retries() as f64);
    line(
        name,
        state,
        [sends, receives, bytes, retries, trend.errors() as f64].map(short),
        &trend.sparkline(),
    )
}

fn line(name: &str, state: &str, numbers: [String; 5], sparkline: &str) -> String {
    let numbers: String = numbers.iter().map(|number| format!("{number:>7}")).collect();
    format!("{name:NAME_WIDTH$.NAME_WIDTH$} {state:5.5}{numbers}  {sparkline}").trim_end().into()
}

/// In at most five characters.
fn short(number: f64) -> String {
    let mut scaled =
        (0..).map(|power| number / 1000f64.powi(power)).zip(["", "k", "M", "G", "T", "P", "E"]);
    match scaled.find(|(number, _)| *number < 999.5) {
        Some((number, prefix)) if number < 99.95 && !prefix.is_empty() => {
            format!("{number:.1}{prefix}")
        }
        Some((number, prefix)) => format!("{number:.0}{prefix}"),
        None => "huge".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_row_shows_rates_and_their_history() {
        let (start, mut counters, mut trend) = (Instant::now(), Counters::default(), None);
        for (half_seconds, sends) in [(0, 0), (1, 1000), (2, 0), (3, 7000), (4, 4000)] {
            counters[Counter::Sends] += sends;
            counters[Counter::SendBytes] += sends * 64_000;
            let at = start + Duration::from_millis(500) * half_seconds;
            trend = Some(Trend::following(trend.as_ref(), counters, at));
        }
        let row = row("a name that is too long for its column", "RTS", trend);
        assert_eq!(
            row,
            "a name that is too long RTS     8.0k      0   512M      0      0          ▂ █▅"
        );
    }
}
