//! The checksum by which a change to a request's buffer is noticed.

use queue::{Address, Stretch};

/// What is read of a buffer that is not read in full.
pub(super) const ENDS: u64 = 256;

/// Of the first and the last bytes of each stretch, `reach` in all. `None` if they cannot be read.
pub(super) fn checksum(buffer: &[Stretch], reach: u64) -> Option<u32> {
    let (mut sum, _pages_stay) = (crc32fast::Hasher::new(), os::memory::Access::begin());
    for Stretch { bytes, .. } in buffer {
        let (Address(start), len) = (bytes.start(), bytes.size());
        let head = if len <= reach { len } else { reach / 2 };
        let tail = len.min(reach) - head;
        for (start, len) in [(start, head), (start + len - tail, tail)] {
            match len {
                0 => {}
                1..=ENDS => add_bytes::<{ ENDS as usize }>(&mut sum, start, len)?,
                // A signal handler may come here, on a small stack.
                _ => add_bytes::<2048>(&mut sum, start, len)?,
            }
        }
    }
    Some(sum.finalize())
}

fn add_bytes<const STEP: usize>(sum: &mut crc32fast::Hasher, start: u64, len: u64) -> Option<()> {
    let mut copy = [0; STEP];
    (0..len).step_by(STEP).try_for_each(|offset| {
        let part = &mut copy[..STEP.min((len - offset) as usize)];
        memory::read(Address(start + offset), part).ok().map(|()| sum.update(part))
    })
}
