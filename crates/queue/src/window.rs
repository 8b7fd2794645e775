//! Memory windows: an rkey for part of a region, which requests can give and take back.

use wire::Qpn;

use crate::{Access, Key, PdId, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Any QP of its PD may use it, and binding it again moves it.
    One,
    /// Only the QP that bound it may use it, until it is invalidated.
    Two,
}

/// A request to bind a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The window's new key. Only its low byte differs from the old one.
    pub key: Key,
    pub region: Key,
    pub iova: u64,
    pub len: u64,
    pub access: Access,
}

/// Each reads after "the window".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WindowError {
    #[error("does not exist, or has another key by now")]
    Unknown,
    #[error("or its region is in another PD than the QP")]
    OtherPd,
    #[error("is of type 2 and still bound")]
    StillBound,
    #[error("is of type 2, and cannot be bound to no bytes")]
    Empty,
    #[error("is of type 1, which cannot be invalidated or zero-based")]
    TypeOne,
    #[error("was bound on qp {0}")]
    OtherQp(Qpn),
    #[error("needs a region, and this one has been deregistered")]
    NoRegion,
    #[error("needs a region with {0}")]
    RegionLacks(Access),
    #[error("would reach outside its region of {len} bytes at {iova:#x}")]
    Outside { iova: u64, len: u64 },
}

pub struct Window {
    pd: PdId,
    kind: WindowType,
    key: Key,
    bound: Option<Bound>,
}

struct Bound {
    region: Key,
    view: Region,
    qpn: Qpn,
}

impl Window {
    pub fn new(pd: PdId, kind: WindowType, key: Key) -> Self {
        Self { pd, kind, key, bound: None }
    }

    /// The key of the region that it is bound to.
    pub fn region(&self) -> Option<Key> {
        self.bound.as_ref().map(|bound| bound.region)
    }

    /// That key, and the part of the region that `key` opens to the peer of `qpn`.
    pub(crate) fn view(&self, key: Key, qpn: Qpn) -> Option<(Key, Region)> {
        let bound = self.bound.as_ref().filter(|_| key == self.key)?;
        (self.kind == WindowType::One || bound.qpn == qpn).then_some((bound.region, bound.view))
    }

    pub(crate) fn bind(
        &mut self,
        binding: &Binding,
        region: Option<Region>,
        pd: PdId,
        qpn: Qpn,
    ) -> Result<(), WindowError> {
        let zero_based = binding.access.contains(Access::ZERO_BASED);
        match self.kind {
            _ if self.pd != pd => return Err(WindowError::OtherPd),
            WindowType::One if zero_based => return Err(WindowError::TypeOne),
            WindowType::Two if self.bound.is_some() => return Err(WindowError::StillBound),
            WindowType::Two if binding.len == 0 => return Err(WindowError::Empty),
            _ => {}
        }
        let view = (binding.len > 0).then(|| carve(binding, region, pd)).transpose()?;
        self.bound = view.map(|view| {
            let view = Region { iova: if zero_based { 0 } else { view.iova }, ..view };
            Bound { region: binding.region, view, qpn }
        });
        self.key = binding.key;
        Ok(())
    }

    /// `qpn` is the QP that asks for it, or whose peer does.
    pub(crate) fn invalidate(&mut self, key: Key, pd: PdId, qpn: Qpn) -> Result<(), WindowError> {
        match &self.bound {
            _ if key != self.key => Err(WindowError::Unknown),
            _ if self.kind == WindowType::One => Err(WindowError::TypeOne),
            _ if self.pd != pd => Err(WindowError::OtherPd),
            Some(bound) if bound.qpn != qpn => Err(WindowError::OtherQp(bound.qpn)),
            _ => {
                self.bound = None;
                Ok(())
            }
        }
    }
}

/// The part of `region` that a binding asks for.
fn carve(binding: &Binding, region: Option<Region>, pd: PdId) -> Result<Region, WindowError> {
    let (region, Binding { iova, len, access, .. }) =
        (region.ok_or(WindowError::NoRegion)?, *binding);
    let mut needed = Access::MW_BIND;
    needed
        .set(Access::LOCAL_WRITE, access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
    match iova.checked_sub(region.iova).and_then(|offset| region.memory.part(offset, len)) {
        _ if region.pd != pd => Err(WindowError::OtherPd),
        _ if !region.access.contains(needed) => {
            Err(WindowError::RegionLacks(needed - region.access))
        }
        None => Err(WindowError::Outside { iova: region.iova, len: region.size() }),
        Some(memory) => Ok(Region { pd, access, memory, iova }),
    }
}
