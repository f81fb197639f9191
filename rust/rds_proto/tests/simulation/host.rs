// SPDX-License-Identifier: GPL-2.0

//! What the simulation asks of a host, whichever module it runs.

use crate::fabric::{Event, Fabric, LinkId, Time, MS, SECOND};
use crate::sockets::Sockets;
use std::cell::RefMut;

pub trait Host {
    fn handle(&mut self, fabric: &mut Fabric, event: Event);
    fn sockets(&self) -> RefMut<'_, Sockets>;
    /// The QP that is up, if one is.
    fn connection(&self) -> Option<LinkId>;
    /// Its posted receive buffers.
    fn posted(&self) -> usize;
    /// Whether its connection has a timer of its own set.
    fn has_timer(&self) -> bool {
        false
    }
}

/// When rds.ko connects: at once, and then after random waits that double.
#[derive(Default)]
pub struct Reconnect {
    back_off: Time,
    is_queued: bool,
}

impl Reconnect {
    pub fn queue(&mut self, fabric: &mut Fabric, host: usize) {
        if !self.is_queued {
            self.is_queued = true;
            let delay = fabric.rng.u64(..=self.back_off);
            self.back_off = (self.back_off * 2).clamp(MS, SECOND);
            fabric.after(delay, host, Event::Connect);
        }
    }

    pub fn has_run(&mut self) {
        self.is_queued = false;
    }

    pub fn succeeded(&mut self) {
        self.back_off = 0;
    }
}
