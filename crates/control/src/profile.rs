//! The kinds of cluster that devices can pass for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceProfile {
    #[default]
    Roce,
    /// That NIC's names, and two GIDs for each address.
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
