//! Having the core library answer in the kernel's place on `NETLINK_RDMA`.
//!
//! The program gets a `NETLINK_USERSOCK` socket, on which every call works as on the one that it
//! asked for, except that a send to the kernel is refused. So only that failure needs a look.

use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::{Arguments, Next, errno};

const AF_NETLINK: c_int = 16;
const NETLINK_USERSOCK: usize = 2;
const NETLINK_RDMA: c_int = 20;
const ECONNREFUSED: c_int = 111;

/// Whether the program has asked for such a socket.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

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
    if_in_use::<false>, None => send sendto;
    if_in_use::<true>, None => sendmsg;
}

/// # Safety
/// As for `socket`.
unsafe fn open_socket(next: &Next, mut arguments: Arguments) -> usize {
    if (arguments[0] as c_int, arguments[2] as c_int) == (AF_NETLINK, NETLINK_RDMA) {
        arguments[2] = NETLINK_USERSOCK;
        IS_IN_USE.store(true, Relaxed);
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}

/// In all other programs the call is a jump. Returning here after a system call costs some 30 ns.
///
/// # Safety
/// As for `sendmsg` if `IS_MESSAGE`, or else for `send` or `sendto`.
#[inline(always)]
unsafe fn if_in_use<const IS_MESSAGE: bool>(next: &Next, arguments: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        match IS_IN_USE.load(Relaxed) {
            true => send_or_answer(next, arguments, IS_MESSAGE),
            false => next.call(arguments),
        }
    }
}

/// # Safety
/// As for [`if_in_use`].
#[inline(never)]
unsafe fn send_or_answer(next: &Next, arguments: Arguments, is_message: bool) -> usize {
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    if result as isize != -1 || errno() != ECONNREFUSED {
        return result;
    }
    let [socket, data, len, ..] = arguments;
    let whole = [data, len];
    // SAFETY: the kernel has read the header, or the error would be another.
    let message = is_message.then(|| unsafe { (data as *const Message).read() });
    let (pieces, count) = message.map_or((&raw const whole, 1), |it| (it.pieces, it.count));
    // SAFETY: these are what the program has just sent.
    unsafe { softverbs_answer_netlink(socket as c_int, pieces, count) as usize }
}
