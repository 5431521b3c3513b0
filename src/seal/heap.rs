//! Keeps the allocator from giving a busy seal's buffers back to the kernel.

use std::{hint::black_box, sync::Once};

/// glibc then keeps twice as much, which covers the largest window.
const BLOCK: usize = 16 << 20;

/// A seal's buffers fill and empty many times a second. glibc would return them each time, and the
/// page faults cost a third of a tunnel's speed. It raises that threshold when a large block is
/// freed (see `M_MMAP_THRESHOLD` in mallopt(3)). This one is never touched, so it takes no memory.
pub(super) fn keep_freed_buffers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut block = Vec::<u8>::new();
        _ = block.try_reserve_exact(BLOCK);
        black_box(block);
    });
}
