// SPDX-License-Identifier: GPL-2.0

//! The daemon that holds a filter's listener for as long as any task is under the filter.
//!
//! Once nobody holds the listener, each filtered call fails with ENOSYS. So the daemon is two
//! processes, both deaf to every signal that can be blocked. The keeper only forks the supervisor,
//! again if that is killed, and the supervisor works on if the keeper is killed.

use crate::ffi::{self, Fork, Listener};
use crate::supervisor::{self, Supervisor};
use anyhow::{Context, Result};
use libc::c_int;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{self, WaitOptions};
use sdp_run::settings::Settings;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

/// The argument with which `sdp-run` is the daemon. Its standard input is the launcher's socket.
pub const SUPERVISE: &str = "--supervise";
const RESTART_PAUSE: Duration = Duration::from_millis(50);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// A keeper that waits for its listener, and ends if this is dropped first.
pub struct Keeper {
    pub pid: c_int,
    socket: UnixStream,
}

pub fn start() -> io::Result<Keeper> {
    let (mut socket, theirs) = UnixStream::pair()?;
    let mut child = Command::new(env::current_exe()?)
        .arg(SUPERVISE)
        .env_remove("LD_PRELOAD")
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    // It forks and exits, so the program has no child to wait for. This fails if SIGCHLD is ignored.
    let _ = child.wait();
    let mut pid = [0; size_of::<c_int>()];
    socket.read_exact(&mut pid)?;
    let pid = c_int::from_ne_bytes(pid);
    Ok(Keeper { pid, socket })
}

impl Keeper {
    pub fn hand_over(self, listener: OwnedFd) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); CONTROL_BYTES];
        let passed = [listener.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        let byte = [IoSlice::new(&[0])];
        net::sendmsg(&self.socket, &byte, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }
}

fn await_listener(pid: c_int) -> Result<Listener> {
    let launcher = rustix::stdio::stdin();
    net::send(launcher, &pid.to_ne_bytes(), SendFlags::NOSIGNAL)?;
    let mut room = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    net::recvmsg(launcher, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let passed = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut passed) => passed.next(),
        _ => None,
    });
    Ok(Listener::new(passed.context("no listener came")?)?)
}

pub fn run() -> Result<()> {
    net::getsockname(rustix::stdio::stdin()).context("this option is for sdp-run's own use")?;
    ffi::block_signals();
    ffi::close_inherited();
    if ffi::fork()? == Fork::Parent {
        return Ok(());
    }
    process::setsid()?;
    // With names of their own, no kill by name hits both.
    rustix::thread::set_name(c"sdp-keeper")?;
    let settings = Settings::from_environment()?;
    let pid = process::getpid().as_raw_nonzero().get();
    let mut supervisor = Supervisor::new(settings, pid, await_listener(pid)?);
    // If it cannot fork, the keeper does the work itself.
    while ffi::fork().is_ok_and(|it| it == Fork::Parent) {
        let _ = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()));
        if supervisor::is_deserted(&supervisor.listener) {
            return Ok(());
        }
        supervisor.succeed_the_dead();
        thread::sleep(RESTART_PAUSE);
    }
    let _ = rustix::thread::set_name(c"sdp-supervisor");
    supervisor.serve();
    Ok(())
}
