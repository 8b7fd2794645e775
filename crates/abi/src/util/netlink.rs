//! What the preloaded object hands over when the kernel has refused a send.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use os::netlink::user;
use rustix::io::Errno;

use crate::edge::call;
use crate::verbs::DEVICE_CAPABILITIES;

/// For any other kind of socket it neither allocates nor changes `errno`.
#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_answer_netlink(
    socket: c_int,
    pieces: *const libc::iovec,
    count: usize,
) -> isize {
    // SAFETY: a send on it has just been refused, so it is open.
    let port = user::port_of(unsafe { BorrowedFd::borrow_raw(socket) });
    let Some(port) = port.filter(|_| count > 0) else { return -1 };
    // SAFETY: netlink copies the whole message before it refuses it, so the list can be read.
    let pieces = unsafe { std::slice::from_raw_parts(pieces, count) };
    let answered = call("answering netlink", || {
        let mut datagram = Vec::new();
        for piece in pieces.iter().filter(|piece| piece.iov_len > 0) {
            // SAFETY: so can each piece that is not empty.
            let bytes = unsafe { std::slice::from_raw_parts(piece.iov_base.cast(), piece.iov_len) };
            datagram.extend_from_slice(bytes);
        }
        let replies = discovery::netlink::answer(&datagram, port, DEVICE_CAPABILITIES);
        let delivered = replies.map(|replies| user::deliver(port, replies)).transpose()?;
        Ok(delivered.map(|()| datagram.len() as isize))
    });
    if answered.0 == Ok(None) {
        crate::edge::set_errno(Errno::CONNREFUSED.raw_os_error());
    }
    answered.0.ok().flatten().unwrap_or(-1)
}
