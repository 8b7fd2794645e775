//! Reading records, which are input like any shared memory.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;

use super::cell::{self, Content};
use super::{Detail, DeviceKey, Hold, Label, ModuleKey, Object, Origin, Record};
use crate::{Finding, FindingKind, Frame, Name, Owner, Rule};

/// A running process finishes a record long before it has been read again this often.
const REREADS: usize = 8;

/// The records of one process at about one moment.
#[derive(Debug, Default)]
pub struct Snapshot {
    devices: HashMap<DeviceKey, Name>,
    modules: HashMap<ModuleKey, (Vec<u8>, Option<ModuleKey>)>,
    traces: HashMap<Label, Vec<(ModuleKey, u32)>>,
    /// By label.
    pub objects: Vec<Object>,
    pub holds: Vec<Hold>,
    /// Records that are damaged, or that the process was writing when it stopped.
    pub unreadable: usize,
}

impl Snapshot {
    pub fn take(record_file: impl AsFd) -> io::Result<Self> {
        let mut snapshot = Self::default();
        cell::for_each(&record_file, |number, bytes| {
            let mut content = cell::decode(bytes);
            for _ in 0..REREADS {
                let Content::Torn = content else { break };
                content = cell::read(&record_file, number, 1)?
                    .first()
                    .map_or(Content::Free, cell::decode);
            }
            snapshot.add(number, content);
            Ok(())
        })?;
        snapshot.objects.sort_by_key(|object| object.label);
        snapshot.holds.sort_by_key(|hold| hold.holder);
        Ok(snapshot)
    }

    fn add(&mut self, number: u32, content: Content) {
        match content {
            Content::Free | Content::Words => {}
            Content::Torn => self.unreadable += 1,
            Content::Whole(Record::Object(object)) => self.objects.push(object),
            Content::Whole(Record::Hold(hold)) => self.holds.push(hold),
            Content::Whole(Record::Trace(label, frames)) => drop(self.traces.insert(label, frames)),
            Content::Whole(Record::Module(piece, rest)) => {
                self.modules.insert(ModuleKey(number), (piece, rest));
            }
            Content::Whole(Record::Device(name)) => {
                self.devices.insert(DeviceKey(number), name);
            }
        }
    }

    pub fn device(&self, key: Option<DeviceKey>) -> Option<&Name> {
        self.devices.get(&key?)
    }

    pub fn object(&self, label: Label) -> Option<&Object> {
        self.objects.get(self.objects.binary_search_by_key(&label, |it| it.label).ok()?)
    }

    /// As on Linux, a wildcard listener is on every device.
    pub fn is_on(&self, object: &Object, device: &Name) -> bool {
        let listens = || matches!(&object.detail, Detail::CmId(id) if id.state == "LISTEN");
        self.device(object.device).map_or_else(listens, |name| name == device)
    }

    /// The ids of the objects that use each.
    pub fn users(&self) -> HashMap<Label, Vec<u64>> {
        let mut users: HashMap<_, Vec<_>> = HashMap::new();
        for object in &self.objects {
            object.uses().for_each(|used| users.entry(used).or_default().push(object.label.id));
        }
        users
    }

    fn stack(&self, label: Label) -> Vec<Frame> {
        let frame = |(key, address): &(ModuleKey, u32)| {
            let pieces = std::iter::successors(self.modules.get(key), |(_, rest)| {
                self.modules.get(&(*rest)?)
            });
            // Damaged records could form a loop.
            let path: Vec<_> =
                pieces.take(self.modules.len()).flat_map(|it| it.0.clone()).collect();
            Frame { module: String::from_utf8_lossy(&path).into(), address: *address }
        };
        self.traces.get(&label).into_iter().flatten().map(frame).collect()
    }

    /// The application's objects among those `chosen`, as leaks that `occasion` has revealed.
    pub fn leaks(
        &self,
        owner: &Owner,
        occasion: &str,
        chosen: impl Fn(&Object) -> bool,
    ) -> Vec<Finding> {
        let leaked =
            self.objects.iter().filter(|it| it.origin == Origin::Application && chosen(it));
        let leak = |it: &Object| Finding {
            stack: self.stack(it.label),
            ..self.leak(owner, occasion, it.device, it.label.kind.name(), it)
        };
        leaked.map(leak).collect()
    }

