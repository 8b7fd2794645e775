//! A QP's type, state and settings.

use std::fmt;

use wire::{Gid, Mtu, Psn, Qpn};

use crate::{Access, Error, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Rc,
    Uc,
    Ud,
    /// XRC's two halves of RC. Each request names one of the SRQs that the target serves.
    XrcSend,
    XrcRecv,
}

impl QpType {
    #[inline]
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    #[inline]
    pub fn is_xrc(self) -> bool {
        matches!(self, Self::XrcSend | Self::XrcRecv)
    }
}

/// The values are those of `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum QpState {
    #[default]
    Reset = 0,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Err];

    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// Whether requests that have begun go on. In SQD no other begins.
    #[inline]
    pub fn sends(self) -> bool {
        matches!(self, Self::Rts | Self::Sqd)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase().replace("XRC", "XRC_"))
    }
}

bitflags::bitflags! {
    /// The values are those of `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<_> =
            self.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect();
        let unknown = self.difference(Self::all());
        if !unknown.is_empty() {
            names.push(format!("{unknown:#x}"));
        }
        f.write_str(&names.join(" | "))
    }
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send_wr: u32,
    pub recv_wr: u32,
    pub send_sge: u32,
    pub recv_sge: u32,
    pub inline: u32,
}

/// A way to a port, as the application gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    pub port: u8,
    /// The destination's, on InfiniBand.
    pub lid: u16,
    pub is_global: bool,
    pub destination: Gid,
    pub source_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub service_level: u8,
}

/// An address vector that its device has resolved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub vector: AddressVector,
    pub source: Gid,
    pub source_interface: u32,
    /// The interface that has the destination address, if that is on this host.
    pub interface: Option<u32>,
}

/// Each field belongs to one bit of [`Mask`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub state: QpState,
    pub current_state: QpState,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub vector: AddressVector,
    pub mtu: Mtu,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub destination: Qpn,
    pub notify_drained: bool,
    /// Only reported: the QP is in SQD, and a request is still under way.
    pub draining: bool,
}

impl Attributes {
    pub fn retries_rnr_for_ever(&self) -> bool {
        self.rnr_retry == 7
    }

    /// These attributes with the fields that `mask` names taken from `change`.
    pub(crate) fn with(mut self, mask: Mask, change: &Self) -> Result<Self, Error> {
        macro_rules! take {
            ($($bit:ident $field:ident $(as $name:literal in $min:expr, $max:expr)?;)*) => {$(
                if mask.contains(Mask::$bit) {
                    $(Error::check_range($name, change.$field, $min, $max)?;)?
                    self.$field = change.$field;
                }
            )*};
        }

        take! {
            STATE state;
            ACCESS_FLAGS access;
            PKEY_INDEX pkey_index as "pkey_index" in 0, 0;
            PORT port as "port_num" in limits::PORT, limits::PORT;
            QKEY qkey;
            AV vector;
            PATH_MTU mtu;
            TIMEOUT timeout as "timeout" in 0, 31;
            RETRY_CNT retry_count as "retry_cnt" in 0, 7;
            RNR_RETRY rnr_retry as "rnr_retry" in 0, 7;
            RQ_PSN rq_psn;
            SQ_PSN sq_psn;
            MAX_QP_RD_ATOMIC max_rd_atomic;
            MAX_DEST_RD_ATOMIC max_dest_rd_atomic;
            MIN_RNR_TIMER min_rnr_timer as "min_rnr_timer" in 0, 31;
            DEST_QPN destination;
            EN_SQD_ASYNC_NOTIFY notify_drained;
        }
        Error::check_limit("max_rd_atomic", self.max_rd_atomic, 0, limits::MAX_RD_ATOMIC)?;
        Error::check_limit(
            "max_dest_rd_atomic",
            self.max_dest_rd_atomic,
            0,
            limits::MAX_RD_ATOMIC,
        )?;
        Ok(self)
    }
}
