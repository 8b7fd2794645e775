//! Reading the captures: little-endian pcap files of Ethernet frames.

use std::net::IpAddr;

use softverbs_wire::packet::Carrier;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captures");

pub struct Datagram {
    pub carrier: Carrier,
    /// `None` over IPv6.
    pub id: Option<u16>,
    pub packet: Vec<u8>,
}

pub fn names() -> Vec<String> {
    let files = std::fs::read_dir(FOLDER).unwrap().map(|file| file.unwrap().file_name());
    files.filter_map(|file| Some(file.to_str()?.strip_suffix(".pcap")?.to_owned())).collect()
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().unwrap()
}

pub fn read(name: &str) -> Vec<Datagram> {
    let file = std::fs::read(format!("{FOLDER}/{name}.pcap")).unwrap();
    let (mut records, mut datagrams) = (&file[24..], Vec::new());
    while let Some((header, rest)) = records.split_first_chunk::<16>() {
        let frame;
        (frame, records) = rest.split_at(u32::from_le_bytes(at(header, 8)) as usize);
        let ip = &frame[14..];
        let (source, destination, id, udp): (IpAddr, IpAddr, _, _) = match ip[0] >> 4 {
            4 => (at::<4>(ip, 12).into(), at::<4>(ip, 16).into(), Some(at(ip, 4)), &ip[20..]),
            _ => (at::<16>(ip, 8).into(), at::<16>(ip, 24).into(), None, &ip[40..]),
        };
        datagrams.push(Datagram {
            carrier: Carrier::new(source, u16::from_be_bytes(at(udp, 0)), destination),
            id: id.map(u16::from_be_bytes),
            packet: udp[8..u16::from_be_bytes(at(udp, 4)).into()].to_vec(),
        });
    }
    datagrams
}
