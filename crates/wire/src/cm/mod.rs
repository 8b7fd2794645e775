//! The connection manager's messages (IBTA volume 1, chapter 12), with IP addressing (annex A11).

mod codec;
mod messages;
mod service;
mod values;

use serde::{Deserialize, Serialize};

use self::codec::{Codec, Layout, Reader, Writer};
pub use self::messages::*;
pub use self::service::{IpHeader, PortSpace, ServiceId};
pub use self::values::{CommId, LookupStatus, PrivateData, RejectReason, Subject, TimeCode};
use crate::packet::{self, Body, Carrier, ImmOrInv};
use crate::{Gid, Psn, Qpn};

/// Every management datagram has this length.
pub const MAD_LEN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("a CM message has {0} bytes instead of {MAD_LEN}")]
    Length(usize),
    #[error("a CM message has {value:#x} as its {field}")]
    Field { field: &'static str, value: u64 },
}

/// A management datagram of the CM class.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<u8>", try_from = "Vec<u8>")]
pub struct Mad {
    /// Chosen for a request, and repeated in all that answers it.
    pub transaction: u64,
    pub message: Message,
}

macro_rules! messages {
    ($($attribute:literal $name:ident,)+) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)+
        }

        impl Message {
            fn blank(attribute: u16) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$name($name::default())),)+
                    _ => None,
                }
            }

            fn attribute(&self) -> u16 {
                match self {
                    $(Self::$name(_) => $attribute,)+
                }
            }
        }

        impl Layout for Message {
            fn fields(&mut self, codec: &mut impl Codec) {
                match self {
                    $(Self::$name(message) => message.fields(codec),)+
                }
            }
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })+
    };
}

messages! {
    0x10 Req,
    0x11 Mra,
    0x12 Rej,
    0x13 Rep,
    0x14 Rtu,
    0x15 Dreq,
    0x16 Drep,
    0x17 SidrReq,
    0x18 SidrRep,
}

#[derive(Default)]
struct Header {
    transaction: u64,
    attribute: u16,
    modifier: u32,
}

impl Layout for Header {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.required("base version", 8, 1);
        codec.required("management class", 8, 7);
        codec.required("class version", 8, 2);
        codec.required("method", 8, 3);
        codec.skip(32);
        codec.field(64, &mut self.transaction);
        codec.field(16, &mut self.attribute);
        codec.skip(16);
        codec.field(32, &mut self.modifier);
    }
}

impl Message {
    fn offer_mut(&mut self) -> Option<&mut Offer> {
        match self {
            Self::Req(Req { offer, .. }) | Self::Rep(Rep { offer, .. }) => Some(offer),
            _ => None,
        }
    }
}

impl Mad {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let mut reader =
            Reader::new(bytes.try_into().map_err(|_| ParseError::Length(bytes.len()))?);
        let Header { transaction, attribute, modifier } = reader.read(Header::default())?;
        let unknown = ParseError::Field { field: "attribute", value: attribute.into() };
        let mut message = reader.read(Message::blank(attribute).ok_or(unknown)?)?;
        if let Some(offer) = message.offer_mut() {
            offer.ece.options = modifier;
        }
        Ok(Self { transaction, message })
    }

    pub fn encode(&self) -> [u8; MAD_LEN] {
        let (mut writer, mut message) = (Writer::new(), self.message.clone());
        let modifier = message.offer_mut().map_or(0, |offer| offer.ece.options);
        Header { transaction: self.transaction, attribute: message.attribute(), modifier }
            .fields(&mut writer);
        message.fields(&mut writer);
        writer.finish()
    }
}

impl From<Mad> for Vec<u8> {
    fn from(mad: Mad) -> Self {
        mad.encode().into()
    }
}

impl TryFrom<Vec<u8>> for Mad {
    type Error = ParseError;

    fn try_from(bytes: Vec<u8>) -> Result<Self, ParseError> {
        Self::parse(&bytes)
    }
}

