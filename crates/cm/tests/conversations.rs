//! Two managers talking over a link that the test controls, on a virtual clock.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use softverbs_cm::EventKind::*;
use softverbs_cm::*;
use wire::cm::{Datagram, EndKey, Offer, PortSpace, RejectReason};
use wire::{Qpn, Slot};

const DISCONNECTED: EventKind = Disconnected { timed_out: false };

struct Side {
    cm: Manager<()>,
    channel: ChannelKey,
    address: IpAddr,
    on_exit_messages: HashMap<EndKey, Datagram>,
    /// What the channels' descriptors would count.
    tokens: HashMap<ChannelKey, usize>,
    sent: VecDeque<Datagram>,
}

fn port(address: IpAddr) -> Port<()> {
    let gid = wire::Gid::from(address);
    Port { device: (), guid: gid.0[15].into(), gid, interface_mtu: 1500, hop_limit: 64 }
}

fn proposal(qpn: u32) -> Proposal<'static> {
    Proposal { offer: Offer { qpn: Qpn::new(qpn), ..Offer::default() }, ..Proposal::default() }
}

impl Side {
    fn new(number: u8) -> Self {
        let mut cm = Manager::new(Slot::new(number.into()).unwrap(), number.into());
        let (channel, address) = (cm.create_channel(), [10, 0, 0, number].into());
        Self {
            cm,
            channel,
            address,
            on_exit_messages: HashMap::new(),
            tokens: HashMap::new(),
            sent: VecDeque::new(),
        }
    }

    fn collect(&mut self) {
        for output in self.cm.outputs() {
            match output {
                Output::Send(datagram) => self.sent.push_back(datagram),
                Output::OnExitMessage(key, Some(on_exit_message)) => {
                    self.on_exit_messages.insert(key, on_exit_message);
                }
                Output::OnExitMessage(key, None) => drop(self.on_exit_messages.remove(&key)),
                Output::Queued(channel) => *self.tokens.entry(channel).or_default() += 1,
                Output::Withdrawn(channel) => *self.tokens.entry(channel).or_default() -= 1,
            }
        }
    }

    fn fetch_from(&mut self, channel: ChannelKey) -> Vec<Event> {
        self.collect();
        let mut events = Vec::new();
        while let Some((event, receipt)) = self.cm.fetch(channel) {
            self.cm.acknowledge(receipt);
            events.push(event);
        }
        self.collect();
        assert_eq!(self.tokens.remove(&channel).unwrap_or(0), events.len());
        events
    }

    fn events(&mut self) -> Vec<EventKind> {
        self.fetch_from(self.channel).iter().map(|event| event.kind).collect()
    }
}

struct World {
    client: Side,
    server: Side,
    listener: IdKey,
    local: bool,
    now: Instant,
}

impl World {
    fn new(backlog: u32) -> Self {
        let (client, mut server) = (Side::new(1), Side::new(2));
        let listener = server.cm.create_id(server.channel, PortSpace::Tcp, QpType::Rc).unwrap();
        server.cm.bind(listener, "0.0.0.0:7".parse().unwrap(), None).unwrap();
        server.cm.listen(listener, backlog).unwrap();
        Self { client, server, listener, local: false, now: Instant::now() }
    }

    fn start(&mut self, proposal: Proposal<'_>) -> IdKey {
        let Side { cm, channel, address, .. } = &mut self.client;
        let id = cm.create_id(*channel, PortSpace::Tcp, QpType::Rc).unwrap();
        let (local, peer) =
            (SocketAddr::new(*address, 40000), SocketAddr::new(self.server.address, 7));
        cm.bind(id, local, None).unwrap();
        cm.resolve_addr(id, (local, port(local.ip())), (peer, peer.ip().into())).unwrap();
        cm.resolve_route(id).unwrap();
        cm.connect(id, proposal, self.now).unwrap();
        assert_eq!(self.client.events(), [AddrResolved, RouteResolved]);
        id
    }

    /// Delivers each message as many times as `copies` says, until there are no more.
    fn carry(&mut self, mut copies: impl FnMut() -> usize) {
        loop {
            self.client.collect();
            self.server.collect();
            let sent = self.client.sent.pop_front().or_else(|| self.server.sent.pop_front());
            let Some(datagram) = sent else { return };
            let to_server = datagram.destination == self.server.address.into();
            let side = if to_server { &mut self.server } else { &mut self.client };
            for _ in 0..copies() {
                let arrival = Arrival {
                    datagram: datagram.clone(),
                    listener: Some(self.listener),
                    local: self.local,
                };
                side.cm.receive(arrival, |address| Some(port(address.ip())), self.now);
            }
        }
    }

    fn deliver(&mut self) {
        self.carry(|| 1);
    }

