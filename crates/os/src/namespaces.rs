//! New namespaces for a process that has one thread, and the capabilities that go with them.

use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

const NEEDED: [CapabilitySet; 2] = [CapabilitySet::SYS_ADMIN, CapabilitySet::NET_ADMIN];

fn unshare(flags: UnshareFlags) -> Result<(), Errno> {
    // SAFETY: no caller passes `FILES`, which would take descriptors from under their owners.
    unsafe { thread::unshare_unsafe(flags) }
}

/// Gives the process a network and mounts of its own, and its children the right to do the same.
/// Unless it has that right already, it enters a user namespace in which it keeps its ids.
pub fn enter_private_network() -> io::Result<()> {
    let own = UnshareFlags::NEWNET | UnshareFlags::NEWNS;
    let held = thread::capabilities(None)?.effective;
    if geteuid().is_root() && NEEDED.iter().all(|it| held.contains(*it)) {
        return Ok(unshare(own)?);
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(own | UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    let inheritable = NEEDED.into_iter().collect();
    thread::set_capabilities(None, CapabilitySets { inheritable, ..thread::capabilities(None)? })?;
    Ok(NEEDED
        .into_iter()
        .try_for_each(|it| thread::configure_capability_in_ambient_set(it, true))?)
}

/// Gives the process all that a host has of its own. Its next child is process 1 there.
pub fn enter_new_host() -> io::Result<()> {
    use UnshareFlags as New;

    Ok(unshare(New::NEWNET | New::NEWNS | New::NEWUTS | New::NEWIPC | New::NEWPID)?)
}

/// Undoes what [`enter_private_network`] has passed on. Root's capabilities are its own.
pub fn drop_lent_capabilities() -> io::Result<()> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(if geteuid().is_root() { Ok(()) } else { thread::set_capabilities(None, sets) }?)
}
