//! Clients against a broker in a process of its own. This executable doubles as that broker.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use control::connection::{Connection, Delivery};
use control::protocol::Version;
use control::{
    Client, CmAction, Error, Notice, PeerInfo, PortClaim, PortHolder, RunMonitor, Settings,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use wire::Slot;
use wire::cm::{CommId, Datagram, IpHeader, Mad, Message, PortSpace, RejectReason, Req, ServiceId};

const SHARED_LEN: usize = 8192;
const LIMIT: Duration = Duration::from_secs(10);

fn settings(test: &str) -> Settings {
    Settings {
        instance: Some(format!("{test}-{}", std::process::id())),
        executable: std::env::current_exe().ok(),
        ..Settings::default()
    }
}

fn is_readable(fd: impl AsFd, within: Duration) -> bool {
    let within = Timespec::try_from(within).unwrap();
    rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&within)).unwrap() == 1
}

/// Finds the process that was started for an instance. Its socket names only the starter.
fn server_pids(settings: &Settings) -> Vec<Pid> {
    let environment = format!("SOFTVERBS_INSTANCE={}\0", settings.instance.as_ref().unwrap());
    let pids = std::fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let pid = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let found = std::fs::read(format!("/proc/{pid}/environ")).ok()? == environment.as_bytes();
        Pid::from_raw(pid).filter(|_| found)
    });
    pids.collect()
}

/// An attached client whose reader has not started, like a stopped process.
struct Stopped(Client, Slot);

impl Stopped {
    fn attach(settings: &Settings, name: &str) -> Self {
        let client = Client::connect(settings).unwrap();
        let fds = vec![std::fs::File::open("/dev/null").unwrap().into()];
        let slot = client.attach(PeerInfo { bytes: name.into(), fds }).unwrap().slot;
        Self(client, slot)
    }

    fn start(self) -> Running {
        let (client, (sender, notices)) = (Arc::new(self.0), mpsc::channel());
        let reader = Arc::downgrade(&client);
        thread::spawn(move || {
            while let Some(client) = reader.upgrade() {
                if is_readable(&*client, Duration::from_millis(10))
                    && client.receive(|notice| drop(sender.send(notice))).is_err()
                {
                    client.reconnect().unwrap();
                }
            }
        });
        Running { client, slot: self.1, notices }
    }
}

struct Running {
    client: Arc<Client>,
    slot: Slot,
    notices: mpsc::Receiver<Notice>,
}

const LISTENER: PortClaim = PortClaim {
    space: PortSpace::Tcp,
    address: IpAddr::V4(Ipv4Addr::LOCALHOST),
    port: 7174,
    shared: false,
    only_family: true,
    listening: true,
};

impl Running {
    fn request_connection(&self) {
        let address = LISTENER.address;
        let req = Req {
            sender: CommId::in_slot(self.slot, 1),
            service: ServiceId::new(LISTENER.space, LISTENER.port),
            ip_header: IpHeader { source: (address, 1).into(), destination: address }.encode(),
            ..Req::default()
        };
        let mad = Mad { transaction: 0, message: req.into() };
        self.client.submit(&[CmAction::Send(Datagram {
            source: address.into(),
            destination: address.into(),
            scope: 0,
            mad,
        })]);
    }

    fn next_message(&self) -> (Message, Option<PortHolder>) {
        loop {
            if let Notice::Cm { datagram, listener } = self.notices.recv_timeout(LIMIT).unwrap() {
                return (datagram.mad.message, listener);
            }
        }
    }

    fn next_rejection(&self) -> RejectReason {
        let (Message::Rej(rej), None) = self.next_message() else { panic!("not a REJ") };
        rej.reason
    }
}

/// `<this executable> broker` runs this test alone, which then serves. No other may match.
#[test]
fn broker() {
    if std::env::args().nth(1).as_deref() == Some("broker") {
        softverbs_broker::serve(&Settings::from_env().unwrap()).unwrap();
        return;
    }
    let settings = settings("second");
    let _monitor = RunMonitor::hold(&settings).unwrap();
    let second = softverbs_broker::serve(&settings);
    assert!(matches!(second, Err(softverbs_broker::Error::AlreadyRunning(_))));
}

