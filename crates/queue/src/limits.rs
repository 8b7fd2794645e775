//! The limits that a device states. Where there was a choice they are those of common NICs.

pub const MAX_WR: u32 = 32_768;
pub const MAX_SGE: u32 = 30;
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 30;
/// READs and atomics in flight on one QP, in either direction. It is mlx5's limit, because
/// perftest gives its own QP the limit that its peer states.
pub const STATED_RD_ATOMIC: u8 = 16;
/// What a QP accepts all the same, since that is what rxe states.
pub const MAX_RD_ATOMIC: u8 = 128;
/// The number of a device's only port.
pub const PORT: u8 = 1;
