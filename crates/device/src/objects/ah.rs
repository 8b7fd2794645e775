//! Address handles.

use control::records::Detail;
use queue::{AddressVector, Destination, Path};
use wire::Qpn;

use super::Number;
use crate::diag::GidRef;
use crate::monitor::Released;
use crate::{Kind, Pd, Result};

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
        number.record.describe(Detail::Ah { pd: pd.own_id(), destination: vector.destination });
        if device.engine().links.always_needs_packets(&path) {
            device.engine().links.udp.check(&path)?;
        }
        Ok(Self { _source, number, path, _pd: pd.clone() })
    }

    pub(crate) fn number(&self) -> &Number {
        &self.number
    }

    pub fn id(&self) -> u32 {
        self.number.get()
    }

    pub fn destination(&self, qpn: Qpn, qkey: u32) -> Destination {
        Destination { path: self.path, qpn, qkey, ah: self.id() }
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        self.number.engine.services.monitors().ownership.on_released(Released::Ah(self.id()));
    }
}
