//! Protection domains, and the two simple things in them: regions and address handles.

use std::sync::Arc;

use control::records::Detail;
use queue::{Access, Address, AddressVector, Destination, Key, Path, PdId, Region};
use shm::{Grants, Revoked};
use wire::Qpn;

use crate::numbers::{Number, check_unused};
use crate::records::GidRef;
use crate::{Context, Error, Kind, Result};

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Pd(Arc<(Number, Context)>);

impl Pd {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(Arc::new((context.number(Kind::Pd)?, context.clone()))))
    }

    pub fn id(&self) -> PdId {
        PdId(self.0.0.get())
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.1
    }

    pub fn retire(&self) -> Result<()> {
        check_unused(Kind::Pd, &self.0)
    }
}

pub struct Mr {
    number: Number,
    key: Key,
    _pd: Pd,
}

impl Mr {
    pub fn new(pd: &Pd, start: Address, len: u64, iova: u64, access: Access) -> Result<Self> {
        let region = Region { pd: pd.id(), access, start, iova, len };
        region.check()?;
        if len == 0 {
            return Err(Error::invalid("length", len));
        }
        // A NIC maps whole pages.
        if !(start.0 ^ iova).is_multiple_of(rustix::param::page_size() as u64) {
            return Err(Error::invalid("the offset of iova from the address", iova ^ start.0));
        }
        // Where `/proc` cannot tell, bad memory still shows as an error completion.
        let write = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        if let Ok(false) = os::memory::is_accessible(start.0..start.0 + len, write) {
            return Err(Error::Inaccessible { start: start.0, len, write });
        }
        let number = pd.context().number(Kind::Mr)?;
        let tag = number.engine.random() % (1 << Grants::KEY_TAG_BITS);
        let key = Key(number.get() << Grants::KEY_TAG_BITS | tag);
        number.record.describe(Detail::Mr { pd: pd.id().0, key: key.0, start: start.0, len });
        number.engine.endpoint.grants.publish_region(key, &region);
        Ok(Self { number, key, _pd: pd.clone() })
    }

    pub fn id(&self) -> u32 {
        self.number.get()
    }

    /// Its lkey, and its rkey.
    pub fn key(&self) -> Key {
        self.key
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let engine = &self.number.engine;
        // What a peer sent before this call would have reached a NIC by now.
        engine.catch_up();
        engine.endpoint.grants.revoke_region(self.key);
        engine.peers.recall(Revoked::Region(self.key));
        engine.network.recall();
    }
}

pub struct Ah {
    _source: GidRef,
    number: Number,
    path: Path,
    _pd: Pd,
}

impl Ah {
    pub fn new(pd: &Pd, vector: &AddressVector) -> Result<Self> {
        let (device, number) = (pd.context().device(), pd.context().number(Kind::Ah)?);
        let (path, _source) = device.resolve(vector, number.record.label)?;
        number.record.describe(Detail::Ah { pd: pd.id().0, destination: vector.destination });
        if device.engine().always_needs_packets(&path) {
            device.engine().check_wire(&path)?;
        }
        Ok(Self { _source, number, path, _pd: pd.clone() })
    }

    pub fn id(&self) -> u32 {
        self.number.get()
    }

    pub fn destination(&self, qpn: Qpn, qkey: u32) -> Destination {
        Destination { path: self.path, qpn, qkey }
    }
}