    /// The GID references that have outlived their holders, whatever state their entries are in.
    pub fn stray_holds(&self, owner: &Owner, occasion: &str) -> Vec<Finding> {
        let alive: HashSet<_> = self.objects.iter().map(|object| object.label).collect();
        let stray = self.holds.iter().filter(|hold| !alive.contains(&hold.holder));
        stray.map(|hold| self.leak(owner, occasion, Some(hold.device), "gid", hold)).collect()
    }

    fn leak(
        &self,
        owner: &Owner,
        occasion: &str,
        device: Option<DeviceKey>,
        subject: &str,
        what: impl std::fmt::Display,
    ) -> Finding {
        let (rule, device) = (Rule::DestroyObjects, self.device(device).cloned());
        let place = device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
        Finding {
            kind: FindingKind::Leak,
            rule: rule.id().into(),
            message: format!(
                "{owner} leaked {what}{place}: it was still there at {occasion} {rule}"
            ),
            device,
            subject: subject.to_owned(),
            owner: owner.clone(),
            stack: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv6Addr, SocketAddr};

    use wire::Gid;
    use wire::cm::PortSpace;

    use super::*;
    use crate::records::{CmIdDetail, Kind, Peer, QpDetail, RecordFile};

    fn object(id: u64, detail: Detail) -> Record {
        let (device, context) = (Some(DeviceKey(u32::MAX)), Some(u32::MAX));
        let label = Label { kind: Kind::Pd, id };
        let (origin, also_uses) = Default::default();
        Record::Object(Object { label, origin, device, context, detail, also_uses })
    }

    fn ids(record_file: &RecordFile) -> Vec<u64> {
        Snapshot::take(record_file).unwrap().objects.iter().map(|object| object.label.id).collect()
    }

    #[test]
    fn a_record_lasts_as_long_as_its_entry() {
        let record_file = RecordFile::new().unwrap();
        let add = |id| record_file.add(&object(id, Detail::None)).unwrap();
        let mut entries: Vec<_> = (0..10_000).map(add).collect();
        assert!(ids(&record_file).into_iter().eq(0..10_000));
        entries.drain(1..9_999);
        entries[0].amend(|record| *record = object(7, Detail::None));
        assert_eq!(ids(&record_file), [7, 9_999]);

        let size = || rustix::fs::fstat(&record_file).unwrap().st_size;
        let before = size();
        entries.extend((0..9_998).map(add));
        assert_eq!(size(), before);
    }

    #[test]
    fn the_largest_records_fit() {
        let (most, state) = (u32::MAX, "DEVICE_REMOVAL".to_owned());
        let address = Some(SocketAddr::new(Ipv6Addr::LOCALHOST.into(), u16::MAX));
        let qp = QpDetail {
            pd: most,
            send_cq: most,
            recv_cq: most,
            srq: Some(most),
            qp_type: "XRC_SEND".into(),
            state: state.clone(),
            send_depth: most,
            recv_depth: most,
            sq_psn: most,
            rq_psn: most,
            peer: Some(Peer { qpn: most, gid: Gid::default(), by_packets: true, is_remote: true }),
        };
        let (space, qp_type) = (PortSpace::Tcp, "RC".into());
        let id = CmIdDetail {
            state,
            space,
            qpn: Some(most),
            qp_type,
            source: address,
            destination: address,
        };
        let record_file = RecordFile::new().unwrap();
        let key = record_file.device(&"n".repeat(63)).unwrap();
        let _entries = [Detail::Qp(qp), Detail::CmId(id)]
            .map(|detail| record_file.add(&object(u64::MAX, detail)).unwrap());
        let snapshot = Snapshot::take(&record_file).unwrap();
        assert_eq!((snapshot.objects.len(), snapshot.device(Some(key)).is_some()), (2, true));
    }

    #[test]
    fn damage_costs_only_the_records_that_it_hits() {
        let record_file = RecordFile::new().unwrap();
        let _entries = [1, 2, 3].map(|id| record_file.add(&object(id, Detail::None)).unwrap());
        let scribble = |offset: usize| rustix::io::pwrite(&record_file, &[0xff; 8], offset as u64);
        scribble(2 * cell::LEN + 16).unwrap();
        scribble(8 * cell::USED).unwrap();
        assert_eq!(
            (ids(&record_file), Snapshot::take(&record_file).unwrap().unreadable),
            (vec![1, 3], 1)
        );
    }
}
