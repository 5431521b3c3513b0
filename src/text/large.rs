//! Room for a text of many megabytes.

/// Below this, page faults cost too little to matter.
const LARGE: usize = 8 << 20;

/// An empty buffer with room for `size` bytes, if the memory is there.
///
/// Page faults took a third of the time of replaying a large file, so it asks for huge pages.
pub(crate) fn large_buffer(size: usize) -> Vec<u8> {
    let mut buffer = Vec::new();
    if size >= LARGE && buffer.try_reserve_exact(size).is_ok() {
        advise_huge_pages(&mut buffer);
    }
    buffer
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "`madvise` has no safe form, since other advice discards memory")]
fn advise_huge_pages(buffer: &mut Vec<u8>) {
    use rustix::mm::{Advice, madvise};

    // All of its pages, or the mapping would be split and could no longer grow in place.
    let before = buffer.as_ptr().addr() % rustix::param::page_size();
    let start = buffer.as_mut_ptr().wrapping_sub(before).cast();
    // SAFETY: the buffer has a part in each of these pages, and this advice changes no byte in them.
    _ = unsafe { madvise(start, before + buffer.capacity(), Advice::LinuxHugepage) };
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_: &mut Vec<u8>) {}
