//! Polling, arming and posting receives while the monitors are on.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use control::trace::Track;
use control::{ChaosKind, ChaosKinds};
use queue::{Arm, Completion, Sge};
use wire::Qpn;

use crate::completions::SharedCq;
use crate::engine::{Engine, stand_still};
use crate::monitor::ReceiveQueueId;
use crate::services::Services;

#[inline(never)]
pub(super) fn poll(
    engine: &Engine,
    cq: &SharedCq,
    most: usize,
    take: &mut dyn FnMut(usize, &Completion, u64),
) -> usize {
    let (memory, monitors) = (&engine.services.memory, engine.services.monitors());
    engine.poll(most, &cq.waiting);
    // Whatever comes meanwhile piles up, which matters only to a CQ that may not hold it.
    if monitors.chaos.has(ChaosKind::Bursts)
        && cq.waiting.load(Relaxed) > 0
        && cq.queue.lock().can_overrun()
        && let Some(time) = monitors.chaos.choose(ChaosKind::Bursts)
    {
        stand_still(engine, time);
    }
    let (mut count, mut has_sends) = (0, false);
    // The application may read a completion only once this has returned.
    while count < most
        && cq.waiting.load(Relaxed) > 0
        && let Some((completion, timestamp)) = cq.change(|queue| queue.pop())
    {
        match completion.opcode.is_receive() {
            true => {
                await_established(engine, completion.qpn);
                monitors.ownership.on_receive_polled(&completion);
                memory.fill_receive(&completion)
            }
            false => has_sends = true,
        }
        monitors.marks.iter().for_each(|marks| marks.on_polled(&completion));
        monitors.trace.iter().for_each(|trace| trace.polled(&completion));
        take(count, &completion, timestamp);
        count += 1;
    }
    if has_sends {
        monitors.ownership.on_send_polled();
    }
    cq.discards.on_poll(cq, count > 0);
    count
}

/// Data can overtake the RTU here as on a NIC. Under chaos only `cm-timing` lets the application
/// see that, so that a sweep can tell who relies on the order.
fn await_established(engine: &Engine, qpn: Qpn) {
    const STEP: Duration = Duration::from_millis(1);
    const MOST_STEPS: usize = 200;

    let is_kept_in_order = |kinds: ChaosKinds| !kinds.contains(ChaosKind::CmTiming);
    if engine.services.settings.chaos.is_some_and(is_kept_in_order) && engine.cm.is_accepting(qpn) {
        for _ in (0..MOST_STEPS).take_while(|_| engine.cm.is_accepting(qpn)) {
            stand_still(engine, STEP);
        }
        engine.cm.forget_accept(qpn);
        // Another thread of the application may have to fetch the event.
        stand_still(engine, STEP);
    }
}

/// What comes just before arming need raise no event. What comes just after raises one, though the
/// poll that follows may take it.
#[cold]
pub(super) fn arm(engine: &Engine, cq: &SharedCq, arm: Arm) {
    let pause = |kind| {
        let time = cq.channel.as_ref().and_then(|_| engine.services.monitors().chaos.choose(kind));
        time.inspect(|time| stand_still(engine, *time)).is_some()
    };
    // A pause now would bring the early event a completion after all.
    let follows_early_event = cq.has_early_event.swap(false, Relaxed);
    if !follows_early_event {
        pause(ChaosKind::Arming);
    }
    match engine.services.monitors().chaos.has(ChaosKind::Arming) {
        true => cq.queue.lock().arm(arm),
        false => cq.arm(arm),
    }
    if !follows_early_event && pause(ChaosKind::EmptyWakeUps) {
        cq.has_early_event.store(cq.queue.lock().armed().is_none(), Relaxed);
    }
}

/// Lets a message that is on its way come first, if it would find no receive.
#[cold]
pub(super) fn before_receives(engine: &Engine, would_be_refused: impl FnOnce() -> bool) {
    let chaos = &engine.services.monitors().chaos;
    if chaos.has(ChaosKind::Early)
        && would_be_refused()
        && let Some(time) = chaos.choose(ChaosKind::Early)
    {
        stand_still(engine, time);
    }
}

/// The queue's lock is held, so the receive cannot have completed.
#[cold]
pub(super) fn on_receive_posted(
    services: &Services,
    queue: ReceiveQueueId,
    wr_id: u64,
    sges: &[Sge],
) {
    if let Some(marks) = &services.monitors().marks {
        marks.mark_receive(
            queue,
            wr_id,
            sges.iter().filter_map(|sge| sge.stretch(&services.memory)).collect(),
        );
    }
    if let Some(trace) = &services.monitors().trace {
        let track = match queue {
            ReceiveQueueId::Qp(qpn) => Track::Qp(qpn.get()),
            ReceiveQueueId::Srq(number) => Track::Srq(number),
        };
        trace.receive_posted(track, wr_id, sges);
    }
}