#[test]
fn twenty_at_once_share_one_server_which_leaves_after_them() {
    let (settings, barrier) = (settings("twenty"), Barrier::new(20));
    let clients: Vec<_> = thread::scope(|scope| {
        let attach = || {
            barrier.wait();
            Stopped::attach(&settings, "")
        };
        let threads: Vec<_> = (0..20).map(|_| scope.spawn(attach)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let mut slots: Vec<_> = clients.iter().map(|client| client.1.index()).collect();
    slots.sort();
    assert_eq!(slots, Vec::from_iter(1..=20));

    let [server] = server_pids(&settings)[..] else { panic!("not exactly one") };
    let exit = rustix::process::pidfd_open(server, PidfdFlags::empty()).unwrap();
    assert!(!is_readable(&exit, Duration::from_millis(300)));
    drop(clients);
    assert!(is_readable(&exit, LIMIT));
}

#[test]
fn a_pair_is_introduced_once_even_if_one_side_is_stopped() {
    let settings = settings("pair");
    let (asker, other) = (Stopped::attach(&settings, "a").start(), Stopped::attach(&settings, "b"));
    for _ in 0..2 {
        assert!(asker.client.introduce(other.1, SHARED_LEN).unwrap());
    }
    assert!(!asker.client.introduce(Slot::new(99).unwrap(), SHARED_LEN).unwrap());
    let Ok(Notice::Peer { slot, first: true, peer_info, socket, shared }) =
        asker.notices.try_recv()
    else {
        panic!("the notice must precede the reply");
    };
    assert_eq!((slot, &peer_info.bytes[..], peer_info.fds.len()), (other.1, &b"b"[..], 1));
    assert_eq!(rustix::fs::fstat(&shared).unwrap().st_size, SHARED_LEN as i64);
    assert!(rustix::fs::ftruncate(&shared, 0).is_err());
    std::fs::File::from(socket).write_all(b"hello").unwrap();

    let other = other.start();
    assert!(other.client.introduce(asker.slot, SHARED_LEN).unwrap());
    let Ok(Notice::Peer { slot, first: false, socket, .. }) = other.notices.try_recv() else {
        panic!("the notice must wait for a stopped process");
    };
    assert_eq!((slot, rustix::io::read(socket, &mut [0; 8])), (asker.slot, Ok(5)));
    assert!(asker.notices.try_recv().is_err() && other.notices.try_recv().is_err());
}

#[test]
fn slots_and_cards_outlive_a_killed_server() {
    let settings = settings("killed");
    let stopped = Stopped::attach(&settings, "stopped");
    let survivor = Stopped::attach(&settings, "survivor").start();
    let monitor = RunMonitor::hold(&settings).unwrap();
    assert!(!is_readable(&monitor, Duration::ZERO));
    rustix::process::kill_process(server_pids(&settings)[0], Signal::KILL).unwrap();
    assert!(is_readable(&monitor, LIMIT));

    let newcomer = Stopped::attach(&settings, "newcomer").start();
    assert_eq!([stopped.1, survivor.slot, newcomer.slot].map(Slot::index), [1, 2, 3]);
    assert!(newcomer.client.introduce(survivor.slot, SHARED_LEN).unwrap());
    let notice = newcomer.notices.try_recv();
    assert!(matches!(notice, Ok(Notice::Peer { peer_info, .. }) if peer_info.bytes == b"survivor"));
    assert!(stopped.start().client.introduce(newcomer.slot, SHARED_LEN).unwrap());
}

#[test]
fn a_process_that_has_gone_rejects_its_requests_and_frees_its_port() {
    let settings = settings("estate");
    let [client, server] = ["", ""].map(|name| Stopped::attach(&settings, name).start());
    server.client.claim_port(PortHolder(5), LISTENER).unwrap();
    client.request_connection();
    assert!(matches!(server.next_message(), (Message::Req(_), Some(PortHolder(5)))));
    drop(server);
    assert_eq!(client.next_rejection(), RejectReason::CONSUMER);
    client.request_connection();
    assert_eq!(client.next_rejection(), RejectReason::INVALID_SERVICE);
}

#[test]
fn a_request_that_is_just_ahead_of_its_listener_is_delivered() {
    let process = Stopped::attach(&settings("early"), "").start();
    process.request_connection();
    process.client.claim_port(PortHolder(5), LISTENER).unwrap();
    assert!(matches!(process.next_message(), (Message::Req(_), Some(PortHolder(5)))));
}

#[test]
fn a_port_outlives_a_killed_server() {
    let settings = settings("port");
    let [client, server] = ["", ""].map(|name| Stopped::attach(&settings, name).start());
    server.client.claim_port(PortHolder(5), LISTENER).unwrap();
    let pid = server_pids(&settings)[0];
    let exit = rustix::process::pidfd_open(pid, PidfdFlags::empty()).unwrap();
    rustix::process::kill_process(pid, Signal::KILL).unwrap();
    assert!(is_readable(exit, LIMIT));

    client.request_connection();
    assert!(matches!(client.client.claim_port(PortHolder(1), LISTENER), Err(Error::Refused(_))));
    assert!(matches!(server.next_message(), (Message::Req(_), Some(PortHolder(5)))));
}

#[test]
fn a_burst_of_binds_gets_distinct_ports_and_leaves_none_behind() {
    let settings = settings("burst");
    let [binder, other] = ["", ""].map(|name| Stopped::attach(&settings, name).start());
    let any = PortClaim { port: 0, listening: false, ..LISTENER };
    let claim = |process: &Running, holder, port| {
        let granted = process.client.claim_port(PortHolder(holder), PortClaim { port, ..any });
        granted.ok().map(|claim| claim.port)
    };

    let bound: BTreeSet<_> = (1..=100).map(|holder| claim(&binder, holder, 0).unwrap()).collect();
    assert_eq!(bound.len(), 100);
    binder.client.submit(&[CmAction::Port(PortHolder(101), None)]);
    // The reply shows that the broker has read all that came before.
    binder.client.host().unwrap();
    let taken = os::route::ephemeral_ports().filter(|port| claim(&other, 1, *port).is_none());
    assert_eq!(taken.collect::<BTreeSet<_>>(), bound);
}

#[test]
fn a_listener_that_never_answers_is_an_error() {
    let settings = settings("wedged");
    let _listener = os::unix::listen(&settings.broker_socket()).unwrap();
    let start = Instant::now();
    assert!(matches!(Client::connect(&settings), Err(Error::Unresponsive(_))));
    assert!(start.elapsed() < LIMIT);
}

#[test]
fn another_version_is_named() {
    let settings = settings("version");
    let listener = os::unix::listen(&settings.broker_socket()).unwrap().unwrap();
    let client = thread::spawn(move || Client::connect(&settings).err());
    assert!(is_readable(&listener, LIMIT));
    let mut connection = Connection::new(os::unix::accept(&listener).unwrap().unwrap());
    let version = Version { protocol: 0, release: "0.0.1".into() };
    connection.send(&version, &[], Delivery::Reliable).unwrap();
    let error = client.join().unwrap();
    assert!(matches!(error, Some(Error::Version { theirs, .. }) if theirs == version));
}

#[test]
fn a_server_that_cannot_start_is_an_error() {
    let connect = |executable: Option<&str>| {
        let executable = executable.map(Into::into);
        Client::connect(&Settings { executable, ..settings("broken") })
    };
    assert!(matches!(connect(None), Err(Error::NoExecutable)));
    assert!(matches!(connect(Some("/no/such/file")), Err(Error::Spawn { .. })));
    assert!(matches!(connect(Some("/bin/false")), Err(Error::BrokerFails)));
}
