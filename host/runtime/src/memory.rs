//! One budget for all the memories and tables of a call. Wasmtime's own limits each one alone.

use std::time::Duration;

use nodeferry_base::size::spell_size;
use wasmtime::ResourceLimiter;

use crate::error::{ErrorKind, Failure};
use crate::limits::MEMORY_QUOTA;
use crate::limits::{MOST_INSTANCES, MOST_MEMORIES, MOST_TABLES};
use crate::share::{Loan, Share};

const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct MemoryBudget {
    limit: u64,
    used: u64,
    /// The call's part of its tenant's memory, and the whole of that.
    loan: Option<(Loan, u64)>,
}

impl MemoryBudget {
    pub(crate) fn new(limit: u64, share: Option<&Share>) -> Self {
        Self {
            limit,
            used: 0,
            loan: share.map(|share| (share.memory.force(0), share.memory.limit())),
        }
    }

    /// Stops the call. A mere refusal would end in the guest's own abort, which says nothing.
    fn spend(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        self.used = self.used.saturating_add(bytes as u64);
        if self.used > self.limit {
            let limit = spell_size(self.limit);
            let message = format!(
                "needed more than its memory limit of {limit}, and was stopped (see `limits.memory`)"
            );
            return Err(ErrorKind::OverLimit.because(message).into());
        }
        let Some((loan, quota)) = &mut self.loan else {
            return Ok(true);
        };
        if loan.try_grow(bytes as u64) {
            return Ok(true);
        }
        let detail = format!(
            "the calls that are running need more than {} together",
            spell_size(*quota)
        );
        Err(Failure::over_quota(
            MEMORY_QUOTA,
            detail,
            (self.used <= *quota).then_some(RETRY_AFTER),
        )
        .into())
    }
}

impl ResourceLimiter for MemoryBudget {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.spend(desired.saturating_sub(current))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.spend(
            desired
                .saturating_sub(current)
                .saturating_mul(size_of::<usize>()),
        )
    }

    fn instances(&self) -> usize {
        MOST_INSTANCES as usize
    }

    fn tables(&self) -> usize {
        MOST_TABLES as usize
    }

    fn memories(&self) -> usize {
        MOST_MEMORIES as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memories_and_tables_share_one_budget() {
        let mut budget = MemoryBudget::new(1000, None);
        assert!(budget.memory_growing(0, 400, None).unwrap());
        assert!(budget.memory_growing(0, 400, None).unwrap());
        assert!(budget.table_growing(0, 100, None).is_err());
    }
}
