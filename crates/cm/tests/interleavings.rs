//! Delivery, fetch, migrate, leave and destroy against each other, under every interleaving that
//! loom finds. A lost wake-up or a lock that is held across a wait shows as a deadlock.

#![cfg(loom)]

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use loom::sync::atomic::Ordering::SeqCst;
use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::thread::{self, JoinHandle};
use softverbs_cm::*;
use wire::cm::{CommId, Datagram, IpHeader, Mad, Message, Path, PortSpace, Req, ServiceId};
use wire::{Gid, Slot};

const WRITTEN: EventKind = EventKind::User { status: 0, argument: 1 };

/// Stands for a channel's descriptor.
#[derive(Clone)]
struct Counter(Arc<AtomicUsize>);

impl Counter {
    fn take(&self) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok()
    }
}

impl Tokens for Counter {
    fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    fn withdraw(&self) {
        self.take();
    }
}

/// One id, which starts on the first of two channels.
struct Scene {
    shared: Shared<(), Counter>,
    channels: [(ChannelKey, Counter); 2],
    id: IdKey,
    now: Instant,
    /// Changed only under the lock, so loom need not see it.
    rejections: std::sync::atomic::AtomicUsize,
    /// For each channel, whether a call has returned after which none of its events may be held.
    closed: [AtomicBool; 2],
}

impl World<()> for Scene {
    fn now(&self) -> Instant {
        self.now
    }

    fn submit(&self, outputs: impl Iterator<Item = Output>) {
        for output in outputs {
            if let Output::Send(Datagram { mad: Mad { message: Message::Rej(_), .. }, .. }) = output
            {
                self.rejections.fetch_add(1, SeqCst);
            }
        }
    }

    fn move_alarm(&self, _: Option<Instant>, _: Instant) {}

    fn report(&self, message: fmt::Arguments<'_>) {
        panic!("no time passes here, but: {message}");
    }
}

fn address() -> SocketAddr {
    ([10, 0, 0, 1], 7).into()
}

fn port() -> Port<()> {
    Port { device: (), guid: 1, gid: address().ip().into(), interface_mtu: 1500, hop_limit: 64 }
}

impl Scene {
    fn bound(space: PortSpace, qp_type: QpType) -> Arc<Self> {
        let shared = Shared::new(Manager::new(Slot::new(1).unwrap(), 0));
        let channels = [(); 2].map(|()| {
            let counter = Counter(Arc::new(AtomicUsize::new(0)));
            (shared.create_channel(counter.clone()), counter)
        });
        let (rejections, closed) = Default::default();
        let (id, now) = (IdKey(0), Instant::now());
        let scene = Self { shared, channels, id, now, rejections, closed };
        let id = scene.shared.step(&scene, |state| {
            let id = state.manager.create_id(scene.channels[0].0, space, qp_type).unwrap();
            state.handles.insert(id, Handle(0));
            state.manager.bind(id, address(), Some(port())).unwrap();
            id
        });
        Arc::new(Self { id, ..scene })
    }

    fn listening() -> Arc<Self> {
        let scene = Self::bound(PortSpace::Tcp, QpType::Rc);
        scene.shared.step(&*scene, |state| state.manager.listen(scene.id, 1).unwrap());
        scene
    }

    fn spawn<T: 'static>(self: &Arc<Self>, part: fn(&Self) -> T) -> JoinHandle<T> {
        let scene = self.clone();
        thread::spawn(move || part(&scene))
    }

    /// What the background thread does with a peer's request.
    fn deliver_request(&self) {
        let gid = port().gid;
        let req = Req {
            sender: CommId(9),
            service: ServiceId::new(PortSpace::Tcp, address().port()),
            transport: Req::RC,
            path: Path { source: gid, destination: gid, ..Path::default() },
            ip_header: IpHeader { source: address(), destination: address().ip() }.encode(),
            ..Req::default()
        };
        let mad = Mad { transaction: 0, message: req.into() };
        let datagram = Datagram { source: gid, destination: gid, scope: 0, mad };
        let arrival = Arrival { datagram, listener: Some(self.id), local: true };
        self.shared.step(self, |state| state.manager.receive(arrival, |_| Some(port()), self.now));
    }

    fn write(&self) -> Result<()> {
        self.shared.step(self, |state| state.manager.write_event(self.id, 0, 1))
    }

    /// Fetches and acknowledges while the channel is readable.
    fn read(&self, channel: usize) -> Vec<Event> {
        let (key, tokens) = &self.channels[channel];
        let mut events = Vec::new();
        while tokens.take() {
            if let Some((_, event, receipt)) = self.shared.fetch(self, *key) {
                assert!(!self.closed[channel].load(SeqCst), "{event:?} outlives the call");
                self.shared.acknowledge(receipt);
                events.push(event);
            }
        }
        events
    }

    fn migrate(&self) -> Result<()> {
        let wait = self.shared.migrate(self, self.id, self.channels[1].0, || ())?;
        self.shared.wait(self, wait);
        self.closed[0].store(true, SeqCst);
        Ok(())
    }

    fn destroy(&self) {
        self.shared.wait(self, self.shared.destroy_id(self, self.id));
        self.closed.iter().for_each(|closed| closed.store(true, SeqCst));
    }

    /// Destroys the ids of the requests among `events`, after which nothing may be left.
    fn check_empty(&self, events: &[Event]) {
        self.shared.step(self, |State { manager, .. }| {
            for request in events.iter().filter(|event| event.listener.is_some()) {
                assert!(manager.destroy_id(request.id, self.now).is_some(), "it has lost its id");
            }
            assert!(manager.is_empty());
        });
    }
}

