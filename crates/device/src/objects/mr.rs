//! Memory regions.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use control::records::Detail;
use os::memory::SharedPages;
use queue::{Access, Address, Key, Memory, Region, Sge, Span};

use super::Number;
use crate::inject::faults;
use crate::memory::WatchedPages;
use crate::monitor::Released;
use crate::{Dm, Error, Kind, Limit, Pd, Result, lock};

/// The application's memory, and the address by which requests name its start.
#[derive(Clone, Copy)]
pub struct Extent {
    pub memory: Span,
    pub iova: u64,
}

pub struct Mr {
    number: Number,
    key: Key,
    pd: Mutex<Pd>,
    backing: Option<Dm>,
    /// The pages that a NIC would have pinned for it.
    pinned: AtomicU64,
}

impl Mr {
    pub fn new(pd: &Pd, extent: Extent, access: Access) -> Result<Self> {
        let (region, shared) = in_host_memory(pd, extent, access)?;
        Self::publish(pd, &region, shared, None)
    }

    pub fn in_device_memory(
        pd: &Pd,
        dm: &Dm,
        offset: u64,
        len: u64,
        access: Access,
    ) -> Result<Self> {
        pd.context().check_owns(Kind::Dm, dm.context())?;
        if !access.contains(Access::ZERO_BASED) || access.contains(Access::ON_DEMAND) {
            return Err(Error::DeviceMemoryAccess);
        }
        let region = Region { pd: pd.id(), access, memory: dm.locate(offset, len)?, iova: 0 };
        region.check()?;
        Self::publish(pd, &region, None, Some(dm.clone()))
    }

    /// Reads as zeros at any address, and discards what is written.
    pub fn null(pd: &Pd) -> Result<Self> {
        let number = pd.context().number(Kind::Mr)?;
        number.record.describe(Detail::Mr { pd: pd.own_id(), key: Key::NULL.0, start: 0, len: 0 });
        Ok(Self { number, key: Key::NULL, pd: pd.clone().into(), backing: None, pinned: 0.into() })
    }

    fn publish(pd: &Pd, region: &Region, shared: Shared, backing: Option<Dm>) -> Result<Self> {
        let number = pd.context().number(Kind::Mr)?;
        backing.iter().for_each(|dm| number.uses(dm.number()));
        let key = Key::for_region(number.get(), number.engine.numbers.random());
        let mr = Self { number, key, pd: pd.clone().into(), backing, pinned: 0.into() };
        let pages = mr.pages_to_watch(region, shared)?;
        super::check_headroom()?;
        mr.charge(region)?;
        mr.show(pd, region, pages);
        Ok(mr)
    }

    /// Counts the region's pages against the limit on locked memory, in place of any before.
    fn charge(&self, region: &Region) -> Result<()> {
        let page = rustix::param::page_size() as u64;
        let pages = match region.access.contains(Access::ON_DEMAND) || self.backing.is_some() {
            true => 0,
            false => (region.memory.start().0 % page + region.size()).div_ceil(page),
        };
        let total = &mut lock(&self.number.engine.quotas).pinned_pages;
        let others = *total - self.pinned.load(Relaxed);
        if pages > 0 {
            faults::check(Limit::Memlock, (others + pages).saturating_mul(page))?;
        }
        self.pinned.store(pages, Relaxed);
        *total = others + pages;
        Ok(())
    }

    fn pages_to_watch(&self, region: &Region, shared: Shared) -> Result<Option<WatchedPages>> {
        shared.map(|shared| WatchedPages::new(self.key, touched(region), shared)).transpose()
    }

    fn show(&self, pd: &Pd, region: &Region, pages: Option<WatchedPages>) {
        let (key, start, len) = (self.key.0, region.memory.start().0, region.size());
        self.number.record.describe(Detail::Mr { pd: pd.own_id(), key, start, len });
        self.number.engine.services.memory.publish(self.key, region, pages);
    }

    /// Returns once no thread of any process is using the region.
    fn withdraw(&self) -> Option<WatchedPages> {
        let engine = &self.number.engine;
        engine.services.memory.withdraw(self.key, engine.catch_up())
    }

    pub(crate) fn number(&self) -> &Number {
        &self.number
    }

    pub fn id(&self) -> u32 {
        self.number.get()
    }

