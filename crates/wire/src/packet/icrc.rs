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
const POLYNOMIAL: u32 = 0xedb8_8320;
/// The polynomial 1, as [`multiply`] writes it.
const ONE: u32 = 1 << 31;
/// The byte of the base header with the congestion marks, which may change on the way and count as ones.
const MARKS_AT: usize = 4;

/// What each value of one byte adds to the CRC register, as that is at the start of the packet.
///
/// A CRC is linear, so the fields that differ between packets can be looked up. That is quicker
/// than writing the IP and UDP headers out for each packet, and taking a second CRC of them.
type ByteTable = [u32; 256];

static IPV4_LEN: Field = Field::at(AFTER_ID + 2);
static IPV4_ID: Field = Field::at(AFTER_ID);
static IPV6_LEN: Field = Field::at(36 + UDP_LEN);
static DATAGRAM_LEN: Field = Field::at(4);
static MARKS: ByteTable = byte_table(rewind(ONE, MARKS_AT));

/// A 16-bit field of the IP or UDP header.
struct Field([ByteTable; 2]);

impl Field {
    /// The field begins so many bytes before the packet.
    const fn at(distance: usize) -> Self {
        Self([byte_table(advance(ONE, distance)), byte_table(advance(ONE, distance - 1))])
    }

    #[inline]
    fn with(&self, value: u16) -> u32 {
        let [high, low] = value.to_be_bytes().map(usize::from);
        self.0[0][high] ^ self.0[1][low]
    }
}

/// The addresses of the UDP datagrams that carry some packets.
#[derive(Clone, Debug)]
pub struct Carrier {
    /// The CRC of what comes before the packet, with zeros for the lengths and the ID.
    headers: u32,
    ipv4: bool,
}

impl Carrier {
    /// IPv4 is meant only if both addresses are.
    pub fn new(source: IpAddr, source_port: u16, destination: IpAddr) -> Self {
        let mut masked = [0xff; LEAD + 40 + UDP_LEN];
        let ip = &mut masked[LEAD..];
        let ipv4 = source.is_ipv4() && destination.is_ipv4();
        let [source, destination] = [source, destination].map(|ip| crate::Gid::from(ip).0);
        let ip_len = if ipv4 {
            (ip[0], ip[9]) = (0x45, UDP);
            ip[2..8].copy_from_slice(&[0, 0, 0, 0, 0x40, 0]);
            ip[12..16].copy_from_slice(&source[12..]);
            ip[16..20].copy_from_slice(&destination[12..]);
            20
        } else {
            (ip[0], ip[4], ip[5], ip[6]) = (0x6f, 0, 0, UDP);
            ip[8..24].copy_from_slice(&source);
            ip[24..40].copy_from_slice(&destination);
            40
        };
        let udp = &mut ip[ip_len..];
        udp[..2].copy_from_slice(&source_port.to_be_bytes());
        udp[2..4].copy_from_slice(&PORT.to_be_bytes());
        udp[4..6].fill(0);
        Self { headers: crc32fast::hash(&masked[..LEAD + ip_len + UDP_LEN]), ipv4 }
    }

    /// `covered` is a packet without its CRC, and has a base header.
    #[inline]
    fn compute(&self, covered: &[u8], id: u16) -> u32 {
        let udp_len = (UDP_LEN + covered.len() + ICRC_LEN) as u16;
        let ip = if self.ipv4 {
            IPV4_LEN.with(udp_len.wrapping_add(20)) ^ IPV4_ID.with(id)
        } else {
            IPV6_LEN.with(udp_len)
        };
        let fields = ip ^ DATAGRAM_LEN.with(udp_len) ^ MARKS[usize::from(!covered[MARKS_AT])];
        let mut crc = crc32fast::Hasher::new_with_initial(self.headers ^ fields);
        crc.update(covered);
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

const fn byte_table(factor: u32) -> ByteTable {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        table[byte] = multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

/// What `bytes` zero bytes turn the CRC `register` into.
const fn advance(register: u32, bytes: usize) -> u32 {
    if bytes == 0 { register } else { advance(multiply(register, ONE >> 8), bytes - 1) }
}

/// The CRC register that `bytes` zero bytes would turn into `register`.
const fn rewind(mut register: u32, bytes: usize) -> u32 {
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
    let mut bit = 0;
    while bit < STEPS.len() {
        if bytes >> bit & 1 != 0 {
            register = multiply(register, STEPS[bit]);
        }
        bit += 1;
    }
    register
}
