//! An id's QP and SRQ, and the CQs that are made for them.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;

use device::cm::{ManagedQp, Refusal};
use device::{Error, Kind, Result};
use queue::{Attributes, Mask, QpState};
use sys::*;
use wire::{Gid, Qpn};

use super::devices::made;
use super::id::CmId;
use crate::edge::{Output, call, input};
use crate::verbs::cq::{
    ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::verbs::object;
use crate::verbs::qp::qp_attr_of;
use crate::verbs::qp::{self, ibv_destroy_qp};
use crate::verbs::qp_create::{self, Extension};
use crate::verbs::srq::{ibv_create_srq, ibv_destroy_srq};

/// A QP that is live for as long as this exists.
struct LiveQp(*mut ibv_qp);

impl ManagedQp for LiveQp {
    fn number(&self) -> Qpn {
        // SAFETY: it is live.
        Qpn::new(unsafe { (*self.0).qp_num })
    }

    fn has_srq(&self) -> bool {
        // SAFETY: it is live.
        !unsafe { (*self.0).srq }.is_null()
    }

    fn modify(&self, mask: Mask, attributes: &Attributes) -> Result<()> {
        // SAFETY: it is live.
        unsafe { qp::modify(self.0, mask, attributes) }
    }

    fn attach(&self, group: Gid) -> Result<()> {
        // SAFETY: it is live.
        unsafe { object::get(self.0) }?.attach(group)
    }

    fn detach(&self, group: Gid) -> Result<()> {
        // SAFETY: it is live.
        unsafe { object::get(self.0) }?.detach(group)
    }
}

/// The fields for a CQ that the id owns, and for its completion channel.
struct OwnCq<'a> {
    id: &'a CmId,
    cq: &'a Cell<*mut ibv_cq>,
    channel: &'a Cell<*mut ibv_comp_channel>,
}

impl OwnCq<'_> {
    /// The application's CQ if it gave one, or else a new one for `depth` requests.
    fn choose(&self, given: *mut ibv_cq, depth: u32) -> Result<*mut ibv_cq> {
        match (given.is_null(), self.cq.get().is_null()) {
            (false, false) if given != self.cq.get() => {
                Err(Refusal::AlreadyHas("another CQ").into())
            }
            (false, _) => Ok(given),
            (true, false) => Ok(self.cq.get()),
            (true, true) => device::for_library(|| {
                let (context, entries) =
                    (self.id.verbs().get(), depth.max(1).try_into().unwrap_or(c_int::MAX));
                // SAFETY: the id's context is open.
                self.channel.set(made(unsafe { ibv_create_comp_channel(context) })?);
                // The helpers of rdma_verbs.h expect the id as the CQ's context.
                let cookie = self.id.as_ptr().cast();
                // SAFETY: as above, and the channel was just made.
                self.cq.set(made(unsafe {
                    ibv_create_cq(context, entries, cookie, self.channel.get(), 0)
                })?);
                Ok(self.cq.get())
            }),
        }
    }

    /// A CQ that another QP has come to use stays, and is then the application's.
    fn destroy(&self) {
        let (cq, channel) = (self.cq.replace(null_mut()), self.channel.replace(null_mut()));
        // SAFETY: the id owned both, and no longer refers to them.
        unsafe {
            if (cq.is_null() || ibv_destroy_cq(cq) == 0) && !channel.is_null() {
                ibv_destroy_comp_channel(channel);
            }
        }
    }
}

impl CmId {
    pub fn with_qp<T>(&self, action: impl FnOnce(Option<&dyn ManagedQp>) -> T) -> T {
        let qp = LiveQp(self.qp().get());
        action((!qp.0.is_null()).then_some(&qp))
    }

