//! The faults that the user has asked for. They belong to the process, and outlast an engine, which
//! ends when the program closes its devices. Their lock comes after all others.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use control::tap::LoggedCall;
use control::{
    ActiveFaults, Aim, DeviceProfile, FallibleCall, Fault, FaultSpec, Injection, Limit, Node,
    PacketFault, Settings,
};
use os::fork::{PerProcess, Private};
use queue::Status;

use super::plan::Plan;
use crate::{Error, Result, lock};

static FAULTS: PerProcess<Mutex<Faults>> = PerProcess::new();
static WATCHES_POSTS: AtomicBool = AtomicBool::new(false);

struct Faults {
    plan: Plan,
    /// The process's place in its run, once it has attached.
    ordinal: Option<u32>,
    /// Whether the first call must attach before it is counted, to get the ordinal and the plan.
    is_needed_at_once: bool,
    call_log: Option<Private<OwnedFd>>,
    profile: DeviceProfile,
    node: Option<Node>,
}

impl Default for Faults {
    fn default() -> Self {
        // Attaching reports bad settings.
        let settings = Settings::of_program().cloned().unwrap_or_default();
        let open = |path| File::options().append(true).open(path).ok();
        let call_log = settings.call_log.and_then(open).map(|file| Private::new(file.into()));
        let is_needed_at_once = call_log.is_some() || !settings.faults.is_empty();
        Self {
            plan: Plan::default(),
            ordinal: None,
            is_needed_at_once,
            call_log,
            profile: settings.profile,
            node: settings.node,
        }
    }
}

/// What the engine must follow.
pub(crate) struct FaultState {
    pub active: Vec<FaultSpec>,
    /// The devices whose open contexts are to fail now.
    pub fatal: Vec<Aim>,
    pub next_change: Option<Instant>,
}

/// For an engine that has just attached.
pub(crate) fn start(settings: &Settings, ordinal: u32, of_run: &ActiveFaults) {
    lock(FAULTS.get()).ordinal.get_or_insert(ordinal);
    let first = ActiveFaults::from_start(settings);
    first.injections().iter().chain(of_run.injections()).for_each(|injection| hear(*injection));
}

pub(crate) fn hear(mut injection: Injection) {
    let (faults, spec) = (&mut *lock(FAULTS.get()), injection.spec);
    if spec.aim.includes_node(faults.node) {
        // Or the first processes of two nodes would lose the same packets.
        injection.seed ^= faults.node.map_or(0, |node| u64::from(node.number()) << 40);
        faults.plan.hear(injection, faults.ordinal.unwrap_or_default(), Instant::now());
    }
}

pub(crate) fn current_state() -> FaultState {
    let Faults { plan, call_log, .. } = &mut *lock(FAULTS.get());
    let next_change = plan.pass_time(Instant::now());

    WATCHES_POSTS.store(plan.is_counting() || call_log.is_some(), Relaxed);
    plan.changed = false;
    FaultState {
        active: plan.active().collect(),
        fatal: std::mem::take(&mut plan.fatal),
        next_change,
    }
}

pub(crate) fn find<T>(wanted: impl FnMut(Fault) -> Option<T>) -> Option<T> {
    lock(FAULTS.get()).plan.active().map(|spec| spec.fault).find_map(wanted)
}

/// The latest delay among those whose aim `is_hit`.
pub(crate) fn delay(is_hit: impl Fn(&Aim) -> bool) -> Duration {
    let of = |spec: FaultSpec| match spec.fault {
        Fault::Delay(time) if is_hit(&spec.aim) => Some(time),
        _ => None,
    };
    lock(FAULTS.get()).plan.active().filter_map(of).last().unwrap_or_default()
}

pub(crate) fn should_inject(packet_fault: PacketFault, is_hit: impl Fn(&Aim) -> bool) -> bool {
    lock(FAULTS.get()).plan.draw(packet_fault, is_hit)
}

/// Whether posts must leave the express lane, to be counted.
#[inline(always)]
pub(crate) fn watch_posts() -> bool {
    WATCHES_POSTS.load(Relaxed)
}

/// Counts a send request. Returns the status that it must fail with, and whether
/// `Engine::follow_faults` is due before it is posted.
pub(crate) fn count_request() -> (Option<Status>, bool) {
    let plan = &mut lock(FAULTS.get()).plan;
    match plan.count(None) {
        Some(Fault::Request(status)) => (Some(status), plan.changed),
        _ => (None, plan.changed),
    }
}

/// Whether calls cannot be counted until the process has attached once.
pub(crate) fn need_first_attachment() -> bool {
    let faults = lock(FAULTS.get());
    faults.is_needed_at_once && faults.ordinal.is_none()
}

/// Refuses the call if a fault strikes.
pub(crate) fn count_call(call: FallibleCall) -> Result<()> {
    let faults = &mut *lock(FAULTS.get());
    if let (Some(log), Some(ordinal)) = (&faults.call_log, faults.ordinal) {
        let line =
            LoggedCall { ordinal, pid: std::process::id(), call, node: faults.node }.to_string();
        rustix::io::write(log, line.as_bytes())?;
    }
    match faults.plan.count(Some(call)) {
        Some(Fault::Call(_, errno)) => Err(Error::Injected(errno as i32)),
        _ => Ok(()),
    }
}

/// The device's `own` limit, or the profile's or a fault's if that is tighter.
pub fn tightest(limit: Limit, own: u64) -> u64 {
    let given = find(|fault| match fault {
        Fault::Limit(which, most) if which == limit => Some(most),
        _ => None,
    });
    [given, of_profile(limit)].into_iter().flatten().fold(own, u64::min)
}

fn of_profile(limit: Limit) -> Option<u64> {
    lock(FAULTS.get()).profile.limit(limit)
}

/// Refuses a `value` beyond what the profile or a fault allows.
pub(crate) fn check(limit: Limit, value: impl Into<u64>) -> Result<()> {
    let value = value.into();
    match tightest(limit, value) {
        most if most < value => {
            let set_by = if of_profile(limit) == Some(most) { "profile's" } else { "fault" };
            Err(Error::OverLimit { limit, value, most, set_by })
        }
        _ => Ok(()),
    }
}