    /// Its lkey, and its rkey.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Changes all that is given, or nothing.
    pub fn change(
        &self,
        pd: Option<&Pd>,
        extent: Option<Extent>,
        access: Option<Access>,
    ) -> Result<()> {
        let mut own_pd = lock(&self.pd);
        let pd = pd.unwrap_or(&own_pd).clone();
        own_pd.context().check_working()?;
        own_pd.context().check_owns(Kind::Pd, pd.context())?;
        let old =
            self.number.engine.services.memory.region(self.key).filter(|_| self.backing.is_none());
        let old @ Region { memory, iova, .. } = old.ok_or(Error::NotHostMemory)?;
        self.retire()?;
        let (is_moved, extent) = (extent.is_some(), extent.unwrap_or(Extent { memory, iova }));
        let (region, shared) = in_host_memory(&pd, extent, access.unwrap_or(old.access))?;
        let new_pages = self.pages_to_watch(&region, shared)?;
        self.charge(&region)?;
        // A NIC pins the pages anew only for a new address.
        let old_pages = self.withdraw().filter(|_| !is_moved);
        self.show(&pd, &region, new_pages.map(|new| old_pages.unwrap_or(new)));
        *own_pd = pd;
        Ok(())
    }

    pub fn retire(&self) -> Result<()> {
        self.number.engine.services.memory.windows.check_unbound(self.key)
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let monitors = self.number.engine.services.monitors();
        monitors.ownership.on_released(Released::Region(self.key));
        self.withdraw();
        monitors.marks.iter().for_each(|marks| marks.forget_region(self.key));
        lock(&self.number.engine.quotas).pinned_pages -= self.pinned.load(Relaxed);
    }
}

/// For a region that a NIC would pin, the shared mappings among its pages.
type Shared = Option<Vec<SharedPages>>;

/// Even an empty region touches the page that it begins inside.
fn touched(region: &Region) -> std::ops::Range<u64> {
    region.memory.start().0..region.memory.start().0.saturating_add(region.size().max(1))
}

fn in_host_memory(pd: &Pd, extent: Extent, access: Access) -> Result<(Region, Shared)> {
    let Extent { memory, iova } = extent;
    let (start, len) = (memory.start(), memory.size());
    // A NIC maps whole pages.
    let page = rustix::param::page_size() as u64;
    let offset = (start.0 ^ iova) % page;
    let iova = match access.contains(Access::ZERO_BASED) {
        true => 0,
        false if offset == 0 => iova,
        false => return Err(Error::invalid("the offset of iova from the address", offset)),
    };
    let region = Region { pd: pd.id(), access, memory, iova };
    region.check()?;
    // Linux refuses only a range that touches no page.
    if len == 0 && start.0.is_multiple_of(page) {
        return Err(Error::invalid("length", len));
    }
    // An implicit on-demand region has no size of its own.
    faults::check(Limit::MrSize, if len == u64::MAX { 0 } else { len })?;
    if access.contains(Access::ON_DEMAND) {
        return Ok((region, None));
    }
    let write = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
    let shared = pd.context().device().services().memory.maps.inspect(touched(&region), write);
    Ok((region, Some(shared.ok_or(Error::Inaccessible { start: start.0, len, write })?)))
}

/// What on-demand pages are about to be used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Advice {
    Read,
    Write,
    /// Only pages that are present already, which need nothing from us.
    NoFault,
}

impl Pd {
    pub fn advise(&self, Sge { iova, len, key }: Sge, advice: Advice) -> Result<()> {
        self.context().check_working()?;
        let write = advice == Advice::Write;
        let needed = Access::ON_DEMAND | if write { Access::LOCAL_WRITE } else { Access::empty() };
        let region = self.context().device().services().memory.region(key);
        let bytes = region.and_then(|region| region.resolve(self.id(), needed, iova, len));
        let miss = || queue::KeyError::new(Sge { iova, len, key }, region, self.id(), needed);
        let (Address(start), len) =
            (bytes.ok_or_else(|| Error::Advice(miss().into()))?.start(), len.into());
        match advice == Advice::NoFault || os::memory::populate(start, len, write).is_ok() {
            true => Ok(()),
            false => Err(Error::Inaccessible { start, len, write }),
        }
    }
}
