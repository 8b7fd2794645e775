//! Buffers that the library allocates, and the calls that register them.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};

use device::{Error, Mr, Pd, Result};
use sys::*;

use super::memory;
use crate::edge::{Output, call, call_on, input};

/// What `struct ibv_buf` stands for.
pub struct Buffer {
    start: *mut u8,
    layout: Layout,
}

impl Buffer {
    fn check_holds(&self, addr: *mut c_void, len: usize) -> Result<()> {
        let (offset, size) = (addr.addr().wrapping_sub(self.start.addr()), self.layout.size());
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= size);
        is_inside.then_some(()).ok_or(Error::OutsideBuffer { len: len as u64, size: size as u64 })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_buf(pd: *mut ibv_pd, size: usize, buf: *mut *mut Buffer) -> *mut u8 {
    // SAFETY: see the module's comment. The layout is not empty.
    unsafe {
        call_on("ibv_alloc_buf", pd, |_| {
            let (buf, layout) = (
                Output::new(buf, "buf")?,
                Layout::from_size_align(size, rustix::param::page_size()),
            );
            let layout = layout.ok().filter(|_| size > 0).ok_or(Error::invalid("size", size))?;
            let start = alloc::alloc_zeroed(layout);
            if start.is_null() {
                return Err(queue::Error::OutOfMemory.into());
            }
            buf.set(Box::into_raw(Box::new(Buffer { start, layout })));
            Ok(start)
        })
    }
    .pointer()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_buf(buf: *mut Buffer) {
    // SAFETY: `ibv_alloc_buf` made both allocations, and the caller gives them up.
    let _ = call("ibv_free_buf", || unsafe {
        input(buf, "buf")?;
        let Buffer { start, layout } = *Box::from_raw(buf);
        alloc::dealloc(start, layout);
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buf: *mut c_void,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF;
    // SAFETY: the same contract.
    unsafe {
        ibv_reg_mr_ex(
            pd,
            &ibv_mr_init_attr { length, access, comp_mask, addr, buf, ..Default::default() },
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *const ibv_mr_init_attr) -> *mut ibv_mr {
    // SAFETY: see the module's comment. The caller's struct may end before `buf`, unless its
    // mask names that.
    unsafe {
        let (addr, length) =
            if attr.is_null() { Default::default() } else { ((*attr).addr, (*attr).length) };
        memory::create("ibv_reg_mr", pd, addr, length, |pd: &Pd| {
            input(attr.cast::<u8>(), "mr_init_attr")?;
            let mask = (*attr).comp_mask;
            if mask & !(IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF) != IBV_REG_MR_MASK_ADDR {
                return Err(Error::Unsupported(
                    "a region without an address, or with a DMA handle,",
                ));
            }
            if mask & IBV_REG_MR_MASK_BUF != 0 {
                input((*attr).buf.cast::<Buffer>(), "buf")?.check_holds(addr, length)?;
            }
            let iova =
                if mask & IBV_REG_MR_MASK_IOVA != 0 { (*attr).iova } else { addr.addr() as u64 };
            let extent = device::Extent { memory: memory::span(addr, length), iova };
            Mr::new(pd, extent, memory::access((*attr).access as u32)?)
        })
    }
}