    /// Jumps to the next deadline, and returns how far that was.
    fn wait(&mut self) -> Option<Duration> {
        let due =
            [&self.client, &self.server].iter().filter_map(|side| side.cm.deadline()).min()?;
        let waited = due - std::mem::replace(&mut self.now, due);
        self.client.cm.expire(due);
        self.server.cm.expire(due);
        Some(waited)
    }

    fn request(&mut self, proposal: Proposal<'_>) -> (IdKey, IdKey) {
        let active = self.start(proposal);
        self.deliver();
        let [request] = &self.server.fetch_from(self.server.channel)[..] else {
            panic!("not one request")
        };
        (active, request.id)
    }

    fn connect(&mut self) -> (IdKey, IdKey) {
        let (active, passive) = self.request(proposal(11));
        self.server.cm.accept(passive, proposal(22), self.now).unwrap();
        self.deliver();
        assert!(matches!(self.client.events()[..], [ConnectResponse(_)]));
        self.client.cm.establish(active).unwrap();
        self.deliver();
        assert_eq!(self.server.events(), [Established]);
        (active, passive)
    }
}

#[test]
fn the_two_ends_agree_on_terms() {
    let mut world = World::new(0);
    let offer = |qpn, responder_resources, initiator_depth, rnr_retry_count| Offer {
        responder_resources,
        initiator_depth,
        rnr_retry_count,
        ..proposal(qpn).offer
    };
    let (active, passive) = world.request(Proposal {
        offer: offer(11, 1, 2, 3),
        retry_count: 200,
        private_data: b"hi",
    });
    world
        .server
        .cm
        .accept(passive, Proposal { offer: offer(22, 4, 5, 99), ..proposal(0) }, world.now)
        .unwrap();
    world.deliver();

    let (ours, theirs) = (
        world.client.cm.connection(active).unwrap().1,
        world.server.cm.connection(passive).unwrap().1,
    );
    let summary = |terms: Terms| {
        let counts = [
            terms.responder_resources,
            terms.initiator_depth,
            terms.retry_count,
            terms.rnr_retry_count,
        ];
        (terms.peer_qpn.get(), counts, terms.ack_timeout.get())
    };
    assert_eq!([summary(ours), summary(theirs)], [(22, [5, 4, 7, 7], 17), (11, [4, 5, 7, 3], 17)]);
    assert_eq!((ours.send_psn, ours.receive_psn), (theirs.receive_psn, theirs.send_psn));
}

#[test]
fn an_unanswered_request_is_sent_sixteen_times() {
    let mut world = World::new(0);
    world.start(proposal(11));
    let waited: Duration = std::iter::from_fn(|| world.wait()).sum();
    assert_eq!(world.client.events(), [Unreachable(UnreachableCause::TimedOut)]);
    assert_eq!((world.client.sent.len(), waited.as_millis()), (16, 16 * 4608));
    assert!(world.client.on_exit_messages.is_empty());
}

#[test]
fn a_slow_application_gets_more_time_and_one_event() {
    let mut world = World::new(0);
    world.request(proposal(11));
    world.wait();
    world.deliver();
    assert_eq!(world.wait(), Some(Duration::from_millis(65536 + 512)));
    world.deliver();
    assert_eq!((world.client.events(), world.server.events()), (vec![], vec![]));
}

#[test]
fn a_disconnect_ends_in_timewait_on_both_sides() {
    let mut world = World::new(0);
    let (active, passive) = world.connect();
    world.client.cm.disconnect(active, world.now).unwrap();
    world.deliver();
    assert_eq!((world.client.events(), world.server.events()), (vec![], vec![DISCONNECTED]));
    world.server.cm.disconnect(passive, world.now).unwrap();
    world.deliver();
    assert_eq!(world.wait(), Some(Duration::from_millis(512)));
    assert_eq!(world.client.events(), [DISCONNECTED, TimewaitExit]);
    assert_eq!(world.server.events(), [TimewaitExit]);
}

#[test]
fn a_disconnect_before_the_rtu_is_not_lost() {
    let mut world = World::new(0);
    let (active, passive) = world.request(proposal(11));
    world.server.cm.accept(passive, proposal(22), world.now).unwrap();
    world.server.cm.disconnect(passive, world.now).unwrap();
    world.deliver();
    world.client.cm.establish(active).unwrap();
    world.deliver();
    assert!(matches!(world.client.events()[..], [ConnectResponse(_), DISCONNECTED]));
}

#[test]
fn offering_a_connected_qp_again_ends_the_stale_connection() {
    let mut world = World::new(0);
    world.connect();
    world.start(proposal(11));
    world.deliver();
    assert_eq!(world.client.events(), [DISCONNECTED, Rejected(RejectReason::STALE_CONNECTION)]);
    assert_eq!(world.server.events(), []);
}

