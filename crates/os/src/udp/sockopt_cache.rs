//! Socket options that stand in for ancillary data, while an IPv4 sender's calls are all alike.
//!
//! The kernel copies and parses ancillary data on every call, which is some 6% of a short message's
//! latency.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;

use libc::{IPPROTO_IP, SOL_UDP};

use super::set;

/// So many like calls in a row pay for setting the options and clearing them again.
pub(super) const CACHES_AFTER: u8 = 64;

/// What a call asks for besides its addresses. Zero leaves each to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct TxOptions {
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub segment: u16,
}

#[derive(Default)]
pub(super) struct SockoptCache {
    /// What the socket's options say.
    options: TxOptions,
    latest: TxOptions,
    repeats: u8,
}

impl SockoptCache {
    /// Returns whether the options say all of `tx_options`. If not, they say nothing, because ancillary
    /// data cannot ask for the route's hop limit.
    #[inline]
    pub fn prepare(&mut self, socket: impl AsFd, tx_options: TxOptions) -> io::Result<bool> {
        self.repeats = if tx_options == self.latest { self.repeats.saturating_add(1) } else { 0 };
        self.latest = tx_options;
        let wanted = if self.repeats >= CACHES_AFTER { tx_options } else { TxOptions::default() };
        if self.options != wanted {
            self.set_options(socket, wanted)?;
        }
        Ok(wanted == tx_options)
    }

    #[cold]
    fn set_options(&mut self, socket: impl AsFd, wanted: TxOptions) -> io::Result<()> {
        let TxOptions { traffic_class, hop_limit, segment } = &mut self.options;
        if *traffic_class != wanted.traffic_class {
            set(&socket, IPPROTO_IP, libc::IP_TOS, &c_int::from(wanted.traffic_class))?;
            *traffic_class = wanted.traffic_class;
        }
        if *hop_limit != wanted.hop_limit {
            const FROM_ROUTE: c_int = -1;
            let hops = if wanted.hop_limit == 0 { FROM_ROUTE } else { wanted.hop_limit.into() };
            set(&socket, IPPROTO_IP, libc::IP_TTL, &hops)?;
            *hop_limit = wanted.hop_limit;
        }
        if *segment != wanted.segment {
            set(&socket, SOL_UDP, libc::UDP_SEGMENT, &c_int::from(wanted.segment))?;
            *segment = wanted.segment;
        }
        Ok(())
    }
}
