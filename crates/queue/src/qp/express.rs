//! The commonest case in the fewest steps: a whole SEND with one buffer at each end, or a short WRITE.
//!
//! These calls can only succeed. On any doubt they change nothing, and the general way decides.
//! They return their completions, so the owner must have delivered all earlier ones.

use super::Receives;
use super::responder::Arrival;
use crate::{
    Access, Address, Completion, Cqe, ExpressRequest, Fault, Inbound, Key, LastPacket, Memory,
    Opcode, QueuePair, SendFlags, Sge, Side, Span, Status, limits,
};

impl QueuePair {
    /// Whether an RC QP in RTS would accept a request with one buffer.
    #[inline(always)]
    pub fn takes_express(&self, sge: Sge, flags: SendFlags) -> bool {
        sge.len <= limits::MAX_MESSAGE && self.sends.takes(sge, flags)
    }

    /// Posts a request that the QP takes, and whose buffer has just been read.
    #[inline(always)]
    pub fn post_express(&mut self, request: ExpressRequest, memory: &impl Memory) {
        self.sends.post_single(request, memory);
    }

    /// Has `copy` take the bytes of a request that is being posted from where they are.
    #[inline(always)]
    pub fn read_express(
        &self,
        sge: Sge,
        flags: SendFlags,
        memory: &impl Memory,
        copy: impl FnOnce(Address) -> Result<(), Fault>,
    ) -> Option<()> {
        if flags.contains(SendFlags::INLINE) {
            return memory
                .access(
                    Key::NULL,
                    Span::default(),
                    #[inline(always)]
                    || copy(Address(sge.iova)),
                )
                .ok();
        }
        memory.access_region(
            sge.key,
            #[inline(always)]
            |region| {
                copy(region.resolve(self.config.pd, Access::empty(), sge.iova, sge.len)?.start())
                    .ok()
            },
        )?
    }

    /// Like [`Self::finish_send`].
    #[inline(always)]
    pub fn finish_send_express(&mut self) -> Option<Cqe> {
        self.retire_send(Status::Success).flatten()
    }

    /// Like [`Self::post_receive`], for one buffer on a QP that is not flushing.
    #[inline(always)]
    pub fn post_receive_express(&mut self, wr_id: u64, sge: Sge) -> bool {
        let is_ready = self.state().receives();
        let (true, Receives::Own(queue)) = (is_ready, &mut self.receives) else { return false };
        queue.post(wr_id, &[sge]).is_ok()
    }

    /// Places a whole SEND that invalidates nothing in the next receive.
    #[inline(always)]
    pub fn receive_express(
        &mut self,
        payload: &impl Inbound,
        last_packet: LastPacket,
        memory: &impl Memory,
    ) -> Option<Cqe> {
        let is_ready = self.state().receives() && !self.claimed && self.arrival == Arrival::None;
        let (true, Receives::Own(queue)) = (is_ready, &mut self.receives) else { return None };
        let (wr_id, sge) = queue.next_if_single()?;
        let (pd, len) = (self.config.pd, payload.size());
        memory.access_region(
            sge.key,
            #[inline(always)]
            |region| {
                let to = region.resolve(pd, Access::LOCAL_WRITE, sge.iova, sge.len)?;
                payload.copy_to(0, to.part(0, len.into())?, memory).ok()
            },
        )??;
        queue.pass();
        self.receive_bytes = self.receive_bytes.wrapping_add(len.into());
        let bare = Completion::bare(wr_id, self.qpn, Status::Success, Opcode::Receive);
        let completion = Completion { len, imm_or_inv: last_packet.imm_or_inv, ..bare };
        Some(Cqe { completion, side: Side::Receive, solicited: last_packet.solicited, frees: 1 })
    }
}
