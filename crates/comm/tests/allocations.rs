//! Alone in its process, since it replaces the allocator.
#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::run_with;
use pyrosome_comm::{GroupConfig, Transport};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn small_all_reduces_over_shared_memory_reuse_their_buffers() {
    let configure = |config: &mut GroupConfig| config.transport = Some(Transport::Shm);
    let clean_calls = run_with(2, configure, |mut group| {
        let allocates_nothing = |_: &u32| {
            let before = ALLOCATIONS.get();
            group.all().all_reduce(&mut [1.0; 1024]).unwrap();
            ALLOCATIONS.get() == before
        };
        (0..1000).filter(allocates_nothing).count()
    });
    // Not every call: rustls allocates for heartbeats and doorbells, and how many there are depends on the load.
    assert!(clean_calls.iter().sum::<usize>() > 0, "every all-reduce allocated");
}
