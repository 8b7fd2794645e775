//! Noticing when a region's pages are taken from under it.
//!
//! A NIC pins a region's pages, so its key never reaches whatever is mapped at that address later.
//! We cannot pin. Instead each call that takes pages away first marks them as lost here, and waits
//! for the copies that have begun. Such a call may come from inside `malloc`, so nothing allocates or
//! frees under this module's lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use os::fork::PerProcess;
use os::lock::{Backoff, Lock};
use os::memory::SharedPages;
use os::memory::unmapping::{self, Change, ChangeId, Observer};
use queue::{Key, Loss, Region};
use shm::Revoked;

use super::Keys;
use super::pages::{Pages, page_start};
use super::tree::{Node, Tree};
use crate::Result;
use crate::diag::say;

static WATCH: PerProcess<Lock<Watch>> = PerProcess::new();

#[derive(Default)]
struct Watch {
    regions: Tree<Pages>,
    /// That of the regions, while there are any.
    keys: Option<Arc<Keys>>,
    last_change: ChangeId,
}

/// The state of a region's pages, while it is not published.
pub(crate) struct WatchedPages(Box<Node<Pages>>);

impl WatchedPages {
    pub fn new(key: Key, bytes: Range<u64>, shared: Vec<SharedPages>) -> Result<Self> {
        begin_watching();
        let pages = Pages::new(key, bytes, shared)?;
        Ok(Self(Node::new(pages.range.clone(), key.0, pages)))
    }
}

fn begin_watching() {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);

    unmapping::observe(&Watcher);
    if let Err(error) = os::memory::libc_calls::redirect()
        && !HAS_WARNED.swap(true, Relaxed)
    {
        say(format_args!(
            "registered memory that free or realloc unmaps will go unnoticed: {error}"
        ));
    }
}

/// Makes `key` reach `region`. One that has no `pages` follows whatever is mapped at its address.
pub(super) fn publish(keys: &Keys, key: Key, region: &Region, pages: Option<WatchedPages>) {
    let Some(WatchedPages(pages)) = pages else {
        return keys.regions.publish(key, region, true);
    };
    let mut spare = Some(Arc::new(keys.clone()));
    with_watch(|watch| {
        watch.keys = watch.keys.take().or_else(|| spare.take());
        keys.regions.publish(key, region, pages.value.are_whole());
        watch.regions.insert(pages);
    });
}

/// A signal handler may unmap memory, and would wait for ever for a lock that its thread holds.
fn with_watch<T>(work: impl FnOnce(&mut Watch) -> T) -> T {
    let watch = WATCH.get();
    os::signals::deferring(|| work(&mut watch.lock()))
}

/// Returns once no thread of any process is using `key`.
pub(super) fn withdraw(keys: &Keys, key: Key) -> Option<WatchedPages> {
    let start = page_start(keys.regions.region(key)?.memory.start().0);
    with_watch(|_| keys.regions.revoke(key));
    keys.endpoint.quiesce(Revoked::Region(key));

    let (pages, unused) = with_watch(|watch| {
        let pages = watch.regions.remove(start, key.0);
        (pages, watch.regions.is_empty().then(|| watch.keys.take()).flatten())
    });
    // A thread inside `free` may still hold a reference, and must not be left with the last.
    let mut backoff = Backoff::default();
    while unused.as_ref().is_some_and(|it| Arc::strong_count(it) > 1) {
        backoff.pause();
    }
    pages.map(WatchedPages)
}

/// What has happened to `bytes` of the `region` that has `key`, if any of them is lost.
#[cold]
pub(super) fn loss(key: Key, region: &Region, bytes: Range<u64>) -> Option<Loss> {
    WATCH.existing()?;
    with_watch(|watch| {
        watch.regions.get(page_start(region.memory.start().0), key.0)?.loss_in(bytes)
    })
}

impl Watch {
    /// Has `change` work on each region that overlaps `range`, and shows the result in their keys.
    fn update(&mut self, range: &Range<u64>, mut change: impl FnMut(&mut Pages)) {
        let Some(keys) = &self.keys else { return };
        self.regions.for_each_overlapping(range, &mut |pages| {
            change(pages);
            keys.regions.set_whole(pages.key, pages.are_whole());
        });
    }
}

struct Watcher;

impl Observer for Watcher {
    fn before_change(&self, range: Range<u64>, change: Change) -> ChangeId {
        let Some(mut watch) = WATCH.existing().map(Lock::lock) else { return ChangeId::default() };
        watch.last_change.0 += 1;
        let (id, mut has_lost_any) = (watch.last_change, false);
        watch.update(&range, |pages| has_lost_any |= pages.lose(&range, change, id));
        let keys = has_lost_any.then(|| watch.keys.clone()).flatten();
        drop(watch);
        keys.inspect(|keys| keys.endpoint.quiesce(Revoked::Pages));
        id
    }

    fn after_refusal(&self, range: Range<u64>, id: ChangeId) {
        WATCH.existing().inspect(|it| it.lock().update(&range, |pages| pages.undo(&range, id)));
    }

    fn after_mapping(&self, mapped: &SharedPages) {
        WATCH
            .existing()
            .inspect(|it| it.lock().update(&mapped.range, |pages| pages.regain(mapped)));
    }
}
