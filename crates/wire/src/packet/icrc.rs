//! The invariant CRC, which also covers the parts of the IP and UDP headers that routers keep.
//!
//! Over IPv4 those include the datagram's ID. A sender can predict it: an unconnected socket that
//! never fragments numbers the segments of each call from 0. A receiver cannot see it, so it
//! guesses, and failing that solves for it, which leaves 16 of the 32 bits as the check.

use std::net::IpAddr;

use super::{BTH_LEN, ICRC_LEN, PORT};

const UDP: u8 = 17;
const UDP_LEN: usize = 8;
/// Eight bytes of ones stand where InfiniBand has its local route header.
const LEAD: usize = 8;
/// The bytes from the IPv4 ID to the end of the UDP header.
const AFTER_ID: usize = 16 + UDP_LEN;
const HEADERS: usize = LEAD + 40 + UDP_LEN;
/// A packet up to this long is copied behind its headers, since one pass is quicker than two.
const SHORT: usize = 64;
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The addresses of the UDP datagrams that carry some packets.
#[derive(Clone, Debug)]
pub struct Carrier {
    /// What the CRC covers before the packet, less lengths and ID.
    masked: [u8; HEADERS],
    ipv4: bool,
}

impl Carrier {
    /// IPv4 is meant only if both addresses are.
    pub fn new(source: IpAddr, source_port: u16, destination: IpAddr) -> Self {
        let mut masked = [0xff; _];
        let ip = &mut masked[LEAD..];
        let ipv4 = source.is_ipv4() && destination.is_ipv4();
        let [source, destination] = [source, destination].map(|ip| crate::Gid::from(ip).0);
        let udp = if ipv4 {
            (ip[0], ip[6], ip[7], ip[9]) = (0x45, 0x40, 0, UDP);
            ip[12..16].copy_from_slice(&source[12..]);
            ip[16..20].copy_from_slice(&destination[12..]);
            &mut ip[20..]
        } else {
            (ip[0], ip[6]) = (0x6f, UDP);
            ip[8..24].copy_from_slice(&source);
            ip[24..40].copy_from_slice(&destination);
            &mut ip[40..]
        };
        udp[..2].copy_from_slice(&source_port.to_be_bytes());
        udp[2..4].copy_from_slice(&PORT.to_be_bytes());
        Self { masked, ipv4 }
    }

    /// `covered` is a packet without its CRC, and has a base header.
    #[inline]
    fn compute(&self, covered: &[u8], id: u16) -> u32 {
        let mut masked = [0; HEADERS + SHORT];
        masked[..HEADERS].copy_from_slice(&self.masked);
        let ip = &mut masked[LEAD..];
        let udp_len = (UDP_LEN + covered.len() + ICRC_LEN) as u16;
        let ip_len = if self.ipv4 {
            ip[2..4].copy_from_slice(&udp_len.wrapping_add(20).to_be_bytes());
            ip[4..6].copy_from_slice(&id.to_be_bytes());
            20
        } else {
            ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
            40
        };
        ip[ip_len + 4..][..2].copy_from_slice(&udp_len.to_be_bytes());
        let copied = if covered.len() <= SHORT { covered.len() } else { BTH_LEN };
        let copy = &mut ip[ip_len + UDP_LEN..][..copied];
        copy.copy_from_slice(&covered[..copied]);
        // The congestion marks may change on the way.
        copy[4] = 0xff;

        let mut crc = crc32fast::Hasher::new();
        crc.update(&masked[..LEAD + ip_len + UDP_LEN + copied]);
        if copied < covered.len() {
            crc.update(&covered[copied..]);
        }
        crc.finalize()
    }

    /// Writes the CRC into the end of an encoded packet, which will leave with this IPv4 `id`.
    #[inline]
    pub fn seal(&self, packet: &mut [u8], id: u16) {
        let (covered, crc) = packet.split_last_chunk_mut().expect("a packet has room for its CRC");
        *crc = self.compute(covered, id).to_le_bytes();
    }

    /// The IPv4 ID with which the CRC is right, if there is one. A good `guess` saves time.
    #[inline]
    pub fn verify(&self, packet: &[u8], guess: u16) -> Option<u16> {
        let (covered, crc) = packet.split_last_chunk().filter(|(rest, _)| rest.len() >= BTH_LEN)?;
        match self.compute(covered, guess) ^ u32::from_le_bytes(*crc) {
            0 => Some(guess),
            _ if !self.ipv4 => None,
            // A CRC is linear, so the difference is that of the ID and the flags, moved to the end.
            difference => match rewind(difference, AFTER_ID + covered.len()).to_le_bytes() {
                [high, low, 0, 0] => Some(guess ^ u16::from_be_bytes([high, low])),
                _ => None,
            },
        }
    }
}

/// Multiplies two polynomials whose top bit is the constant term, modulo the CRC's.
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        a <<= 1;
        b = b >> 1 ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// The CRC register that `bytes` zero bytes would turn into `register`.
fn rewind(register: u32, bytes: usize) -> u32 {
    /// The inverse of x to the power of 8, 16, 32 and so on.
    const STEPS: [u32; 17] = {
        let (mut steps, mut power, mut squarings) = ([0; 17], POLYNOMIAL << 1 | 1, 0);
        while squarings < 3 + steps.len() {
            if squarings >= 3 {
                steps[squarings - 3] = power;
            }
            power = multiply(power, power);
            squarings += 1;
        }
        steps
    };
    let steps = STEPS.into_iter().enumerate().filter(|(bit, _)| bytes >> bit & 1 != 0);
    steps.fold(register, |register, (_, step)| multiply(register, step))
}
