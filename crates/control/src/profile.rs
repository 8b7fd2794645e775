//! The kinds of cluster that devices can pass for.

use std::fmt;
use std::str::FromStr;

use queue::QpType;
use serde::{Deserialize, Serialize};

use crate::Limit;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceProfile {
    #[default]
    Roce,
    /// That NIC's names and limits, and two GIDs for each address.
    Mlx5,
    Infiniband,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    Infiniband,
    RoceV1,
    RoceV2,
}

impl DeviceProfile {
    const ALL: [Self; 3] = [Self::Roce, Self::Mlx5, Self::Infiniband];

    fn name(self) -> &'static str {
        ["roce", "mlx5", "infiniband"][self as usize]
    }

    /// Where the NIC that it stands for allows less than our own devices do.
    pub fn limit(self, limit: Limit) -> Option<u64> {
        match (self, limit) {
            (Self::Mlx5, Limit::Reads) => Some(16),
            (Self::Mlx5, Limit::SrqRequests) => Some(32_767),
            _ => None,
        }
    }

    /// What mlx5's largest WQE, of 1,024 bytes, has left beside its headers.
    pub fn most_inline(self, qp_type: QpType) -> Option<u32> {
        (self == Self::Mlx5).then_some(if qp_type == QpType::Ud { 956 } else { 828 })
    }

    /// How many indices a program sees for each slot of the GID table.
    pub fn indices_per_slot(self) -> usize {
        if self == Self::Mlx5 { 2 } else { 1 }
    }
}

impl fmt::Display for DeviceProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DeviceProfile {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::choose(text, &Self::ALL, Self::name)
    }
}
