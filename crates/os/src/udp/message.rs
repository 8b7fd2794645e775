//! Message headers and their ancillary data.

use std::ffi::c_int;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::SocketAddrAny;

/// Ancillary data, aligned for its headers.
#[repr(C, align(8))]
pub struct Control(pub [u8; 192]);

const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

impl Control {
    /// Writes a message at `at`, and returns where the next goes.
    pub fn put(&mut self, at: usize, level: c_int, name: c_int, parts: &[&[u8]]) -> usize {
        let mut end = at + CONTROL_HEADER;
        for part in parts {
            self.0[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        self.0[at..][..8].copy_from_slice(&(end - at).to_ne_bytes());
        self.0[at + 8..][..4].copy_from_slice(&level.to_ne_bytes());
        self.0[at + 12..][..4].copy_from_slice(&name.to_ne_bytes());
        end.next_multiple_of(8)
    }

    pub fn messages(&self, len: usize) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.0[..len];
        std::iter::from_fn(move || {
            let (len, level, name) = (array(rest, 0)?, array(rest, 8)?, array(rest, 12)?);
            let len = usize::from_ne_bytes(len);
            let data = rest.get(CONTROL_HEADER..len)?;
            rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
            Some((c_int::from_ne_bytes(level), c_int::from_ne_bytes(name), data))
        })
    }
}

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn message(
    address: *mut libc::c_void,
    address_len: u32,
    data: &mut libc::iovec,
    control: &mut Control,
    control_len: usize,
) -> libc::msghdr {
    libc::msghdr {
        msg_name: address,
        msg_namelen: address_len,
        msg_iov: data,
        msg_iovlen: 1,
        msg_control: std::ptr::from_mut(control).cast(),
        msg_controllen: control_len,
        msg_flags: 0,
    }
}

/// The length, the address, and the ancillary data with its length. It does not wait.
#[inline(always)]
pub fn read_message(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: c_int,
) -> Option<(usize, Option<SocketAddr>, Control, usize)> {
    // SAFETY: all-zero is a valid socket address.
    let mut from: libc::sockaddr_in6 = unsafe { mem::zeroed() };
    let mut control = Control([0; _]);
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let (from_len, room) = (size_of_val(&from) as u32, size_of::<Control>());
    let mut message = message((&raw mut from).cast(), from_len, &mut data, &mut control, room);
    let (fd, flags) = (socket.as_fd().as_raw_fd(), flags | libc::MSG_DONTWAIT);
    // SAFETY: all that the message points to is alive, writable and as long as it says.
    let len = unsafe { libc::syscall(libc::SYS_recvmsg, fd, &mut message, flags) };
    let len = usize::try_from(len).ok()?;
    // SAFETY: the kernel wrote an address of that length.
    let read = || unsafe { SocketAddrAny::read((&raw const from).cast(), message.msg_namelen) };
    let from = (message.msg_namelen > 0).then(read).and_then(|from| from.try_into().ok());
    Some((len, from, control, message.msg_controllen))
}
