//! PSNs, acknowledgements, RNR and retries, over any link.
//!
//! A [`Requester`] turns a QP's send queue into [`Request`]s and retires it by the [`Response`]s;
//! a [`Responder`] does the opposite. PSNs always count packets of the path MTU, as on a wire, but
//! a link may carry many packets' worth in one fragment.

#![forbid(unsafe_code)]

mod datagram;
mod link;
mod packet;
mod requester;
mod responder;
pub mod roce;
mod timing;

pub use datagram::{Datagram, DatagramLink, send_datagrams};
pub use link::{Outbound, Place, RequestLink, ResponseLink, Shortcut, Unsent};
pub use packet::{Nak, Reply, Request, RequestOp, Response};
pub use requester::Requester;
pub use responder::Responder;
pub use timing::{Clock, ack_timeout};
