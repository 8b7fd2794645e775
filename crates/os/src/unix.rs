//! Non-blocking `SOCK_SEQPACKET` sockets in the abstract namespace, which carry descriptors.
//!
//! An abstract name belongs to a network namespace and vanishes with its socket, so nothing is
//! left to clean up. It has no permissions either: check [`peer_uid`].

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

/// The most descriptors in one message.
pub const MAX_FDS: usize = 8;
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// gVisor takes even an abstract name that ends in a slash for a folder, so there it gets a suffix.
fn spellings(name: &str) -> [String; 2] {
    [name.to_owned(), format!("{name}/-")]
}

fn at(name: &str, call: impl Fn(&SocketAddrUnix) -> Result<(), Errno>) -> Result<(), Errno> {
    let attempt = |name: String| call(&SocketAddrUnix::new_abstract_name(name.as_bytes())?);
    let [plain, suffixed] = spellings(name);
    match attempt(plain) {
        Err(Errno::ISDIR) => attempt(suffixed),
        outcome => outcome,
    }
}

/// Takes `name` for as long as the returned socket is open. `None` if somebody else has it.
pub fn claim(name: &str) -> io::Result<Option<OwnedFd>> {
    bind(socket()?, name)
}

/// Like [`claim`], for a name that [`MarkerProbe`] can find. The two kinds of name do not collide.
pub fn mark(name: &str) -> io::Result<Option<OwnedFd>> {
    let socket = datagram_socket()?;
    // Keeps others from sending to it. gVisor refuses this, so there their datagrams wait unread.
    let _ = net::shutdown(&socket, net::Shutdown::Read);
    bind(socket, name)
}

/// Asks about any number of names, with one system call for each.
pub struct MarkerProbe(OwnedFd);

impl MarkerProbe {
    pub fn new() -> io::Result<Self> {
        datagram_socket().map(Self)
    }

    pub fn finds(&self, name: &str) -> bool {
        at(name, |address| net::connect(&self.0, address)).is_ok()
    }
}

fn datagram_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)?)
}

fn bind(socket: OwnedFd, name: &str) -> io::Result<Option<OwnedFd>> {
    match at(name, |address| net::bind(&socket, address)) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::ADDRINUSE) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Listens on `name`. `None` if somebody else has it.
pub fn listen(name: &str) -> io::Result<Option<OwnedFd>> {
    let Some(socket) = claim(name)? else { return Ok(None) };
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(Some(socket))
}

/// Whether `socket` is bound to `name`.
pub fn is_bound_to(socket: impl AsFd, name: &str) -> bool {
    let bound = net::getsockname(socket).and_then(SocketAddrUnix::try_from);
    bound.is_ok_and(|bound| {
        spellings(name).iter().any(|it| bound.abstract_name() == Some(it.as_bytes()))
    })
}

/// The next waiting connection, if there is one.
pub fn accept(listener: impl AsFd) -> io::Result<Option<OwnedFd>> {
    match net::accept_with(listener, FLAGS) {
        Ok(socket) => Ok(Some(socket)),
        Err(Errno::AGAIN | Errno::CONNABORTED) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Connects to `name`. `None` if nobody listens there, or the listener's backlog is full.
pub fn connect(name: &str) -> io::Result<Option<OwnedFd>> {
    let socket = socket()?;
    match at(name, |address| net::connect(&socket, address)) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Goes through a descriptor of `folder`. Its own path may be too long for an address, and anybody
/// can read addresses in `/proc/net/unix`.
pub fn in_folder<T>(
    folder: &Path,
    name: &str,
    call: impl FnOnce(&SocketAddrUnix) -> Result<T, Errno>,
) -> Result<T, Errno> {
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    call(&SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))?)
}

/// Listens on a file, which only our user may connect to, from any network namespace. It replaces
/// any earlier one.
pub fn listen_in(folder: &Path, name: &str) -> io::Result<OwnedFd> {
    let (socket, _) = (socket()?, std::fs::remove_file(folder.join(name)));
    in_folder(folder, name, |address| net::bind(&socket, address))?;
    rustix::fs::chmod(folder.join(name), Mode::RUSR | Mode::WUSR)?;
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}

/// `None` if nobody listens on that file.
pub fn connect_in(folder: &Path, name: &str) -> io::Result<Option<OwnedFd>> {
    let socket = socket()?;
    match in_folder(folder, name, |address| net::connect(&socket, address)) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// The effective user of whoever made the other end.
pub fn peer_uid(socket: impl AsFd) -> io::Result<u32> {
    // rustix's type for this cannot hold pid 0, which a peer in another pid namespace has.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: `peer` is writable for the `len` bytes that the kernel is told of.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

/// Sends one message, or returns `false` if the socket has no room for it.
pub fn send(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<bool> {
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    match net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags) {
        Ok(_) => Ok(true),
        Err(Errno::AGAIN) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// One received message.
#[derive(Debug)]
pub struct Received {
    pub len: usize,
    /// `None` if any were lost, which happens at this process's limit on descriptors.
    pub fds: Option<Vec<OwnedFd>>,
}

/// Takes the next message, if there is one. After the peer's last, the error is `UnexpectedEof`.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Option<Received>> {
    receive_with(socket, buffer, RecvFlags::empty())
}

pub(crate) fn receive_with(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<Option<Received>> {
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let mut was_reset = false;
    let message = loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
            Ok(message) => break message,
            Err(Errno::AGAIN) => return Ok(None),
            // Linux reports this once, ahead of what the peer sent before it closed with messages
            // unread. gVisor reports it for ever, in place of the end.
            Err(Errno::CONNRESET) if !was_reset => was_reset = true,
            Err(Errno::CONNRESET) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => return Err(error.into()),
        }
    };
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if message.flags.contains(ReturnFlags::TRUNC) {
        return Err(Errno::MSGSIZE.into());
    }
    let mut fds = Vec::new();
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = item {
            fds.extend(rights);
        }
    }
    let complete = !message.flags.contains(ReturnFlags::CTRUNC);
    Ok(Some(Received { len: message.bytes, fds: complete.then_some(fds) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_holder_until_it_closes() {
        let name = format!("softverbs-test/{}/claim", std::process::id());
        let holder = claim(&name).unwrap().unwrap();
        assert!(is_bound_to(&holder, &name));
        assert!(claim(&name).unwrap().is_none());
        assert!(connect(&name).unwrap().is_none());
    }

    #[test]
    fn the_last_messages_outlive_a_peer_that_left_some_unread() {
        let (ours, theirs) = pair().unwrap();
        assert_eq!(peer_uid(&ours).unwrap(), rustix::process::geteuid().as_raw());
        assert!(send(&ours, b"unread", &[]).unwrap());
        assert!(send(&theirs, b"last", &[ours.as_fd()]).unwrap());
        net::shutdown(&theirs, net::Shutdown::Write).unwrap();
        drop(theirs);

        let mut buffer = [0; 16];
        let last = receive(&ours, &mut buffer).unwrap().unwrap();
        assert_eq!((&buffer[..last.len], last.fds.unwrap().len()), (&b"last"[..], 1));
        assert_eq!(receive(&ours, &mut buffer).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
