//! The limits that a fault can tighten.

use crate::records::Kind;

macro_rules! limits {
    ($($variant:ident $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Limit { $($variant),+ }

        impl Limit {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// As in `struct ibv_device_attr`, where that has it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }
    };
}

limits! {
    Memlock "memlock",
    MrSize "max_mr_size",
    Pds "max_pd",
    Mrs "max_mr",
    Mws "max_mw",
    Cqs "max_cq",
    Qps "max_qp",
    Srqs "max_srq",
    Ahs "max_ah",
    CqEntries "max_cqe",
    QpRequests "max_qp_wr",
    Sges "max_sge",
    Inline "max_inline_data",
    Reads "max_qp_rd_atom",
    SrqRequests "max_srq_wr",
    SrqSges "max_srq_sge",
}

impl Limit {
    /// Whether it bounds a sum over the process's objects, and not the size of each.
    pub fn is_a_supply(self) -> bool {
        use Limit::*;
        matches!(self, Memlock | Pds | Mrs | Mws | Cqs | Qps | Srqs | Ahs)
    }

    /// The limit on how many objects there are of a kind.
    pub fn on(kind: Kind) -> Option<Self> {
        Some(match kind {
            Kind::Pd => Self::Pds,
            Kind::Mr => Self::Mrs,
            Kind::Mw => Self::Mws,
            Kind::Cq => Self::Cqs,
            Kind::Qp => Self::Qps,
            Kind::Srq => Self::Srqs,
            Kind::Ah => Self::Ahs,
            _ => return None,
        })
    }
}
