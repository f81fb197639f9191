// SPDX-License-Identifier: GPL-2.0

//! Whom a connection wakes: the tasks that wait on its socket, its worker and its tick.

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Msecs;
use kernel_ext::job::Trigger;
use socket::{Handle, Socket};

struct Jobs {
    worker: Arc<Trigger>,
    tick: Arc<Trigger>,
}

#[derive(Default)]
pub(crate) struct Waiters {
    /// It holds the module, so it stays after `close` until all data has been delivered.
    socket: Option<Handle>,
    /// The error of a connection that has failed before `accept` gave it a socket.
    early_error: Option<Error>,
    /// From the start of the handshake until teardown.
    jobs: Option<Jobs>,
    /// If the socket is TCP's, the job that works on that side.
    tcp_worker: Option<Arc<Trigger>>,
}

impl Waiters {
    pub(crate) fn attach_socket(&mut self, socket: &Socket) {
        if let Some(error) = self.early_error.take() {
            socket.set_error(error);
        }
        self.socket = Some(socket.handle());
    }

    pub(crate) fn attach_tcp(&mut self, socket: Handle, worker: Arc<Trigger>) {
        self.socket = Some(socket);
        self.tcp_worker = Some(worker);
    }

    /// There is none before `accept`, and may be none after `close`.
    pub(crate) fn socket(&self) -> Option<&Handle> {
        self.socket.as_ref()
    }

    pub(crate) fn release_socket(&mut self) {
        self.socket = None;
    }

    pub(crate) fn attach_jobs(&mut self, worker: Arc<Trigger>, tick: Arc<Trigger>) {
        self.jobs = Some(Jobs { worker, tick });
    }

    pub(crate) fn release_jobs(&mut self) {
        self.jobs = None;
        self.wake_tcp_worker();
    }

    pub(crate) fn has_jobs(&self) -> bool {
        self.jobs.is_some()
    }

    pub(crate) fn wake_tcp_worker(&self) {
        if let Some(worker) = &self.tcp_worker {
            worker.schedule_now();
        }
    }

    #[inline]
    pub(crate) fn wake(&self, events: u32) {
        if let Some(socket) = &self.socket {
            socket.wake(events);
        }
    }

    pub(crate) fn wake_all(&self) {
        if let Some(socket) = &self.socket {
            socket.wake_all();
        }
    }

    pub(crate) fn signal_urgent(&self) {
        if let Some(socket) = &self.socket {
            socket.signal_urgent();
        }
    }

    pub(crate) fn set_error(&mut self, error: Error) {
        match &self.socket {
            Some(socket) => socket.set_error(error),
            None => self.early_error = Some(error),
        }
    }

    pub(crate) fn wake_worker(&self) {
        if let Some(jobs) = &self.jobs {
            jobs.worker.schedule_now();
        }
    }

    /// Returns whether there is a tick to schedule.
    pub(crate) fn schedule_tick(&self, delay: Msecs) -> bool {
        if let Some(jobs) = &self.jobs {
            jobs.tick.schedule_after(delay);
        }
        self.jobs.is_some()
    }
}
