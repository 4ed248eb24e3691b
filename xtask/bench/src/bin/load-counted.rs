//! `load` with an allocator that counts, and so is too slow to be timed.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() -> anyhow::Result<()> {
    bench::load::main(|| {
        let stats = ALLOCATOR.stats();
        Some(stats.allocations + stats.reallocations)
    })
}
