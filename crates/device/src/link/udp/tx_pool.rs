//! Which socket the packets for each destination leave by.
//!
//! A destination is a host and a slot. Two slots of one host never share a socket, because the
//! receiving kernel coalesces packets by their ports and would deliver both to one process. Two hosts
//! share one only once there are many, because packets for a dead host fill their socket's buffer.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use os::clock;
use queue::Path;
use wire::{Gid, Qpn, Slot};

use super::tx_socket::TxSocket;
use crate::lock;
use crate::schedule::Timers;
use crate::services::Services;

/// Beyond this many, a socket is opened only if none can be shared or closed.
const MOST_SOCKETS: usize = 64;
/// A socket that no QP has used for this long is closed when another is opened.
const IDLE: Duration = Duration::from_secs(1);

/// One destination's use of a socket. It stays while a connected QP holds this.
pub(crate) struct TxLease(Arc<TxSocket>);

impl Deref for TxLease {
    type Target = TxSocket;

    #[inline(always)]
    fn deref(&self) -> &TxSocket {
        &self.0
    }
}

struct Entry {
    lease: Arc<TxLease>,
    used_at: Instant,
}

impl Entry {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.lease) > 1 || self.lease.has_unsent()
    }
}

#[derive(Default)]
pub(super) struct TxPool(Mutex<BTreeMap<(Gid, Slot), Entry>>);

fn destination(path: &Path, qpn: Qpn) -> (Gid, Slot) {
    (path.vector.destination, qpn.slot())
}

impl TxPool {
    pub fn has_socket_for(&self, path: &Path, qpn: Qpn) -> bool {
        lock(&self.0).contains_key(&destination(path, qpn))
    }

    pub fn lease(
        &self,
        services: &Services,
        echoes_multicast: bool,
        path: &Path,
        qpn: Qpn,
    ) -> io::Result<Arc<TxLease>> {
        let (mut entries, key @ (host, _), used_at) =
            (lock(&self.0), destination(path, qpn), clock::now());
        if let Some(entry) = entries.get_mut(&key) {
            entry.used_at = used_at;
            return Ok(entry.lease.clone());
        }
        entries.retain(|_, entry| used_at - entry.used_at < IDLE || entry.is_held());
        let sockets_of = |is_meant: &dyn Fn(Gid) -> bool| -> HashSet<_> {
            entries
                .iter()
                .filter(|((it, _), _)| is_meant(*it))
                .map(|(_, it)| Arc::as_ptr(&it.lease.0))
                .collect()
        };
        let mut shared = None;
        if sockets_of(&|_| true).len() >= MOST_SOCKETS {
            let taken = sockets_of(&|it| it == host || it.ip().is_ipv4() != host.ip().is_ipv4());
            let free = entries
                .values()
                .map(|it| &it.lease.0)
                .filter(|it| !taken.contains(&Arc::as_ptr(it)));
            shared = free.min_by_key(|socket| Arc::strong_count(socket)).cloned();
            if shared.is_none() {
                entries.retain(|_, entry| entry.is_held());
            }
        }
        let open = || {
            TxSocket::open(path.source.ip(), echoes_multicast, services.capture.clone())
                .map(Arc::new)
        };
        let lease = Arc::new(TxLease(shared.map_or_else(open, Ok)?));
        entries.insert(key, Entry { lease: lease.clone(), used_at });
        Ok(lease)
    }

    pub fn flush(&self, timers: &Timers) {
        let entries = lock(&self.0);
        let full: Vec<_> =
            entries.values().map(|it| &it.lease).filter(|it| it.has_unsent()).cloned().collect();
        drop(entries);
        full.iter().for_each(|socket| socket.send_unsent(timers));
    }
}
