//! Noticing that the program names a ptracer of its own, which the core library must not replace.

use crate::next::{Arguments, Next};

const PR_SET_PTRACER: u32 = 0x5961_6d61;

unsafe extern "C" {
    safe fn softverbs_note_ptracer(ptracer: usize);
}

wrappers! {
    control, None => prctl;
}

/// # Safety
/// As for `prctl`.
unsafe fn control(next: &Next, arguments @ [option, ptracer, ..]: Arguments) -> usize {
    if option as u32 == PR_SET_PTRACER {
        softverbs_note_ptracer(ptracer);
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}
