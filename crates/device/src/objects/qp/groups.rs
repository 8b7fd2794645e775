//! Attaching a UD QP to multicast groups.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::{CmAction, MulticastGroup, Reception};
use os::multicast::Subscription;
use queue::QpType;
use wire::packet::PORT;
use wire::{Gid, Qpn};

use super::Qp;
use crate::diag::say;
use crate::engine::Engine;
use crate::error::MulticastError;
use crate::{Result, lock};

/// Only the application's calls on the QP take this lock, so it may be held while they wait.
pub(super) type Memberships = Mutex<Vec<Membership>>;

impl Qp {
    /// Attaching it again changes nothing.
    pub fn attach(&self, gid: Gid) -> Result<()> {
        if !gid.is_multicast() {
            return Err(MulticastError::NotAGroup(gid).into());
        }
        if self.config.qp_type != QpType::Ud {
            return Err(MulticastError::NotUd(gid).into());
        }
        let group = MulticastGroup { interface: self.context.device().interface(), gid };
        let mut memberships = lock(&self.memberships);
        if memberships.iter().all(|membership| membership.group != group) {
            memberships.push(Membership::new(&self.number.engine, group, self.qpn)?);
        }
        Ok(())
    }

    pub fn detach(&self, gid: Gid) -> Result<()> {
        let mut memberships = lock(&self.memberships);
        let position = memberships.iter().position(|membership| membership.group.gid == gid);
        memberships.swap_remove(position.ok_or(MulticastError::NotAttached(gid))?);
        Ok(())
    }

    /// Refuses to let the QP go while it is in a group, unless its device has failed: an id
    /// whose device is gone can no longer leave.
    pub fn check_detached(&self) -> Result<()> {
        match lock(&self.memberships).first().filter(|_| self.context.check_working().is_ok()) {
            Some(membership) => Err(MulticastError::StillAttached(membership.group.gid).into()),
            None => Ok(()),
        }
    }
}

/// A QP's place in a group. Dropping it detaches the QP.
pub(super) struct Membership {
    engine: Arc<Engine>,
    group: MulticastGroup,
    qpn: Qpn,
}

impl Membership {
    /// Whatever is sent to the group after this returns, by any process, reaches the QP.
    fn new(engine: &Arc<Engine>, group: MulticastGroup, qpn: Qpn) -> Result<Self> {
        let (links, client) = (&engine.links, &engine.services.client);
        let hears_packets = links.multicasts_on_wire(group) && open_port(engine);
        // What has arrived so far was sent before the QP was attached.
        engine.catch_up();
        links.groups.attach(group, qpn, || {
            let (mut subscription, mut reception) = (None, Reception::SharedMemory);
            if hears_packets {
                let address = group.gid.ip();
                // Otherwise the broker subscribes, since the port is not our user's.
                if address.is_ipv6() || engine.services.settings.as_other_user().is_none() {
                    subscription = Some(Subscription::new(address, PORT, group.interface)?);
                }
                links.udp.rx.overhear_multicast(true)?;
                reception = Reception::BothLinks;
            }
            client.submit(&[CmAction::Member(group, Some(reception))]);
            Ok(subscription)
        })?;
        let membership = Self { engine: engine.clone(), group, qpn };
        client.ask_for_members(group)?;
        Ok(membership)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Self { engine, group, qpn } = self;
        // A NIC would have delivered what has arrived so far.
        engine.catch_up();
        engine.links.groups.detach(*group, *qpn, |groups_left| {
            engine.services.client.submit(&[CmAction::Member(*group, None)]);
            if groups_left == 0 {
                // If this fails, we only go on dropping packets that the kernel could have.
                let _ = engine.links.udp.rx.overhear_multicast(false);
            }
        });
        // This waits for the deliveries that began with the QP still in the group.
        engine.catch_up();
    }
}

fn open_port(engine: &Engine) -> bool {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);

    let Err(error) = engine.links.udp.open_port() else { return true };
    if !HAS_WARNED.swap(true, Relaxed) {
        say(format_args!("multicast from other hosts cannot arrive: {error}"));
    }
    false
}