fn explore(test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(test);
}

#[test]
fn each_event_comes_once_and_in_order_while_its_id_migrates() {
    explore(|| {
        let scene = Scene::listening();
        let readers = [scene.spawn(|scene| scene.read(0)), scene.spawn(|scene| scene.read(1))];
        let migrator = scene.spawn(Scene::migrate);
        scene.deliver_request();
        scene.write().unwrap();

        migrator.join().unwrap().unwrap();
        let mut events = readers.map(|reader| reader.join().unwrap()).concat();
        assert!(!scene.channels[0].1.take(), "the old channel is still readable");
        events.extend(scene.read(1));
        let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
        assert!(matches!(kinds[..], [EventKind::ConnectRequest(_), WRITTEN]), "{kinds:?}");
        scene.destroy();
        scene.check_empty(&events);
    });
}

#[test]
fn a_request_is_fetched_or_rejected_while_its_listener_migrates_and_goes() {
    explore(|| {
        let scene = Scene::listening();
        let reader = scene.spawn(|scene| [scene.read(0), scene.read(1)].concat());
        let (migrator, destroyer) = (scene.spawn(Scene::migrate), scene.spawn(Scene::destroy));
        scene.deliver_request();

        assert!(matches!(migrator.join().unwrap(), Ok(()) | Err(Error::NoSuchId)));
        destroyer.join().unwrap();
        let events = reader.join().unwrap();
        assert_eq!(events.len() + scene.rejections.load(SeqCst), 1);
        assert!(scene.channels.iter().all(|(_, tokens)| !tokens.take()));
        scene.check_empty(&events);
    });
}

#[test]
fn an_id_goes_with_its_channel_or_has_left_it_with_all_its_events() {
    explore(|| {
        let scene = Scene::listening();
        scene.deliver_request();
        let (migrator, writer) = (scene.spawn(Scene::migrate), scene.spawn(Scene::write));
        let destroyed = scene.shared.destroy_channel(&*scene, scene.channels[0].0);

        let (moved, written) = (migrator.join().unwrap().is_ok(), writer.join().unwrap());
        let events = scene.read(1);
        assert_eq!(destroyed.is_empty(), moved);
        assert!(written.is_ok() || !moved);
        let expected = if moved { (2, 0) } else { (0, 1) };
        assert_eq!((events.len(), scene.rejections.load(SeqCst)), expected);
        scene.destroy();
        scene.check_empty(&events);
    });
}

#[test]
fn no_join_event_outlives_its_membership() {
    explore(|| {
        let (scene, group) = (Scene::bound(PortSpace::Udp, QpType::Ud), [239, 0, 0, 1]);
        let group = Gid::from(std::net::IpAddr::from(group));
        scene.shared.step(&*scene, |state| state.manager.join(scene.id, group, false, 0)).unwrap();
        let reader = scene.spawn(|scene| [scene.read(0), scene.read(1)].concat());
        let migrator = scene.spawn(Scene::migrate);
        let (_, wait) = scene.shared.leave(&*scene, scene.id, group).unwrap();
        scene.shared.wait(&*scene, wait);
        scene.closed.iter().for_each(|closed| closed.store(true, SeqCst));

        migrator.join().unwrap().unwrap();
        assert!(reader.join().unwrap().len() <= 1);
        assert!(scene.channels.iter().all(|(_, tokens)| !tokens.take()));
        scene.destroy();
        scene.check_empty(&[]);
    });
}
