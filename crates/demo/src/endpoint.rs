//! One end of an RC connection, behind a safe interface.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sys::*;

use crate::library::Verbs;

pub const BULK_BYTES: usize = 1 << 20;
const BULK_WORDS: usize = BULK_BYTES / 8;
const DEPTH: u32 = 16;
const PORT: u8 = 1;
const PATIENCE: Duration = Duration::from_secs(10);

/// What the other end needs to know.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub gid: [u8; 16],
    pub qpn: u32,
    pub memory: u64,
    pub rkey: u32,
}

pub enum Transfer {
    Write,
    Read,
}

/// The pointers are live objects of the library until `close`.
pub struct Endpoint {
    verbs: Verbs,
    context: *mut ibv_context,
    ops: ibv_context_ops,
    pd: *mut ibv_pd,
    mr: *mut ibv_mr,
    send_cq: *mut ibv_cq,
    recv_cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    /// The bulk buffer, then one word for messages. It is never freed, so never while registered.
    memory: &'static [AtomicU64],
    gid_index: u8,
    gid: [u8; 16],
    peer: Address,
    unfinished_sends: Cell<u32>,
}

impl Endpoint {
    pub fn open() -> Result<Self> {
        let verbs = Verbs::load()?;
        let context = open_first_device(&verbs)?;
        let memory: &[_] = Vec::leak((0..=BULK_WORDS).map(|_| AtomicU64::new(0)).collect());
        // SAFETY: the context is open.
        let ops = unsafe { (*context).ops };
        let entry = |index: u8| {
            let mut gid = [0; 16];
            // SAFETY: the context is open, and the GID is ours to write.
            let status = unsafe { (verbs.ibv_query_gid)(context, PORT, index.into(), &mut gid) };
            (status == 0).then_some((index, gid))
        };
        // Slot 0 is never empty, but packets need an address that the interface really has.
        let address = (1..=u8::MAX).map_while(entry).find(|(_, gid)| *gid != [0; 16]);
        let (gid_index, gid) = address.or_else(|| entry(0)).context("the device has no GID")?;

        // SAFETY: the context is open.
        let pd = made("ibv_alloc_pd", unsafe { (verbs.ibv_alloc_pd)(context) })?;
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        // SAFETY: the memory lives for ever, and atomics may change under us.
        let mr = made("ibv_reg_mr", unsafe {
            (verbs.ibv_reg_mr)(pd, memory.as_ptr().cast_mut().cast(), size_of_val(memory), access)
        })?;
        let create_cq = || {
            // SAFETY: the context is open.
            let cq =
                unsafe { (verbs.ibv_create_cq)(context, DEPTH as _, null_mut(), null_mut(), 0) };
            made("ibv_create_cq", cq)
        };
        let (send_cq, recv_cq) = (create_cq()?, create_cq()?);
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 8,
        };
        let mut init =
            ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
        // SAFETY: the PD and the CQs are live.
        let qp = made("ibv_create_qp", unsafe { (verbs.ibv_create_qp)(pd, &mut init) })?;
        let (peer, unfinished_sends) = Default::default();
        Ok(Self {
            verbs,
            context,
            ops,
            pd,
            mr,
            send_cq,
            recv_cq,
            qp,
            memory,
            gid_index,
            gid,
            peer,
            unfinished_sends,
        })
    }

    pub fn device_name(&self) -> String {
        // SAFETY: an open context keeps its device, whose name is a C string.
        let name =
            unsafe { CStr::from_ptr((self.verbs.ibv_get_device_name)((*self.context).device)) };
        name.to_string_lossy().into_owned()
    }

    pub fn address(&self) -> Address {
        // SAFETY: both objects are live.
        let (qpn, rkey) = unsafe { ((*self.qp).qp_num, (*self.mr).rkey) };
        Address { gid: self.gid, qpn, memory: self.sge(self.bulk()).addr, rkey }
    }

    pub fn bulk(&self) -> &[AtomicU64] {
        &self.memory[..BULK_WORDS]
    }

    pub fn connect(&mut self, peer: Address) -> Result<()> {
        self.peer = peer;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            sgid_index: self.gid_index,
            hop_limit: 64,
            ..Default::default()
        };
        let mut attr = ibv_qp_attr {
            port_num: PORT,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_1024,
            dest_qp_num: peer.qpn,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        for (state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ] {
            attr.qp_state = state;
            // SAFETY: the QP is live.
            let errno =
                unsafe { (self.verbs.ibv_modify_qp)(self.qp, &mut attr, IBV_QP_STATE | mask) };
            done("ibv_modify_qp", errno)?;
        }
        (0..DEPTH).try_for_each(|_| self.post_receive())
    }

    /// Sends a word. The peer must not have an earlier one still to read.
    pub fn send(&self, word: u64) -> Result<()> {
        if self.unfinished_sends.get() == DEPTH {
            self.wait_for_sends()?;
        }
        let sge =
            ibv_sge { addr: (&raw const word).expose_provenance() as u64, length: 8, lkey: 0 };
        self.post_send(IBV_WR_SEND, IBV_SEND_INLINE, sge)
    }

    pub fn receive(&self) -> Result<u64> {
        self.wait(self.recv_cq)?;
        let word = self.memory[BULK_WORDS].load(Ordering::Relaxed);
        self.post_receive()?;
        Ok(word)
    }

    /// Copies the bulk buffer to or from the peer's, and waits for that.
    pub fn transfer(&self, transfer: Transfer) -> Result<()> {
        let opcode = match transfer {
            Transfer::Write => IBV_WR_RDMA_WRITE,
            Transfer::Read => IBV_WR_RDMA_READ,
        };
        self.post_send(opcode, 0, self.sge(self.bulk()))?;
        self.wait_for_sends()
    }

    pub fn wait_for_sends(&self) -> Result<()> {
        (0..self.unfinished_sends.take()).try_for_each(|_| self.wait(self.send_cq))
    }

    pub fn close(self) -> Result<()> {
        let verbs = &self.verbs;
        // SAFETY: each object is live, is destroyed after its users, and is not used again.
        unsafe {
            done("ibv_destroy_qp", (verbs.ibv_destroy_qp)(self.qp))?;
            done("ibv_destroy_cq", (verbs.ibv_destroy_cq)(self.send_cq))?;
            done("ibv_destroy_cq", (verbs.ibv_destroy_cq)(self.recv_cq))?;
            done("ibv_dereg_mr", (verbs.ibv_dereg_mr)(self.mr))?;
            done("ibv_dealloc_pd", (verbs.ibv_dealloc_pd)(self.pd))?;
            ensure!((verbs.ibv_close_device)(self.context) == 0, "ibv_close_device failed");
        }
        Ok(())
    }

    fn sge(&self, words: &[AtomicU64]) -> ibv_sge {
        // SAFETY: the MR is live.
        let lkey = unsafe { (*self.mr).lkey };
        let addr = words.as_ptr().expose_provenance() as u64;
        ibv_sge { addr, length: size_of_val(words) as u32, lkey }
    }

    fn post_send(&self, opcode: u32, flags: u32, mut sge: ibv_sge) -> Result<()> {
        let rdma = ibv_send_wr_rdma { remote_addr: self.peer.memory, rkey: self.peer.rkey };
        let mut wr = ibv_send_wr {
            sg_list: &mut sge,
            num_sge: 1,
            opcode,
            send_flags: IBV_SEND_SIGNALED | flags,
            wr: ibv_send_wr_target { rdma },
            ..Default::default()
        };
        let post = self.ops.post_send.context("the device cannot send")?;
        self.unfinished_sends.update(|count| count + 1);
        // SAFETY: the QP is live, and the data is either registered or copied during the call.
        done("ibv_post_send", unsafe { post(self.qp, &mut wr, &mut null_mut()) })
    }

    fn post_receive(&self) -> Result<()> {
        let mut sge = self.sge(&self.memory[BULK_WORDS..]);
        let mut wr = ibv_recv_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() };
        let post = self.ops.post_recv.context("the device cannot receive")?;
        // SAFETY: the QP is live, and the buffer is registered.
        done("ibv_post_recv", unsafe { post(self.qp, &mut wr, &mut null_mut()) })
    }

    /// Polls for one successful completion.
    fn wait(&self, cq: *mut ibv_cq) -> Result<()> {
        /// Empty polls before we let the peer have the CPU, which may be the only one.
        const SPINS: u32 = 200;

        let poll = self.ops.poll_cq.context("the device cannot poll")?;
        let mut wc = ibv_wc::default();
        let mut start = None;
        loop {
            // SAFETY: the CQ is live, and there is room for one completion.
            match (0..SPINS).map(|_| unsafe { poll(cq, 1, &mut wc) }).find(|&count| count != 0) {
                Some(1) => break,
                Some(_) => bail!("ibv_poll_cq failed"),
                None => std::thread::yield_now(),
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < PATIENCE, "nothing completed for {PATIENCE:?}");
        }
        if wc.status != IBV_WC_SUCCESS {
            // SAFETY: the function returns a static C string for any value.
            let status = unsafe { CStr::from_ptr((self.verbs.ibv_wc_status_str)(wc.status)) };
            bail!("a request failed: {}", status.to_string_lossy());
        }
        Ok(())
    }
}

fn open_first_device(verbs: &Verbs) -> Result<*mut ibv_context> {
    // SAFETY: the count is optional.
    let list = made("ibv_get_device_list", unsafe { (verbs.ibv_get_device_list)(null_mut()) })?;
    // SAFETY: the list holds at least its terminating null.
    let device = unsafe { *list };
    ensure!(!device.is_null(), "there is no device");
    // SAFETY: the device is from the list, which is still live.
    let context = made("ibv_open_device", unsafe { (verbs.ibv_open_device)(device) });
    // SAFETY: an open device outlives its list, and we use no other.
    unsafe { (verbs.ibv_free_device_list)(list) };
    context
}

fn made<T>(call: &'static str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()).context(call) } else { Ok(object) }
}

fn done(call: &'static str, errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)).context(call) }
}
