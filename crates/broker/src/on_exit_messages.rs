//! What to send for each live end of a connection if its process dies.

use std::collections::HashMap;

use wire::Slot;
use wire::cm::{Datagram, EndKey};

use crate::qp1::Origin;

/// The most requests from other hosts that a process can have yet to read: the largest backlog.
const MAX_UNREAD: usize = 1024;

struct OnExitMessage {
    holder: Slot,
    message: Datagram,
    /// It stands for another host's request, which the holder has not read.
    unread: bool,
}

#[derive(Default)]
pub struct OnExitMessages {
    by_end: HashMap<EndKey, OnExitMessage>,
    unread: HashMap<Slot, usize>,
}

impl OnExitMessages {
    pub fn holder(&self, end: &EndKey) -> Option<Slot> {
        self.by_end.get(end).map(|it| it.holder)
    }

    /// Records what the process itself has said.
    pub fn set(&mut self, end: EndKey, holder: Slot, message: Option<Datagram>) {
        let earlier = match message {
            Some(message) => {
                self.by_end.insert(end, OnExitMessage { holder, message, unread: false })
            }
            None if self.holder(&end) == Some(holder) => self.by_end.remove(&end),
            None => None,
        };
        if let Some(OnExitMessage { holder, unread: true, .. }) = earlier {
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
        self.by_end.insert(end, OnExitMessage { holder, message, unread });
        true
    }

    pub fn take_all(&mut self, holder: Slot) -> Vec<Datagram> {
        self.unread.remove(&holder);
        let held = self.by_end.extract_if(|_, it| it.holder == holder);
        held.map(|(_, it)| it.message).collect()
    }
}

#[cfg(test)]
mod tests {
    use wire::Gid;
    use wire::cm::{CommId, Mad, Rej, Role};

    use super::*;

    #[test]
    fn other_hosts_cannot_pile_requests_on_a_process_that_does_not_read() {
        let (mut on_exit_messages, slot, gid) =
            (OnExitMessages::default(), Slot::new(1).unwrap(), Gid::default());
        let end = |id| EndKey { role: Role::Passive, requester: gid, request: CommId(id) };
        let mad = Mad { transaction: 0, message: Rej::default().into() };
        let on_exit_message = Datagram { source: gid, destination: gid, scope: 0, mad };
        let flood = |on_exit_messages: &mut OnExitMessages, ids: std::ops::Range<u32>, from| {
            ids.filter(|id| on_exit_messages.presume(end(*id), slot, on_exit_message.clone(), from))
                .count()
        };
        assert_eq!(flood(&mut on_exit_messages, 0..2000, Origin::OtherHost), MAX_UNREAD);
        assert_eq!(flood(&mut on_exit_messages, 2000..2010, Origin::ThisHost), 10);
        on_exit_messages.set(end(0), slot, None);
        on_exit_messages.set(end(1), slot, Some(on_exit_message.clone()));
        assert_eq!(flood(&mut on_exit_messages, 3000..3010, Origin::OtherHost), 2);
        assert_eq!(on_exit_messages.take_all(slot).len(), MAX_UNREAD + 11);
        assert!(on_exit_messages.by_end.is_empty() && on_exit_messages.unread.is_empty());
    }
}
