//! The link between processes on one host: rings, direct copies and wake-ups.
