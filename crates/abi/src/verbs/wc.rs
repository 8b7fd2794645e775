//! Writing a completion as `struct ibv_wc`: only the fields that mlx5 writes.

use device::UndefinedFields;
use queue::{Completion, ImmOrInv, Network, Opcode, Status};
use sys::*;

/// On RoCE, `wc.sl` tells the kind of packet that a datagram came in.
const PACKET_IPV6: u8 = 1;
const PACKET_IPV4: u8 = 2;

/// # Safety
/// `wc` is writable. It may be uninitialised.
#[inline(always)]
pub unsafe fn write(wc: *mut ibv_wc, completion: &Completion, undefined: UndefinedFields) {
    let Completion { wr_id, qpn, status, opcode, len, .. } = *completion;
    // SAFETY: the caller's promise. No field is read before it is written.
    unsafe {
        if undefined != UndefinedFields::Unwritten {
            wc.write(undefined_fields(completion, undefined));
        }
        ((*wc).wr_id, (*wc).status, (*wc).qp_num, (*wc).wc_flags) =
            (wr_id, status as u32, qpn.get(), 0);
        if status != Status::Success {
            (*wc).vendor_err = 0;
            return;
        }
        (*wc).opcode = opcode as u32;
        if !opcode.is_receive() {
            if matches!(opcode, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd) {
                (*wc).byte_len = len;
            }
            return;
        }
        match completion.imm_or_inv {
            ImmOrInv::None => {}
            ImmOrInv::Immediate(data) => ((*wc).wc_flags, (*wc).imm_data) = (IBV_WC_WITH_IMM, data),
            ImmOrInv::Invalidate(rkey) => {
                ((*wc).wc_flags, (*wc).imm_data) = (IBV_WC_WITH_INV, rkey)
            }
        }
        ((*wc).byte_len, (*wc).src_qp) = (len, 0);
        ((*wc).pkey_index, (*wc).slid, (*wc).sl, (*wc).dlid_path_bits) = (0, 0, 0, 0);
        let Some(origin) = completion.origin else { return };
        let (has_grh, slid, sl) = match origin.network {
            Network::Ipv4 => (true, 0, PACKET_IPV4),
            Network::Ipv6 => (true, 0, PACKET_IPV6),
            Network::Infiniband { lid, has_grh } => (has_grh, lid, 0),
        };
        (*wc).wc_flags |= if has_grh { IBV_WC_GRH } else { 0 };
        ((*wc).src_qp, (*wc).slid, (*wc).sl) = (origin.qpn.get(), slid, sl);
    }
}

#[cold]
fn undefined_fields(completion: &Completion, undefined: UndefinedFields) -> ibv_wc {
    if undefined == UndefinedFields::Filled {
        return ibv_wc {
            opcode: completion.opcode as u32,
            byte_len: completion.len,
            ..Default::default()
        };
    }
    // Programs test an opcode's top bit for a receive, so it is the wrong one.
    let byte = if completion.opcode.is_receive() { 0x5b } else { 0xdb };
    let (half, word) = (u16::from_ne_bytes([byte; 2]), u32::from_ne_bytes([byte; 4]));
    ibv_wc {
        opcode: word,
        byte_len: word,
        imm_data: word,
        src_qp: word,
        pkey_index: half,
        slid: half,
        sl: byte,
        dlid_path_bits: byte,
        ..Default::default()
    }
}
