//! Wasmtime's settings. The compiler's process must use the same as the one that runs the code.

use serde::{Deserialize, Serialize};
use wasmtime::{
    Config, Enabled, InstanceAllocationStrategy, PoolingAllocationConfig, WasmFeatures,
};

use super::{MOST_INSTANCES, MOST_MEMORIES, MOST_TABLE_ELEMENTS, MOST_TABLES};

/// How a guest's memory lies in the address space, which its code depends on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// A memory reserves all that it can address, so its code needs no bounds checks.
    Roomy,
    /// For a process whose address space is limited: a memory reserves little, and moves as it grows.
    Frugal,
}

impl Layout {
    pub(crate) fn config(self) -> Config {
        let mut config = restricted();
        if let Self::Frugal = self {
            config
                .memory_reservation(0)
                .memory_reservation_for_growth(16 << 20)
                .memory_guard_size(64 << 10);
        }
        config
    }
}

fn restricted() -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true);
    // No supported language needs these, and most of Wasmtime's advisories are about them.
    let unneeded =
        WasmFeatures::GC | WasmFeatures::THREADS | WasmFeatures::MEMORY64 | WasmFeatures::CM_ASYNC;
    config.wasm_features(unneeded, false);
    // Registering unwind tables is a large part of loading, and only native debuggers use them.
    config.native_unwind_info(false);
    config
}

pub(super) fn pooled(calls: u32) -> Config {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(calls)
        .total_stacks(calls)
        .max_memories_per_component(MOST_MEMORIES)
        .max_memories_per_module(MOST_MEMORIES)
        .total_memories(calls * MOST_MEMORIES)
        .max_tables_per_component(MOST_TABLES)
        .max_tables_per_module(MOST_TABLES)
        .total_tables(calls * MOST_TABLES)
        .table_elements(MOST_TABLE_ELEMENTS)
        .max_core_instances_per_component(MOST_INSTANCES)
        .total_core_instances(calls * MOST_INSTANCES);
    // Wiping the few pages that a call touched is cheaper than faulting them in again.
    pool.linear_memory_keep_resident(256 << 10)
        .table_keep_resident(16 << 10)
        .pagemap_scan(Enabled::Auto);
    let mut config = Layout::Roomy.config();
    config.allocation_strategy(InstanceAllocationStrategy::Pooling(pool));
    config
}
