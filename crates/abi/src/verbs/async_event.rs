//! A context's asynchronous events.

use std::ffi::c_int;

use device::{AsyncEvent, Cookie};
use queue::Event;
use sys::*;

use super::{context, object};
use crate::edge::{Output, call, count, input, set_errno, take_token};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    const NAME: &str = "ibv_get_async_event";
    // SAFETY: see the module's comment.
    let checked = call(NAME, || unsafe {
        Ok((&context::get(context)?.context, Output::new(event, "event")?))
    });
    let Ok((context, event)) = checked.0 else { return -1 };
    while !context.events_have_ended() {
        if !take_token(context.event_fd()) {
            return -1;
        }
        if let Ok(Some((source, what))) = call(NAME, || Ok(context.fetch_event())).0 {
            // Each member of the union that names an object is a pointer.
            let mut element = ibv_async_event_element { qp: object::from_cookie(source) };
            if source == Cookie::NONE && what != AsyncEvent::DeviceFatal {
                element.port_num = queue::limits::PORT.into();
            }
            let known = EVENTS.iter().find(|(known, _)| *known == what);
            event.set(ibv_async_event { element, event_type: known.map_or(!0, |(_, code)| *code) });
            return 0;
        }
    }
    set_errno(libc::EIO);
    -1
}

const EVENTS: [(AsyncEvent, u32); 12] = [
    (AsyncEvent::CqOverrun, IBV_EVENT_CQ_ERR),
    (AsyncEvent::SrqLimitReached, IBV_EVENT_SRQ_LIMIT_REACHED),
    (AsyncEvent::Qp(Event::Fatal), IBV_EVENT_QP_FATAL),
    (AsyncEvent::Qp(Event::InvalidRequest), IBV_EVENT_QP_REQ_ERR),
    (AsyncEvent::Qp(Event::AccessViolation), IBV_EVENT_QP_ACCESS_ERR),
    (AsyncEvent::Qp(Event::CommunicationEstablished), IBV_EVENT_COMM_EST),
    (AsyncEvent::Qp(Event::LastReceiveReached), IBV_EVENT_QP_LAST_WQE_REACHED),
    (AsyncEvent::Qp(Event::SendQueueDrained), IBV_EVENT_SQ_DRAINED),
    (AsyncEvent::PortActive, IBV_EVENT_PORT_ACTIVE),
    (AsyncEvent::PortError, IBV_EVENT_PORT_ERR),
    (AsyncEvent::GidChange, IBV_EVENT_GID_CHANGE),
    (AsyncEvent::DeviceFatal, IBV_EVENT_DEVICE_FATAL),
];

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the event is one that we gave out, so its type says which member is set, and that
    // object waits for this acknowledgement before it goes.
    let _ = call("ibv_ack_async_event", || unsafe {
        let ibv_async_event { element, event_type } = *input(event, "event")?;
        let Some(&(what, _)) = EVENTS.iter().find(|(_, code)| *code == event_type) else {
            return Ok(());
        };
        let (cq, srq, qp) = (element.cq, element.srq, element.qp);
        let (context, completed) = match what {
            AsyncEvent::CqOverrun => {
                (object::with_context(cq)?.1, &raw mut (*cq).async_events_completed)
            }
            AsyncEvent::SrqLimitReached => {
                (object::with_context(srq)?.1, &raw mut (*srq).events_completed)
            }
            AsyncEvent::Qp(_) => (object::with_context(qp)?.1, &raw mut (*qp).events_completed),
            _ => return Ok(()),
        };
        count(completed, 1);
        context::get(context)?.context.acknowledge_event(Cookie(qp.addr()), what);
        Ok(())
    });
}