/// A CM message on its way from one address to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Datagram {
    pub source: Gid,
    pub destination: Gid,
    /// The index of the interface on this host to which link-local addresses belong.
    pub scope: u32,
    pub mad: Mad,
}

/// Which side of a connection sent the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    Active,
    Passive,
}

/// One end of a connection, named after the request that began it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EndKey {
    pub role: Role,
    pub requester: Gid,
    pub request: CommId,
}

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// The end that chose this id.
    Id(CommId),
    /// The passive end, whose id the sender has not learnt. For a request it may not exist yet.
    Passive(EndKey),
}

/// Why a request gets no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// Nobody listens on the port.
    NoService,
    /// Somebody does, but does not take this request.
    Declined,
    /// Its path ends at a GID other than that of the address which it asks for.
    WrongGid,
}

impl Datagram {
    /// Every CM message goes from and to this QP, with this key.
    pub const QPN: Qpn = Qpn::new(1);
    pub const QKEY: u32 = 0x8001_0000;

    pub fn to_packet(&self, psn: Psn, carrier: &Carrier) -> Vec<u8> {
        let body = Body::Datagram { qkey: Self::QKEY, source: Self::QPN, end: ImmOrInv::None };
        packet::Header::new(Self::QPN, psn, body).to_packet(&self.mad.encode(), carrier)
    }

    pub fn addressee(&self) -> Addressee {
        let passive = |request| {
            Addressee::Passive(EndKey { role: Role::Passive, requester: self.source, request })
        };
        match &self.mad.message {
            Message::Req(Req { sender, .. }) | Message::SidrReq(SidrReq { sender, .. }) => {
                passive(*sender)
            }
            Message::Rej(rej) if rej.ids.receiver == CommId::UNKNOWN => passive(rej.ids.sender),
            Message::Mra(Mra { ids, .. })
            | Message::Rej(Rej { ids, .. })
            | Message::Rep(Rep { ids, .. })
            | Message::Rtu(Rtu { ids })
            | Message::Dreq(Dreq { ids, .. })
            | Message::Drep(Drep { ids }) => Addressee::Id(ids.receiver),
            Message::SidrRep(reply) => Addressee::Id(reply.receiver),
        }
    }

    /// The service that a request asks for, and its IP header if that is valid.
    pub fn request(&self) -> Option<(ServiceId, Option<IpHeader>)> {
        match &self.mad.message {
            Message::Req(req) => Some((req.service, IpHeader::parse(&req.ip_header))),
            Message::SidrReq(req) => Some((req.service, IpHeader::parse(&req.ip_header))),
            _ => None,
        }
    }

    pub fn answer(&self, message: impl Into<Message>) -> Self {
        let mad = Mad { transaction: self.mad.transaction, message: message.into() };
        Self { source: self.destination, destination: self.source, scope: self.scope, mad }
    }

    /// The answer when there is no connection for this message. Most messages get none.
    pub fn deny(&self, denial: Denial) -> Option<Self> {
        let (reason, status) = match denial {
            Denial::NoService => (RejectReason::INVALID_SERVICE, LookupStatus::UNSUPPORTED),
            Denial::Declined => (RejectReason::CONSUMER, LookupStatus::REJECTED),
            Denial::WrongGid => (RejectReason::INVALID_GID, LookupStatus::REJECTED),
        };
        Some(match &self.mad.message {
            Message::Req(req) => {
                let ids = Ids { sender: CommId::UNKNOWN, receiver: req.sender };
                self.answer(Rej { ids, subject: Subject::Req, reason, ..Rej::default() })
            }
            Message::SidrReq(SidrReq { sender, service, .. }) => self.answer(SidrRep {
                receiver: *sender,
                status,
                service: *service,
                ..SidrRep::default()
            }),
            Message::Dreq(dreq) => self.answer(Drep { ids: dreq.ids.reversed() }),
            _ => return None,
        })
    }
}