    /// Writes the CQs that it made and the real capacities back to `init`.
    ///
    /// # Safety
    /// `pd` and the objects in `init` are null or live.
    pub unsafe fn create_qp(&self, pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.create_extended_qp(Extension::in_pd(pd), init) }
    }

    /// # Safety
    /// As for [`Self::create_qp`].
    unsafe fn create_extended_qp(
        &self,
        mut extension: Extension,
        init: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        if !self.qp().get().is_null() {
            return Err(Refusal::AlreadyHas("a QP").into());
        }
        // SAFETY: the caller's promise.
        extension.pd = unsafe { self.choose_pd(extension.pd) }?;
        let [send, receive] = self.own_cqs();
        let build = || {
            let mut attr = ibv_qp_init_attr {
                send_cq: send.choose(init.send_cq, init.cap.max_send_wr)?,
                recv_cq: receive.choose(init.recv_cq, init.cap.max_recv_wr)?,
                srq: if init.srq.is_null() { self.srq().get() } else { init.srq },
                ..*init
            };
            // SAFETY: the caller's promise.
            self.qp().set(unsafe { qp_create::create(&mut attr, extension) }?);
            self.inner.prepare_qp(&LiveQp(self.qp().get())).map(|()| attr)
        };
        *init = build().inspect_err(|_| self.destroy_qp())?;
        self.pd().set(extension.pd);
        Ok(())
    }

    pub fn destroy_qp(&self) {
        let qp = self.qp().replace(null_mut());
        if !qp.is_null() {
            // SAFETY: the id owned it, and no longer refers to it.
            unsafe { ibv_destroy_qp(qp) };
        }
        self.own_cqs().iter().for_each(OwnCq::destroy);
    }

    /// # Safety
    /// `pd` is null or live.
    unsafe fn create_srq(&self, pd: *mut ibv_pd, init: &mut ibv_srq_init_attr) -> Result<()> {
        if !self.srq().get().is_null() {
            return Err(Refusal::AlreadyHas("an SRQ").into());
        }
        // SAFETY: the caller's promise.
        let pd = unsafe { self.choose_pd(pd) }?;
        // SAFETY: the PD is live.
        self.srq().set(made(unsafe { ibv_create_srq(pd, init) })?);
        self.pd().set(pd);
        Ok(())
    }

    pub fn destroy_srq(&self) {
        let srq = self.srq().replace(null_mut());
        if !srq.is_null() {
            // SAFETY: the id owned it, and no longer refers to it.
            unsafe { ibv_destroy_srq(srq) };
        }
    }

    /// # Safety
    /// `given` is null or live.
    unsafe fn choose_pd(&self, given: *mut ibv_pd) -> Result<*mut ibv_pd> {
        let context = self.verbs().get();
        // SAFETY: the caller's promise.
        match unsafe { given.as_ref() } {
            _ if context.is_null() => Err(Refusal::Unbound.into()),
            None => Ok(self.pd().get()),
            Some(pd) if pd.context == context => Ok(given),
            Some(_) => Err(Error::OtherContext(Kind::Pd)),
        }
    }

    fn own_cqs(&self) -> [OwnCq<'_>; 2] {
        [
            OwnCq { id: self, cq: self.send_cq(), channel: self.send_cq_channel() },
            OwnCq { id: self, cq: self.recv_cq(), channel: self.recv_cq_channel() },
        ]
    }
}

/// # Safety
/// `pointer` is null, or valid and used by nobody else for as long as the result is.
unsafe fn in_out<'a, T>(pointer: *mut T, name: &'static str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or(Error::Null(name))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_create_qp", || unsafe {
        CmId::get(id)?.create_qp(pd, in_out(init, "qp_init_attr")?)
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: see the module's comment. The extended struct begins with the plain one's fields.
    call("rdma_create_qp_ex", || unsafe {
        let id = CmId::get(id)?;
        id.create_extended_qp(Extension::read(init)?, &mut *init.cast())?;
        (*init).pd = id.pd().get();
        (*init).comp_mask |= IBV_QP_INIT_ATTR_PD;
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: see the module's comment.
    let _ = call("rdma_destroy_qp", || unsafe { CmId::get(id) }.map(CmId::destroy_qp));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: see the module's comment.
    call("rdma_create_srq", || unsafe { CmId::get(id)?.create_srq(pd, in_out(init, "attr")?) })
        .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_srq_init_attr_ex,
) -> c_int {
    call("rdma_create_srq_ex", || {
        // SAFETY: see the module's comment.
        let (id, &ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. }) =
            unsafe { (CmId::get(id)?, input(init, "attr")?) };
        let has = |bit| comp_mask & bit != 0;
        if !has(IBV_SRQ_INIT_ATTR_TYPE) {
            return Err(Error::invalid("comp_mask, without IBV_SRQ_INIT_ATTR_TYPE,", comp_mask));
        }
        if has(!(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD)) || srq_type != IBV_SRQT_BASIC {
            return Err(Error::Unsupported("an extended SRQ"));
        }
        let pd = if has(IBV_SRQ_INIT_ATTR_PD) { pd } else { null_mut() };
        // SAFETY: see the module's comment. The extended struct begins with the plain one's fields.
        unsafe {
            id.create_srq(pd, &mut *init.cast())?;
            (*init).pd = id.pd().get();
            (*init).comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        }
        Ok(())
    })
    .minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: see the module's comment.
    let _ = call("rdma_destroy_srq", || unsafe { CmId::get(id) }.map(CmId::destroy_srq));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    call("rdma_init_qp_attr", || {
        // SAFETY: see the module's comment.
        let (id, attr_out, mask_out) = unsafe {
            (CmId::get(id)?, Output::new(attr, "qp_attr")?, Output::new(mask, "qp_attr_mask")?)
        };
        // SAFETY: it is not null, and this is the one field that the caller must set.
        let code = unsafe { (*attr).qp_state };
        let state = QpState::ALL.get(code as usize).ok_or(Error::invalid("qp_state", code))?;
        let (mask, attributes) = id.inner.qp_attributes(*state)?;
        attr_out.set(qp_attr_of(&attributes));
        mask_out.set(mask.bits() as c_int);
        Ok(())
    })
    .minus_one()
}
