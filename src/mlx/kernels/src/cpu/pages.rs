//! Memory for weights, on huge pages where the system has them.
//!
//! A decode step reads every weight once, so each small page costs it a walk of the page tables.
//! Many matrices are smaller than one huge page, so they lie side by side in shared mappings.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{io, slice};

use memmap2::{MmapMut, MmapRaw, UncheckedAdvice};

use super::panel::CACHE_LINE;

const HUGE_PAGE: usize = 2 << 20;
/// Of the ordinary pages of any system.
const LARGEST_PAGE: usize = 64 << 10;

/// Pages that are never touched take no memory, so the unused end of a mapping costs nothing.
const MAPPING_BYTES: usize = 32 * HUGE_PAGE;

/// The mapping that is being filled, and how many of its bytes are taken.
static OPEN: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

/// Bytes that start on a cache line. A mapping is freed with the last of those that share it.
pub struct PagedBytes {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl PagedBytes {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let (mapping, start) = match (open.0.upgrade(), open.1) {
            (Some(mapping), taken) if len <= mapping.len() - taken => (mapping, taken),
            _ => (Arc::new(map(len.max(MAPPING_BYTES).next_multiple_of(HUGE_PAGE))?), 0),
        };
        *open = (Arc::downgrade(&mapping), (start + len).next_multiple_of(CACHE_LINE));
        Ok(Self { mapping, start, len })
    }
}

fn map(bytes: usize) -> io::Result<MmapRaw> {
    let mapping = MmapMut::map_anon(bytes)?;
    // This is only a hint, which some Linux kernels refuse.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping.into())
}

impl Drop for PagedBytes {
    /// Gives back the pages that are its alone, since another model may keep the mapping.
    fn drop(&mut self) {
        let address = self.mapping.as_ptr().addr();
        let first = (address + self.start).next_multiple_of(LARGEST_PAGE) - address;
        let bytes = (self.start + self.len).saturating_sub(first) / LARGEST_PAGE * LARGEST_PAGE;
        if bytes > 0 {
            // SAFETY: these pages lie wholly in `self`, and nothing reads them again.
            _ = unsafe {
                self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, first, bytes)
            };
        }
    }
}

impl Deref for PagedBytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes lie in the mapping, which `self` keeps, and `zeroed` gives
        // them out once.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for PagedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed alone.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.start), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_come_zeroed_and_aligned_and_outlive_their_neighbours() {
        let lens = [1, 0, 65, 3 << 20, 100, MAPPING_BYTES + 1, 7, 4096, 63];
        let mut kept = vec![];
        for (mark, len) in (1..).zip(lens) {
            let mut bytes = PagedBytes::zeroed(len).unwrap();
            assert!(*bytes == vec![0; len]);
            assert_eq!(bytes.as_ptr().align_offset(CACHE_LINE), 0);
            bytes.fill(mark);
            kept.extend((mark % 3 != 1).then_some((mark, len, bytes)));
        }
        for (mark, len, bytes) in kept {
            assert!(*bytes == vec![mark; len]);
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn dropped_bytes_give_their_pages_back_though_the_mapping_stays() {
        let mut bytes = PagedBytes::zeroed(4 * LARGEST_PAGE).unwrap();
        bytes.fill(1);
        let (mapping, middle) = (bytes.mapping.clone(), bytes.start + 2 * LARGEST_PAGE);
        drop(bytes);
        // SAFETY: the byte lies in the mapping, and is given to nobody else.
        let byte = unsafe { mapping.as_ptr().add(middle).read_volatile() };
        // A page that Linux has taken back reads as zeros.
        assert_eq!(byte, 0);
    }
}
