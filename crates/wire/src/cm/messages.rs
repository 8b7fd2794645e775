//! The nine messages. Fields that mean nothing on RoCE, such as LIDs and the alternate path, and
//! private data that librdmacm never shows, are left out.

use super::codec::{Codec, Layout};
use super::{
    CommId, IpHeader, LookupStatus, PrivateData, RejectReason, ServiceId, Subject, TimeCode,
};
use crate::packet::DEFAULT_PKEY;
use crate::{Gid, Mtu, Psn, Qpn};

/// A RoCE port has no LID, which a request shows with this value.
const PERMISSIVE_LID: u64 = 0xffff;

/// What the two ends call the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub sender: CommId,
    pub receiver: CommId,
}

impl Ids {
    pub fn reversed(self) -> Self {
        Self { sender: self.receiver, receiver: self.sender }
    }
}

impl Layout for Ids {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.field(32, &mut self.sender);
        codec.field(32, &mut self.receiver);
    }
}

/// What a REQ or a REP says of its sender's QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub qpn: Qpn,
    /// How many READs and atomics the sender serves at once.
    pub responder_resources: u8,
    /// How many it issues at once.
    pub initiator_depth: u8,
    /// For the receiver's QP. It has three bits.
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    pub srq: bool,
    pub ece: Ece,
}

/// Enhanced connection establishment: options that only a vendor's devices understand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// It has 24 bits. Zero means that there are no options.
    pub vendor: u32,
    /// They travel in the MAD's header, as its attribute modifier.
    pub options: u32,
}

/// The way between two ports, as seen from `source`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub source: Gid,
    pub destination: Gid,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The ACK timeout of a QP that uses the path.
    pub ack_timeout: TimeCode,
}

impl Layout for Path {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.filler(16, PERMISSIVE_LID);
        codec.filler(16, PERMISSIVE_LID);
        codec.bytes(&mut self.source.0);
        codec.bytes(&mut self.destination.0);
        codec.field(20, &mut self.flow_label);
        codec.skip(12); // Reserved, and the rate.
        codec.field(8, &mut self.traffic_class);
        codec.field(8, &mut self.hop_limit);
        codec.skip(8); // The service level, and "subnet local".
        codec.field(5, &mut self.ack_timeout);
        codec.skip(3);
    }
}

/// Request for a connection (§12.6.5).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Req {
    pub sender: CommId,
    pub service: ServiceId,
    pub guid: u64,
    pub offer: Offer,
    /// The first PSN that the sender expects to receive.
    pub psn: Psn,
    /// [`Self::RC`], or a transport that we do not connect.
    pub transport: u8,
    /// For both QPs. It has three bits.
    pub retry_count: u8,
    /// How long the receiver may take to answer a CM message.
    pub receiver_response_time: TimeCode,
    /// How long the sender may.
    pub sender_response_time: TimeCode,
    /// How often either end repeats a CM message. It has four bits.
    pub max_cm_retries: u8,
    pub mtu: Mtu,
    pub path: Path,
    pub ip_header: PrivateData<{ IpHeader::LEN }>,
    pub private_data: PrivateData<56>,
}

impl Req {
    pub const RC: u8 = 0;
}

impl Layout for Req {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.field(32, &mut self.sender);
        codec.skip(8);
        codec.field(24, &mut self.offer.ece.vendor);
        codec.field(64, &mut self.service);
        codec.field(64, &mut self.guid);
        codec.skip(64); // Reserved, and a Q_Key.
        codec.field(24, &mut self.offer.qpn);
        codec.field(8, &mut self.offer.responder_resources);
        codec.skip(24);
        codec.field(8, &mut self.offer.initiator_depth);
        codec.skip(24);
        codec.field(5, &mut self.receiver_response_time);
        codec.field(2, &mut self.transport);
        codec.field(1, &mut self.offer.flow_control);
        codec.field(24, &mut self.psn);
        codec.field(5, &mut self.sender_response_time);
        codec.field(3, &mut self.retry_count);
        codec.filler(16, DEFAULT_PKEY.into());
        codec.field(4, &mut self.mtu);
        codec.skip(1);
        codec.field(3, &mut self.offer.rnr_retry_count);
        codec.field(4, &mut self.max_cm_retries);
        codec.field(1, &mut self.offer.srq);
        codec.skip(3); // The extended transport, which only qualifies transport 3.
        self.path.fields(codec);
        codec.skip(44 * 8); // The alternate path.
        codec.bytes(&mut self.ip_header.0);
        codec.bytes(&mut self.private_data.0);
    }
}

