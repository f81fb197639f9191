// SPDX-License-Identifier: GPL-2.0

//! What the simulation asks of either module.

use super::device::QueuePair;
use super::sockets::Sockets;

/// What a transport may touch.
pub struct Context<'a> {
    pub sockets: &'a mut Sockets,
    pub queue_pair: &'a mut QueuePair,
    /// Receive buffers cannot be allocated.
    pub starved: bool,
    pub seen: &'a mut Seen,
}

/// How often the runs reached the cases that they are meant to.
#[derive(Debug, Default)]
pub struct Seen {
    pub frames: u64,
    pub packs: u64,
    pub fills: u64,
    pub throttled: u64,
    pub largest_window: usize,
    pub connections: u64,
    pub races: u64,
    pub replaced: u64,
    pub stalls: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tick {
    Fine,
    Probe,
    Stalled,
}

/// One connection attempt, and then the connection.
pub trait Transport {
    fn request(&mut self, cx: &mut Context, after_rejection: bool) -> Vec<u8>;
    fn accept(&mut self, cx: &mut Context, request: &[u8]) -> Vec<u8>;
    /// The initiator has a `reply`.
    fn establish(&mut self, cx: &mut Context, reply: Option<&[u8]>);
    fn transmit(&mut self, cx: &mut Context);
    fn poll_sends(&mut self, cx: &mut Context);
    fn poll_receives(&mut self, cx: &mut Context, budget: usize);
    /// Memory can be had again.
    fn recover(&mut self, cx: &mut Context);
    fn tick(&mut self, cx: &mut Context) -> Tick;
    fn probe_answered(&mut self) {}
}
