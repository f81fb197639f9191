// SPDX-License-Identifier: GPL-2.0

//! Every interleaving of the parties that share the credit word.

use crate::atomic::Word;
use crate::credits::Credits;
use crate::credits::Purpose::{Bare, Data};
use crate::testing::credits_in;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread::{self, JoinHandle};
use std::sync::Arc;

/// No stronger than [`Word`] promises.
struct LoomWord(AtomicU64);

impl Word for LoomWord {
    fn load(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn store(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn load_acquire(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    fn store_release(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    fn swap(&self, value: u64) -> u64 {
        self.0.swap(value, Ordering::SeqCst)
    }

    fn read_barrier() {
        loom::sync::atomic::fence(Ordering::Acquire);
    }

    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        let result = self
            .0
            .compare_exchange(old, new, Ordering::SeqCst, Ordering::Relaxed);
        result.map(drop)
    }
}

type Shared = Arc<Credits<LoomWord>>;

fn shared(send: u16, granted: u16) -> Shared {
    Arc::new(credits_in(
        LoomWord(AtomicU64::new(0)),
        Some(send),
        Some(granted),
    ))
}

fn spawn<T: 'static>(credits: &Shared, work: fn(&Credits<LoomWord>) -> T) -> JoinHandle<T> {
    let credits = credits.clone();
    thread::spawn(move || work(&credits))
}

#[test]
fn two_senders_never_share_a_credit_or_take_the_last() {
    loom::model(|| {
        let credits = shared(2, 4);
        let other = spawn(&credits, |credits| credits.spend(Data));
        let ours = credits.spend(Data);
        assert_ne!(ours.is_some(), other.join().unwrap().is_some());
        assert_eq!(credits.balance().send(), 1);
    });
}

#[test]
fn the_last_credit_never_goes_without_a_grant() {
    loom::model(|| {
        let credits = shared(2, 0);
        credits.posted(3);
        let data = spawn(&credits, |credits| credits.spend(Data));
        let refill = spawn(&credits, |credits| credits.posted(2));
        let bare = credits.spend(Bare);
        let data = data.join().unwrap();
        refill.join().unwrap();
        let balance = credits.balance();
        assert_eq!(balance.send() == 0, data.is_some() && bare.is_some());
        if balance.send() == 0 {
            assert_eq!((data, bare), (Some(3), Some(2)));
        }
        assert_eq!(
            balance.granted(),
            u16::from(data.unwrap_or(0) + bare.unwrap_or(0))
        );
        assert_eq!(balance.granted() + balance.ungranted(), 5);
    });
}

#[test]
fn sending_receiving_and_refilling_lose_no_update() {
    loom::model(|| {
        let credits = shared(1, 2);
        let poller = spawn(&credits, |credits| credits.received(5));
        let refill = spawn(&credits, |credits| credits.posted(300));
        let grants: Vec<_> = [Data, Bare]
            .into_iter()
            .filter_map(|p| credits.spend(p))
            .collect();
        assert_eq!(poller.join().unwrap(), Ok(()));
        refill.join().unwrap();
        let told: u16 = grants.iter().map(|&grant| u16::from(grant)).sum();
        let balance = credits.balance();
        assert_eq!(usize::from(balance.send()), 6 - grants.len());
        assert_eq!(
            (balance.granted(), balance.ungranted()),
            (1 + told, 300 - told)
        );
    });
}

/// `received` decides on a relaxed load, which must not show the word from before the grant.
#[test]
fn the_answer_to_a_grant_is_never_an_overrun() {
    loom::model(|| {
        let credits = shared(4, 0);
        credits.posted(1);
        let refill = spawn(&credits, |credits| credits.posted(1));
        let grant = credits.spend(Bare).unwrap();
        let poller = spawn(&credits, |credits| credits.received(0));
        assert_eq!(poller.join().unwrap(), Ok(()));
        refill.join().unwrap();
        assert_eq!(credits.balance().granted(), u16::from(grant) - 1);
    });
}
