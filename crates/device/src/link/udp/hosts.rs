//! The remote hosts that QPs are connected to, and the turns of the QPs that wait for each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use os::clock;
use os::lock::Lock;
use progress::Work;
use progress::tuning::TURNS_PER_HOST;
use transport::roce::RemoteHost;
use wire::Gid;

use super::Connection;
use crate::link::interface::{Qps, Then};
use crate::lock;
use crate::schedule::{Alarm, Task};
use crate::services::Services;

pub(super) type SharedHost = Arc<Lock<RemoteHost>>;

#[derive(Default)]
pub(super) struct Hosts(Mutex<BTreeMap<Gid, Weak<Lock<RemoteHost>>>>);

impl Hosts {
    pub fn get(&self, address: Gid) -> SharedHost {
        let mut hosts = lock(&self.0);
        hosts.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let host = SharedHost::default();
            hosts.retain(|_, host| host.strong_count() > 0);
            hosts.insert(address, Arc::downgrade(&host));
            host
        })
    }

    pub fn serve_all(&self, services: &Services, qps: &impl Qps<Connection>) -> Work {
        let (hosts, now): (Vec<_>, _) =
            (lock(&self.0).values().filter_map(Weak::upgrade).collect(), clock::now());
        hosts.iter().fold(Work::NONE, |work, host| {
            host.lock().on_timer(now);
            work + serve(services, qps, host)
        })
    }
}

/// Lets the QPs that wait for `host` send, while it has room. No QP's lock may be held.
pub(super) fn serve(services: &Services, qps: &impl Qps<Connection>, host: &SharedHost) -> Work {
    let (next_turn, mut work) = (|| host.lock().next_turn(), Work::NONE);
    for qpn in std::iter::from_fn(next_turn).take(TURNS_PER_HOST) {
        qps.with(qpn, |locked| {
            let connection = locked.connection.filter(|it| it.goes_to(host));
            work += connection.map_or(Work::NONE, |it| it.take_turn(services, locked.qp));
            Then::DeliverCompletions
        });
        if work >= Work::WIRE_TURN {
            break;
        }
    }
    if set_alarm(services, &mut host.lock()) {
        services.tasks.push(Task::ServeHosts, &services.timers);
    }
    work
}

/// For after any change to `host`. Returns whether a QP is due for its turn now.
#[inline]
pub(super) fn set_alarm(services: &Services, host: &mut RemoteHost) -> bool {
    if let Some(deadline) = host.take_new_deadline() {
        services.timers.schedule(deadline, Alarm::Hosts);
    }
    host.has_turn_due()
}
