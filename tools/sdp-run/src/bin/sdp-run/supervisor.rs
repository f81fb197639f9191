// SPDX-License-Identifier: GPL-2.0

//! Does for a filtered task what the library does for other programs.
//!
//! As a rule it takes a copy of the socket, sets the ULP, and lets the call go on. Whatever fails
//! here, the call still goes on, and the connection stays on TCP.

use crate::ffi::Listener;
use crate::filter::Call;
use crate::hello::Hello;
use crate::task::Task;
use libc::{c_int, seccomp_notif};
use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sdp_run::log::Log;
use sdp_run::marker::Marker;
use sdp_run::settings::Settings;
use std::collections::HashSet;
use std::fmt::Arguments;
use std::os::fd::AsFd;

const MAX_DENIED: usize = 4096;

/// Whether every task under the filter has ended.
pub fn is_deserted(listener: &Listener) -> bool {
    let mut entry = [PollFd::new(listener, PollFlags::empty())];
    let _ = event::poll(&mut entry, Some(&Timespec::default()));
    entry[0].revents().contains(PollFlags::HUP)
}

pub struct Supervisor {
    pub listener: Listener,
    settings: Settings,
    log: Log,
    keeper: c_int,
    /// An inner `sdp-run` has started, so each task goes by the rules in its own environment.
    nested: bool,
    /// Some task uses io_uring, and so may connect or listen unseen.
    has_rings: bool,
    /// Tasks that we may not trace. Yama would log each further attempt.
    denied: HashSet<u64>,
}

impl Supervisor {
    pub fn new(settings: Settings, keeper: c_int, listener: Listener) -> Self {
        Self {
            listener,
            log: Log::open(&settings),
            settings,
            keeper,
            nested: false,
            has_rings: false,
            denied: HashSet::new(),
        }
    }

    /// Frees the caller that a killed supervisor left waiting, and assumes what it may have learnt.
    pub fn succeed_the_dead(&mut self) {
        self.listener.answer(self.listener.last_received().id, None);
        self.nested = true;
        self.has_rings = true;
    }

    pub fn serve(&mut self) {
        loop {
            match self.listener.receive() {
                Ok(notice) => {
                    let result = self.attend(&notice);
                    self.listener.answer(notice.id, result);
                }
                Err(_) if is_deserted(&self.listener) => return,
                // The caller was interrupted first.
                Err(_) => {}
            }
        }
    }

    /// We keep no pipe of the program's open, so each line borrows its standard error.
    fn say(&self, task: &Task, accessible: bool, text: Arguments<'_>) {
        // In other programs, the library logs.
        if let (true, Some(pid)) = (task.bypasses_library(), task.pid()) {
            let stderr = accessible.then(|| task.descriptor(libc::STDERR_FILENO));
            let stderr = stderr.flatten();
            self.log
                .say_for(pid, stderr.as_ref().map(AsFd::as_fd), text);
        }
    }

    fn may_access(&mut self, task: &Task) -> bool {
        let known =
            !self.denied.is_empty() && task.serial().is_some_and(|it| self.denied.contains(&it));
        if known || task.is_accessible() {
            return !known;
        }
        if self.denied.len() == MAX_DENIED {
            self.denied.clear();
        }
        self.denied.extend(task.serial());
        if self.log.is_on() {
            let text = "the supervisor may not trace this process, and cannot see its connections";
            self.say(task, false, format_args!("{text}"));
        }
        false
    }

    fn greet(&mut self, hello: Hello, task: Option<Task>) -> c_int {
        self.nested |= hello == Hello::Nested;
        // The caller is about to admit us.
        self.denied.clear();
        if task.is_some_and(|it| it.shares_our_pids()) {
            self.keeper
        } else {
            0
        }
    }

    /// Makes the socket in the caller's place, for one whose connect or listen we could not act on.
    fn make_socket(&self, notice: &seccomp_notif, task: &Task, marker: Marker) -> Option<c_int> {
        let [family, kind, protocol, ..] = notice.data.args.map(|it| it as c_int);
        if ![0, libc::IPPROTO_TCP].contains(&protocol) || !task.makes_sockets_like_ours() {
            return None;
        }
        let family = AddressFamily::from_raw(family as u16);
        let flags = SocketFlags::from_bits_retain((kind & libc::SOCK_NONBLOCK) as u32);
        let socket = net::socket_with(family, SocketType::STREAM, flags, None).ok()?;
        if !marker.created(socket.as_fd()) {
            return None;
        }
        let close_on_exec = kind & libc::SOCK_CLOEXEC != 0;
        self.listener.give(notice.id, socket, close_on_exec).ok()
    }

    /// Returns the call's result, or `None` for the kernel to carry it out. By then our copy of the
    /// socket is closed, or it could outlast the program's.
    fn attend(&mut self, notice: &seccomp_notif) -> Option<c_int> {
        let call = Call::of(&notice.data)?;
        let arguments = notice.data.args;
        let fd = arguments[0] as c_int;
        let task = Task::open(notice.pid).filter(|_| self.listener.is_waiting(notice.id));
        if let (Call::Listen, Some(hello)) = (call, Hello::from_descriptor(fd)) {
            return Some(self.greet(hello, task));
        }
        let task = task?;
        self.has_rings |= call == Call::NewRing;
        let accessible = self.may_access(&task);
        if !accessible && call != Call::Socket {
            return None;
        }
        // The log stays ours: we may have more rights than a task that names a file.
        let inner = if self.nested {
            Some(task.settings()?)
        } else {
            None
        };
        let say = |text: Arguments<'_>| self.say(&task, true, text);
        let marker = Marker {
            settings: inner.as_ref().unwrap_or(&self.settings),
            log: self.log.is_on().then_some(&say),
        };
        match call {
            Call::Socket if accessible && !self.has_rings => {}
            Call::Socket => return self.make_socket(notice, &task, marker),
            Call::Connect(index) => marker.connecting(task.descriptor(fd)?.as_fd(), || {
                task.address(arguments[index], arguments[index + 1] as u32)
            }),
            Call::ConnectByMessage => marker.connecting(task.descriptor(fd)?.as_fd(), || {
                task.address_in_message(arguments[1])
            }),
            Call::Listen => marker.listening(task.descriptor(fd)?.as_fd()),
            Call::Adopt => marker.quiet().adopted(task.descriptor(fd)?.as_fd()),
            Call::NewRing => {
                for descriptor in task.descriptors() {
                    marker.quiet().adopted(descriptor.as_fd());
                }
            }
        }
        None
    }
}
