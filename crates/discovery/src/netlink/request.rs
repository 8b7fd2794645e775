//! Reading requests, whose every length is checked.

use netlink_packet_core::{NLM_F_DUMP, NlasIterator};
use rustix::io::Errno;

use super::Refusal;
use super::numbers::{Attribute, Command, NLDEV};

pub const HEADER_LEN: usize = 16;

pub struct Request<'a> {
    pub header: &'a [u8; HEADER_LEN],
    payload: &'a [u8],
}

impl<'a> Request<'a> {
    /// The messages of a datagram. As in Linux, one with a wrong length ends it.
    pub fn all_in(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let header = datagram.first_chunk::<HEADER_LEN>()?;
            let len = u32::from_ne_bytes(*header.first_chunk()?) as usize;
            let payload = datagram.get(HEADER_LEN..len)?;
            datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some(Self { header, payload })
        })
    }

    pub fn kind(&self) -> u16 {
        u16::from_ne_bytes([self.header[4], self.header[5]])
    }

    pub fn has_flag(&self, flag: u16) -> bool {
        u16::from_ne_bytes([self.header[6], self.header[7]]) & flag != 0
    }

    pub fn sequence(&self) -> &[u8] {
        &self.header[8..12]
    }

    pub fn is_dump(&self) -> bool {
        self.has_flag(NLM_F_DUMP)
    }

    /// `None` if it is not about devices.
    pub fn command(&self) -> Option<Command> {
        let command = Command(self.kind() & ((1 << Command::BITS) - 1));
        (self.kind() >> Command::BITS == NLDEV).then_some(command)
    }

    fn value(&self, wanted: Attribute) -> Result<Option<&'a [u8]>, Refusal> {
        let mut found = None;
        for attribute in NlasIterator::new(self.payload) {
            let attribute = attribute.or(Err(invalid("an attribute has a wrong length")))?;
            if attribute.kind() == wanted as u16 {
                let len = attribute.length().into();
                found = attribute.into_inner().get(4..len);
            }
        }
        Ok(found)
    }

    pub fn number(&self, wanted: Attribute) -> Result<Option<u32>, Refusal> {
        let bytes = self.value(wanted)?.map(<[u8; 4]>::try_from).transpose();
        let bytes = bytes.map_err(|_| invalid(format!("{wanted:?} does not have 4 bytes")))?;
        Ok(bytes.map(u32::from_ne_bytes))
    }

    pub fn needed_number(&self, wanted: Attribute) -> Result<u32, Refusal> {
        self.number(wanted)?.ok_or_else(|| missing(wanted))
    }

    pub fn needed_text(&self, wanted: Attribute) -> Result<&'a str, Refusal> {
        let value = self.value(wanted)?.ok_or_else(|| missing(wanted))?;
        let text = value.split(|byte| *byte == 0).next().unwrap_or_default();
        str::from_utf8(text).map_err(|_| invalid(format!("{wanted:?} is not UTF-8")))
    }
}

fn invalid(reason: impl Into<String>) -> Refusal {
    Refusal::new(Errno::INVAL, reason)
}

fn missing(attribute: Attribute) -> Refusal {
    invalid(format!("the request lacks {attribute:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(len: u32, payload: &[u8]) -> Vec<u8> {
        [&len.to_ne_bytes()[..], &[0; 12], payload].concat()
    }

    fn index_in(len: u16, value: &[u8]) -> Result<Option<u32>, Errno> {
        let kind = Attribute::DevIndex as u16;
        let payload = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
        let request = Request { header: &[0; HEADER_LEN], payload: &payload };
        request.number(Attribute::DevIndex).map_err(|refusal| refusal.errno)
    }

    #[test]
    fn a_message_with_a_wrong_length_ends_its_datagram() {
        for wrong in [0, 15, 37, u32::MAX] {
            let datagram = [message(17, &[0; 4]), message(wrong, &[]), message(16, &[])].concat();
            assert_eq!(Request::all_in(&datagram).count(), 1, "{wrong}");
        }
        assert_eq!(Request::all_in(&[message(17, &[0; 4]), message(16, &[])].concat()).count(), 2);
        assert_eq!(Request::all_in(&[16; 15]).count(), 0);
    }

    #[test]
    fn an_attribute_must_fit_its_message_and_its_type() {
        let seven = 7_u32.to_ne_bytes();
        assert_eq!(index_in(8, &seven), Ok(Some(7)));
        for wrong in [0, 3, 4, 7, 9, u16::MAX] {
            assert_eq!(index_in(wrong, &seven), Err(Errno::INVAL), "{wrong}");
        }
    }
}
