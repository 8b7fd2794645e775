//! `NETLINK_USERSOCK`, on which processes send to each other and the kernel answers nothing.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{SocketAddrNetlink, USERSOCK};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::fork::Private;

/// The address of `socket`, if it is of this protocol. It may be called in a signal handler.
pub fn port_of(socket: BorrowedFd<'_>) -> Option<u32> {
    let address = SocketAddrNetlink::try_from(net::getsockname(socket).ok()?).ok()?;
    (sockopt::socket_protocol(socket) == Ok(Some(USERSOCK))).then_some(address.pid())
}

/// Never waits. What does not fit the receiver's buffer is left to a thread, which ends when all
/// has been taken or the receiver is closed.
pub fn deliver(port: u32, mut datagrams: Vec<Vec<u8>>) -> io::Result<()> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket: Private<OwnedFd> =
        Private::new(net::socket_with(family, SocketType::RAW, flags, Some(USERSOCK))?);
    let receiver = SocketAddrNetlink::new(port, 0);
    let send = move |datagram: &[u8], flags| {
        retry_on_intr(|| net::sendto(&socket, datagram, flags, &receiver)).map(drop)
    };
    for (sent, datagram) in datagrams.iter().enumerate() {
        match send(datagram, SendFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {
                let rest = datagrams.split_off(sent);
                let finish =
                    move || _ = rest.iter().try_for_each(|it| send(it, SendFlags::empty()));
                return crate::thread::spawn("softverbs-reply", finish).map(drop);
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
