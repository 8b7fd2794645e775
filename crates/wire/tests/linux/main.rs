//! Our formats against captures of Linux's traffic.

mod captures;
mod cm;
mod packets;
