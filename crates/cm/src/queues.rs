//! Every channel's unread events, and the fetched ones that are still to be acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{Event, EventKind, IdKey, Output};

/// Names an event channel. Keys are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelKey(u64);

/// A moment in the order in which events are queued and fetched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The duty to acknowledge one event. It cannot be copied, so that cannot be done twice.
#[derive(Debug)]
#[must_use]
pub struct Receipt(IdKey, Mark);

#[derive(Default)]
pub(crate) struct Queues {
    last: Mark,
    channels: BTreeMap<ChannelKey, BTreeMap<Mark, Event>>,
    /// The same events by the id that they are charged to, so that no destroy scans a channel.
    unread: BTreeSet<(IdKey, Mark)>,
    unacknowledged: BTreeMap<(IdKey, Mark), EventKind>,
}

impl Queues {
    pub fn mark(&mut self) -> Mark {
        self.last.0 += 1;
        self.last
    }

    pub fn open(&mut self) -> ChannelKey {
        let channel = ChannelKey(self.mark().0);
        self.channels.insert(channel, BTreeMap::new());
        channel
    }

    pub fn is_open(&self, channel: ChannelKey) -> bool {
        self.channels.contains_key(&channel)
    }

    /// The channel's ids must have gone, and their events with them.
    pub fn close(&mut self, channel: ChannelKey) {
        let unread = self.channels.remove(&channel);
        debug_assert!(unread.is_none_or(|unread| unread.is_empty()));
    }

    /// The only way into a channel.
    pub fn push(&mut self, channel: ChannelKey, event: Event, outputs: &mut Vec<Output>) {
        let mark = self.mark();
        let queue = self.channels.get_mut(&channel).expect("an id does not outlive its channel");
        self.unread.insert((event.charged_to(), mark));
        queue.insert(mark, event);
        outputs.push(Output::Queued(channel));
    }

    pub fn fetch(&mut self, channel: ChannelKey) -> Option<(Event, Receipt)> {
        let (queued, event) = self.channels.get_mut(&channel)?.pop_first()?;
        let (id, fetched) = (event.charged_to(), self.mark());
        self.unread.remove(&(id, queued));
        self.unacknowledged.insert((id, fetched), event.kind);
        Some((event, Receipt(id, fetched)))
    }

    pub fn acknowledge(&mut self, Receipt(id, fetched): Receipt) {
        self.unacknowledged.remove(&(id, fetched));
    }

    /// Takes the `chosen` unread events that are charged to `id` out of its channel, oldest first.
    pub fn withdraw(
        &mut self,
        channel: ChannelKey,
        id: IdKey,
        chosen: impl Fn(EventKind) -> bool,
        outputs: &mut Vec<Output>,
    ) -> Vec<Event> {
        let Some(queue) = self.channels.get_mut(&channel) else { return Vec::new() };
        let is_chosen = |(_, mark): &(IdKey, Mark)| chosen(queue[mark].kind);
        let marks: Vec<_> = self.unread.extract_if(span(id, Mark(u64::MAX)), is_chosen).collect();
        let events: Vec<_> = marks.iter().filter_map(|(_, mark)| queue.remove(mark)).collect();
        outputs.extend(events.iter().map(|_| Output::Withdrawn(channel)));
        events
    }

    /// The events of `id` that were fetched before `mark` and not acknowledged.
    pub fn unacknowledged(&self, id: IdKey, mark: Mark) -> Vec<EventKind> {
        self.unacknowledged.range(span(id, mark)).map(|(_, kind)| *kind).collect()
    }

    /// Each event with the id that it is charged to, and whether it has been fetched.
    pub fn pending(&self) -> impl Iterator<Item = (IdKey, EventKind, bool)> {
        let unread = self.channels.values().flat_map(BTreeMap::values);
        let fetched = self.unacknowledged.iter().map(|((id, _), kind)| (*id, *kind, true));
        unread.map(|event| (event.charged_to(), event.kind, false)).chain(fetched)
    }

    /// Whether no event is unread or unacknowledged.
    pub fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.unacknowledged.is_empty()
    }
}

fn span(id: IdKey, end: Mark) -> Range<(IdKey, Mark)> {
    (id, Mark::default())..(id, end)
}
