//! What to send for each live end of a connection if its process dies.

use std::collections::HashMap;

use wire::Slot;
use wire::cm::{Datagram, EndKey};

use crate::qp1::Origin;

/// The most requests from other hosts that a process can have yet to read: the largest backlog.
const MAX_UNREAD: usize = 1024;

struct Will {
    holder: Slot,
    message: Datagram,
    /// It stands for another host's request, which the holder has not read.
    unread: bool,
}

#[derive(Default)]
pub struct Wills {
    by_end: HashMap<EndKey, Will>,
    unread: HashMap<Slot, usize>,
}

impl Wills {
    pub fn holder(&self, end: &EndKey) -> Option<Slot> {
        self.by_end.get(end).map(|will| will.holder)
    }

    /// Records what the process itself has said.
    pub fn set(&mut self, end: EndKey, holder: Slot, message: Option<Datagram>) {
        let earlier = match message {
            Some(message) => self.by_end.insert(end, Will { holder, message, unread: false }),
            None if self.holder(&end) == Some(holder) => self.by_end.remove(&end),
            None => None,
        };
        if let Some(Will { holder, unread: true, .. }) = earlier {
            self.unread.entry(holder).and_modify(|count| *count -= 1);
        }
    }

    /// Covers a new request until its process reads it. `false`: other hosts have too many waiting.
    pub fn presume(&mut self, end: EndKey, holder: Slot, message: Datagram, from: Origin) -> bool {
        let unread = from == Origin::OtherHost;
        if unread {
            let count = self.unread.entry(holder).or_default();
            if *count == MAX_UNREAD {
                return false;
            }
            *count += 1;
        }
        self.by_end.insert(end, Will { holder, message, unread });
        true
    }

    pub fn take_all(&mut self, holder: Slot) -> Vec<Datagram> {
        self.unread.remove(&holder);
        let wills = self.by_end.extract_if(|_, will| will.holder == holder);
        wills.map(|(_, will)| will.message).collect()
    }
}

#[cfg(test)]
mod tests {
    use wire::Gid;
    use wire::cm::{CommId, Mad, Rej, Role};

    use super::*;

    #[test]
    fn other_hosts_cannot_pile_requests_on_a_process_that_does_not_read() {
        let (mut wills, slot, gid) = (Wills::default(), Slot::new(1).unwrap(), Gid::default());
        let end = |id| EndKey { role: Role::Passive, requester: gid, request: CommId(id) };
        let mad = Mad { transaction: 0, message: Rej::default().into() };
        let will = Datagram { source: gid, destination: gid, scope: 0, mad };
        let flood = |wills: &mut Wills, ids: std::ops::Range<u32>, from| {
            ids.filter(|id| wills.presume(end(*id), slot, will.clone(), from)).count()
        };
        assert_eq!(flood(&mut wills, 0..2000, Origin::OtherHost), MAX_UNREAD);
        assert_eq!(flood(&mut wills, 2000..2010, Origin::ThisHost), 10);
        wills.set(end(0), slot, None);
        wills.set(end(1), slot, Some(will.clone()));
        assert_eq!(flood(&mut wills, 3000..3010, Origin::OtherHost), 2);
        assert_eq!(wills.take_all(slot).len(), MAX_UNREAD + 11);
        assert!(wills.by_end.is_empty() && wills.unread.is_empty());
    }
}
