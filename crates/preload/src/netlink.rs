//! Having the core library answer in the kernel's place on `NETLINK_RDMA`.
//!
//! The program gets a `NETLINK_USERSOCK` socket, on which every call works as on the one that it
//! asked for, except that a send to the kernel is refused. So only that failure needs a look.

use core::ffi::{c_int, c_uint, c_void};

use crate::next::{Arguments, Next, errno};

const AF_NETLINK: c_int = 16;
const NETLINK_USERSOCK: usize = 2;
const NETLINK_RDMA: c_int = 20;
const ECONNREFUSED: c_int = 111;

/// `struct iovec`.
type Piece = [usize; 2];

/// The start of `struct msghdr`.
#[repr(C)]
struct Message {
    name: *const c_void,
    name_len: c_uint,
    pieces: *const Piece,
    count: usize,
}

unsafe extern "C" {
    /// Returns what the send is to return. For another socket that is -1, with `errno` unchanged.
    fn softverbs_answer_netlink(socket: c_int, pieces: *const Piece, count: usize) -> isize;
}

wrappers! {
    open_socket, None => socket;
    send_buffer, None => send sendto;
    send_message, None => sendmsg;
}

/// # Safety
/// As for `socket`.
unsafe fn open_socket(next: &Next, mut arguments: Arguments) -> usize {
    if (arguments[0] as c_int, arguments[2] as c_int) == (AF_NETLINK, NETLINK_RDMA) {
        arguments[2] = NETLINK_USERSOCK;
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}

fn is_refusal(result: usize) -> bool {
    result as isize == -1 && errno() == ECONNREFUSED
}

/// # Safety
/// As for `send` or `sendto`.
unsafe fn send_buffer(next: &Next, arguments @ [socket, buffer, len, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    if !is_refusal(result) {
        return result;
    }
    // SAFETY: this is what the program has just sent.
    unsafe { softverbs_answer_netlink(socket as c_int, &[buffer, len], 1) as usize }
}

/// # Safety
/// As for `sendmsg`.
unsafe fn send_message(next: &Next, arguments @ [socket, message, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    if !is_refusal(result) {
        return result;
    }
    // SAFETY: the kernel has read the header, or the error would be another.
    let Message { pieces, count, .. } = unsafe { (message as *const Message).read() };
    // SAFETY: these are what the program has just sent.
    unsafe { softverbs_answer_netlink(socket as c_int, pieces, count) as usize }
}
