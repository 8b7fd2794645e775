//! Writing replies.

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_CAPPED, NLM_F_MULTIPART, NLMSG_DONE, NLMSG_ERROR,
};

use super::Refusal;
use super::numbers::Attribute;
use super::request::{HEADER_LEN, Request};

/// libmnl reads one page at a time, and loses the rest of a longer datagram.
const DATAGRAM_LEN: usize = 4096;
/// A reason may quote the request, which can be of any length.
const LONGEST_REASON: usize = 1024;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// The payload of a message, or of a nested attribute.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend([value.len() as u16 + 4, kind].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn bytes(self, attribute: Attribute, value: &[u8]) -> Self {
        self.with(attribute as u16, value)
    }

    pub fn u8(self, attribute: Attribute, value: u8) -> Self {
        self.bytes(attribute, &[value])
    }

    pub fn u32(self, attribute: Attribute, value: u32) -> Self {
        self.bytes(attribute, &value.to_ne_bytes())
    }

    pub fn u64(self, attribute: Attribute, value: u64) -> Self {
        self.bytes(attribute, &value.to_ne_bytes())
    }

    pub fn text(self, attribute: Attribute, value: &str) -> Self {
        self.bytes(attribute, &[value.as_bytes(), b"\0"].concat())
    }

    /// Nests each of `entries` in an `entry`, and those in `table`.
    pub fn table(
        self,
        [table, entry]: [Attribute; 2],
        entries: impl IntoIterator<Item = Self>,
    ) -> Self {
        let nested = entries.into_iter().fold(Self::default(), |all, it| all.bytes(entry, &it.0));
        self.bytes(table, &nested.0)
    }
}

/// The datagrams that answer `request`, for the socket that has this `port`.
pub fn datagrams(
    request: &Request,
    port: u32,
    outcome: Result<Vec<Attributes>, Refusal>,
) -> Vec<Vec<u8>> {
    let flags = if request.is_dump() { NLM_F_MULTIPART } else { 0 };
    let mut datagrams: Vec<Vec<u8>> = Vec::new();
    for Attributes(payload) in outcome.iter().flatten() {
        let next = message(request, port, request.kind(), flags, payload);
        match datagrams.last_mut() {
            Some(last) if last.len() + next.len() <= DATAGRAM_LEN => last.extend(next),
            _ => datagrams.push(next),
        }
    }
    datagrams.extend(match outcome {
        Ok(_) if request.is_dump() => Some(message(request, port, NLMSG_DONE, flags, &[0; 4])),
        Ok(_) => request.has_flag(NLM_F_ACK).then(|| acknowledgement(request, port, 0, "")),
        Err(it) => Some(acknowledgement(request, port, it.errno.raw_os_error(), &it.reason)),
    });
    datagrams
}

fn acknowledgement(request: &Request, port: u32, errno: i32, reason: &str) -> Vec<u8> {
    let mut payload = [&(-errno).to_ne_bytes()[..], request.header].concat();
    let mut flags = NLM_F_CAPPED;
    if !reason.is_empty() {
        let text =
            format!("softverbs: {}\0", &reason[..reason.floor_char_boundary(LONGEST_REASON)]);
        payload.extend(Attributes::default().with(NLMSGERR_ATTR_MSG, text.as_bytes()).0);
        flags |= NLM_F_ACK_TLVS;
    }
    message(request, port, NLMSG_ERROR, flags, &payload)
}

fn message(request: &Request, port: u32, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let [len, port] = [(HEADER_LEN + payload.len()) as u32, port].map(u32::to_ne_bytes);
    let [kind, flags] = [kind, flags].map(u16::to_ne_bytes);
    [&len[..], &kind, &flags, request.sequence(), &port, payload].concat()
}