/// Message receipt acknowledgement: "I have it, wait longer" (§12.6.6).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mra {
    pub ids: Ids,
    pub subject: Subject,
    pub service_time: TimeCode,
}

impl Layout for Mra {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.field(2, &mut self.subject);
        codec.skip(6);
        codec.field(5, &mut self.service_time);
        codec.skip(3 + 222 * 8);
    }
}

/// Reject (§12.6.7).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rej {
    pub ids: Ids,
    pub subject: Subject,
    pub reason: RejectReason,
    /// How many bytes of `info` count.
    pub info_len: u8,
    /// For [`RejectReason::TIMEOUT`] the sender's GUID, by which its peer finds the connection.
    pub info: PrivateData<72>,
    pub private_data: PrivateData<148>,
}

impl Layout for Rej {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.field(2, &mut self.subject);
        codec.skip(6);
        codec.field(7, &mut self.info_len);
        codec.skip(1);
        codec.field(16, &mut self.reason);
        codec.bytes(&mut self.info.0);
        codec.bytes(&mut self.private_data.0);
    }
}

/// Reply to a request (§12.6.8).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rep {
    pub ids: Ids,
    pub guid: u64,
    pub offer: Offer,
    /// The first PSN that the sender expects to receive.
    pub psn: Psn,
    /// How long the sender's device may take to acknowledge a packet.
    pub ack_delay: TimeCode,
    pub private_data: PrivateData<196>,
}

impl Layout for Rep {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.skip(32); // A Q_Key.
        let [_, mut high, mut middle, mut low] = self.offer.ece.vendor.to_be_bytes();
        codec.field(24, &mut self.offer.qpn);
        codec.field(8, &mut high);
        codec.skip(24);
        codec.field(8, &mut middle);
        codec.field(24, &mut self.psn);
        codec.field(8, &mut low);
        self.offer.ece.vendor = u32::from_be_bytes([0, high, middle, low]);
        codec.field(8, &mut self.offer.responder_resources);
        codec.field(8, &mut self.offer.initiator_depth);
        codec.field(5, &mut self.ack_delay);
        codec.skip(2); // Whether the alternate path is accepted.
        codec.field(1, &mut self.offer.flow_control);
        codec.field(3, &mut self.offer.rnr_retry_count);
        codec.field(1, &mut self.offer.srq);
        codec.skip(4);
        codec.field(64, &mut self.guid);
        codec.bytes(&mut self.private_data.0);
    }
}

/// Ready to use (§12.6.9).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rtu {
    pub ids: Ids,
}

impl Layout for Rtu {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.skip(224 * 8);
    }
}

/// Request to disconnect (§12.6.10).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dreq {
    pub ids: Ids,
    pub receiver_qpn: Qpn,
}

impl Layout for Dreq {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.field(24, &mut self.receiver_qpn);
        codec.skip(8 + 220 * 8);
    }
}

/// Reply to a request to disconnect (§12.6.11).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drep {
    pub ids: Ids,
}

impl Layout for Drep {
    fn fields(&mut self, codec: &mut impl Codec) {
        self.ids.fields(codec);
        codec.skip(224 * 8);
    }
}

/// Request to look up the UD QP of a service (§12.11.1).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SidrReq {
    pub sender: CommId,
    pub service: ServiceId,
    pub ip_header: PrivateData<{ IpHeader::LEN }>,
    pub private_data: PrivateData<180>,
}

impl Layout for SidrReq {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.field(32, &mut self.sender);
        codec.filler(16, DEFAULT_PKEY.into());
        codec.skip(16);
        codec.field(64, &mut self.service);
        codec.bytes(&mut self.ip_header.0);
        codec.bytes(&mut self.private_data.0);
    }
}

/// The result of a look-up (§12.11.2).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SidrRep {
    pub receiver: CommId,
    pub status: LookupStatus,
    pub qpn: Qpn,
    pub service: ServiceId,
    pub qkey: u32,
    pub private_data: PrivateData<136>,
}

impl Layout for SidrRep {
    fn fields(&mut self, codec: &mut impl Codec) {
        codec.field(32, &mut self.receiver);
        codec.field(8, &mut self.status);
        codec.skip(24);
        codec.field(24, &mut self.qpn);
        codec.skip(8);
        codec.field(64, &mut self.service);
        codec.field(32, &mut self.qkey);
        codec.skip(72 * 8); // Where a redirection would point.
        codec.bytes(&mut self.private_data.0);
    }
}
