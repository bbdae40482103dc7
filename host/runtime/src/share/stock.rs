//! An amount that is lent out and given back. Unlike a semaphore's, its limit can change at any time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;

#[derive(Debug, Default)]
pub struct Stock {
    limit: AtomicU64,
    used: AtomicU64,
    freed: Notify,
}

/// Given back when it is dropped.
#[derive(Debug)]
pub struct Loan {
    stock: Arc<Stock>,
    amount: u64,
}

impl Stock {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.into(),
            ..Self::default()
        })
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    /// Loans that are out stay out.
    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, SeqCst);
        self.freed.notify_waiters();
    }

    /// Lends `amount` whatever the limit.
    pub fn force(self: &Arc<Self>, amount: u64) -> Loan {
        self.used.fetch_add(amount, SeqCst);
        Loan {
            stock: Arc::clone(self),
            amount,
        }
    }

    pub fn try_take(self: &Arc<Self>) -> Option<Loan> {
        self.try_lend(1)
    }

    pub fn try_lend(self: &Arc<Self>, amount: u64) -> Option<Loan> {
        self.try_add(amount).then(|| Loan {
            stock: Arc::clone(self),
            amount,
        })
    }

    /// Waits for one unit.
    pub async fn take(self: &Arc<Self>) -> Loan {
        if let Some(loan) = self.try_take() {
            return loan;
        }
        loop {
            let mut freed = std::pin::pin!(self.freed.notified());
            freed.as_mut().enable();
            match self.try_take() {
                Some(loan) => return loan,
                None => freed.await,
            }
        }
    }

    fn try_add(&self, amount: u64) -> bool {
        let within = |used: u64| {
            used.checked_add(amount)
                .filter(|total| *total <= self.limit())
        };
        self.used.try_update(SeqCst, SeqCst, within).is_ok()
    }
}

impl Loan {
    pub(crate) fn try_grow(&mut self, more: u64) -> bool {
        let has_grown = self.stock.try_add(more);
        self.amount += if has_grown { more } else { 0 };
        has_grown
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.stock.used.fetch_sub(self.amount, SeqCst);
        self.stock.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lowered_limit_holds_once_enough_has_come_back() {
        let stock = Stock::new(2);
        let first = stock.try_take().unwrap();
        let second = stock.try_take().unwrap();
        stock.set_limit(1);
        drop(first);
        assert!(stock.try_take().is_none());
        drop(second);
        assert!(stock.try_take().is_some());
    }
}
