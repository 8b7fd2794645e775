//! Creating queue pairs.

use device::{Error, Qp, QpSetup, Result};
use queue::QpType;
use sys::*;

use super::builders::WholeQp;
use super::object;
use super::qp::{cap_of, capacity_of};
use crate::edge::{call, call_on, input};

/// What `ibv_qp_init_attr_ex` adds.
#[derive(Clone, Copy, Default)]
pub struct Extension {
    pub pd: *mut ibv_pd,
    xrcd: *mut ibv_xrcd,
    operations: Option<u64>,
}

impl Extension {
    pub fn in_pd(pd: *mut ibv_pd) -> Self {
        Self { pd, ..Self::default() }
    }

    /// # Safety
    /// `init` is null or valid. An older caller's struct ends before fields that it does not name.
    pub unsafe fn read(init: *const ibv_qp_init_attr_ex) -> Result<Self> {
        const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        // SAFETY: the caller's promise.
        unsafe {
            input(init.cast::<u8>(), "qp_init_attr")?;
            let has = |bit| (*init).comp_mask & bit != 0;
            if has(!KNOWN) || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*init).create_flags != 0 {
                return Err(Error::Unsupported("one of the extended attributes"));
            }
            Ok(Self {
                pd: if has(IBV_QP_INIT_ATTR_PD) { (*init).pd } else { Default::default() },
                xrcd: if has(IBV_QP_INIT_ATTR_XRCD) { (*init).xrcd } else { Default::default() },
                operations: has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags),
            })
        }
    }
}

fn to_qp_type(code: u32) -> Result<QpType> {
    match code {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UC => Ok(QpType::Uc),
        IBV_QPT_UD => Ok(QpType::Ud),
        IBV_QPT_XRC_SEND => Ok(QpType::XrcSend),
        IBV_QPT_XRC_RECV => Ok(QpType::XrcRecv),
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => Err(Error::Unsupported("this type of QP")),
        _ => Err(Error::invalid("qp_type", code)),
    }
}

/// Writes the real capacities back.
///
/// # Safety
/// As for `ibv_create_qp_ex`.
pub unsafe fn create(init: *mut ibv_qp_init_attr, extension: Extension) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let asked = *unsafe { input(init, "qp_init_attr") }?;
    let (qp_type, mut whole) = (to_qp_type(asked.qp_type)?, WholeQp::default());
    extension.operations.map(|operations| whole.extend(qp_type, operations)).transpose()?;
    // An XRC QP lacks some of its queues, and what is given for those is not looked at.
    let (is_target, receives) = (qp_type == QpType::XrcRecv, !qp_type.is_xrc());
    let public = &mut whole.public.qp_base;
    (public.qp_context, public.qp_type) = (asked.qp_context, asked.qp_type);
    if !is_target {
        (public.pd, public.send_cq) = (extension.pd, asked.send_cq);
    }
    if receives {
        (public.recv_cq, public.srq) = (asked.recv_cq, asked.srq);
    }
    // SAFETY: the caller's promise, and the context of a live object is open.
    unsafe {
        public.context = match is_target {
            true => object::with_context(extension.xrcd)?.1,
            false => object::with_context(extension.pd)?.1,
        };
        let public = *public;
        object::create(public.context, |_, cookie| {
            let setup = || {
                Ok::<_, Error>(QpSetup {
                    qp_type,
                    capacity: capacity_of(asked.cap),
                    signal_all: asked.sq_sig_all != 0,
                    send_cq: object::get(public.send_cq)?,
                    recv_cq: receives.then(|| object::get(public.recv_cq)).transpose()?,
                    srq: object::optional(public.srq)?,
                    cookie,
                })
            };
            let qp = match is_target {
                true => Qp::target(object::get(extension.xrcd)?, cookie)?,
                false => Qp::new(object::get(public.pd)?, setup()?)?,
            };
            (*init).cap = cap_of(qp.config().capacity);
            whole.public.qp_base =
                ibv_qp { handle: qp.qpn().get(), qp_num: qp.qpn().get(), ..public };
            Ok((whole, qp))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: see the module's comment.
    unsafe { call_on("ibv_create_qp", pd, |_| create(init, Extension::in_pd(pd))) }.pointer()
}

pub unsafe extern "C" fn create_extended(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: see the module's comment. The extended struct begins with the plain one's fields.
    call("ibv_create_qp_ex", || unsafe { create(init.cast(), Extension::read(init)?) }).pointer()
}