#[test]
fn another_host_with_the_same_guid_and_qpn_makes_no_connection_stale() {
    let mut world = World::new(0);
    world.connect();
    // The last byte of an address is the GUID here.
    world.client = Side { address: [10, 0, 9, 1].into(), ..Side::new(3) };
    world.start(proposal(11));
    world.deliver();
    assert!(matches!(world.server.events()[..], [ConnectRequest(_)]));
    assert_eq!(world.client.events(), []);
}

#[test]
fn a_full_backlog_delays_only_other_hosts() {
    for (local, at_once) in [(false, 1), (true, 2)] {
        let mut world = World { local, ..World::new(1) };
        world.start(proposal(11));
        world.start(proposal(12));
        world.deliver();
        assert_eq!(
            (world.server.events().len(), world.server.on_exit_messages.len()),
            (at_once, at_once)
        );
        world.wait();
        world.deliver();
        assert_eq!((world.client.events().len(), world.server.events().len()), (0, 2 - at_once));
    }
}

#[test]
fn unread_requests_move_with_their_listener_and_end_with_it() {
    let mut world = World::new(0);
    world.start(proposal(11));
    world.deliver();
    let (old, new) = (world.server.channel, world.server.cm.create_channel());
    world.server.cm.migrate(world.listener, new).unwrap();
    assert_eq!(world.server.events(), []);
    assert_eq!(world.server.cm.destroy_channel(old, world.now), []);
    let request = world.server.fetch_from(new)[0].id;

    world.start(proposal(12));
    world.deliver();
    world.server.cm.destroy_id(world.listener, world.now);
    world.server.cm.accept(request, proposal(22), world.now).unwrap();
    world.deliver();
    assert!(matches!(
        world.client.events()[..],
        [Rejected(RejectReason::CONSUMER), ConnectResponse(_)]
    ));
    assert_eq!(world.server.fetch_from(new), []);
}

#[test]
fn a_destroy_knows_its_state_on_entry_and_what_it_waits_for() {
    let mut world = World::new(0);
    let (active, _) = world.connect();
    world.start(proposal(12));
    world.deliver();
    let Side { cm, channel, .. } = &mut world.server;
    let (before, (request, receipt), after) = (cm.mark(), cm.fetch(*channel).unwrap(), cm.mark());
    cm.destroy_id(world.listener, world.now);
    assert_eq!(cm.unacknowledged(world.listener, after), [request.kind]);
    assert!(cm.unacknowledged(world.listener, before).is_empty());
    assert!(cm.unacknowledged(request.id, after).is_empty());
    cm.acknowledge(receipt);
    assert!(cm.unacknowledged(world.listener, after).is_empty());

    let on_entry = world.client.cm.destroy_id(active, world.now).unwrap();
    assert_eq!(on_entry.connection, Some(ConnectionState::Established));
}

/// Both applications do the usual thing with each event, until one of them vanishes.
#[test]
fn nothing_is_left_whatever_is_lost_or_repeated() {
    let mut completed = 0;
    for seed in 0..2000 {
        let (mut world, mut dice) = (World::new(0), fastrand::Rng::with_seed(seed));
        world.start(proposal(11));
        let vanishes_at = dice.usize(..40);
        for round in 0.. {
            assert!(round < 1000, "seed {seed} never settles");
            world.carry(|| dice.usize(..3));
            let now = world.now;
            let mut events = 0;
            for side in [&mut world.client, &mut world.server] {
                for Event { id, kind, .. } in side.fetch_from(side.channel) {
                    events += 1;
                    completed += usize::from(kind == TimewaitExit);
                    // A call is refused if the connection has ended since its event.
                    let _ = match kind {
                        ConnectRequest(_) => side.cm.accept(id, proposal(22), now),
                        ConnectResponse(_) => side.cm.establish(id),
                        Established | Disconnected { .. } => side.cm.disconnect(id, now),
                        _ => Ok(()),
                    };
                }
            }
            if round == vanishes_at {
                let side = if dice.bool() { &mut world.client } else { &mut world.server };
                side.cm.destroy_channel(side.channel, now);
            } else if events == 0 && world.wait().is_none() {
                break;
            }
        }
        for side in [&mut world.client, &mut world.server] {
            side.cm.destroy_channel(side.channel, world.now);
        }
        while world.wait().is_some() {}
        world.carry(|| 0);
        for side in [&world.client, &world.server] {
            assert!(
                side.cm.is_empty() && side.on_exit_messages.is_empty(),
                "seed {seed} leaves something"
            );
        }
    }
    assert!(completed > 2000, "only {completed} ends got as far as timewait");
}
