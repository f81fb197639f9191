// SPDX-License-Identifier: GPL-2.0

//! Puts this process under a supervisor, and executes a program that bypasses the library.
//!
//! The supervisor is a daemon beside the program, not its parent. So the program keeps our pid,
//! parent, process group and terminal, and its signals and exit status need no relay.

use crate::hello::Hello;
use crate::{ffi, filter, keeper};
use anyhow::{anyhow, ensure, Context, Result};
use libc::{c_int, sock_filter};
use rustix::process::{self, PTracer, Pid};
use sdp_run::program::{self, Bypass};
use sdp_run::settings::{self, Settings};
use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::{env, io, thread};

fn install(filter: &[sock_filter], program: &Bypass) -> Result<OwnedFd> {
    let mut listener = ffi::install_filter(filter);
    // Only a process without CAP_SYS_ADMIN has to give up new privileges.
    if matches!(&listener, Err(error) if error.raw_os_error() == Some(libc::EACCES)) {
        ensure!(
            !program.privileged,
            "a supervisor would void its privileges"
        );
        rustix::thread::set_no_new_privs(true)?;
        listener = ffi::install_filter(filter);
    }
    listener.context("no seccomp listener can be had")
}

/// Under Yama, only an ancestor may take a process's descriptors, unless the process names another.
/// The keeper's children count as the keeper. Without Yama this fails, and is not needed.
fn admit(keeper: c_int) {
    if let Some(pid) = Pid::from_raw(keeper) {
        let _ = process::set_ptracer(PTracer::ProcessID(pid));
    }
}

/// Go listens with MPTCP unless it is told not to, and such a socket takes no ULP.
fn prefer_plain_tcp() {
    let mut settings = env::var_os("GODEBUG").unwrap_or_default();
    if !settings.to_string_lossy().contains("multipathtcp=") {
        settings.push(if settings.is_empty() { "" } else { "," });
        settings.push("multipathtcp=0");
        env::set_var("GODEBUG", settings);
    }
}

/// The outer error is one after which the program cannot be run. After the inner one, this process
/// is as it was.
fn supervise(program: &Bypass) -> io::Result<Result<()>> {
    if let Some(keeper) = Hello::Launch.send() {
        admit(keeper);
        return Ok(Ok(()));
    }
    let prepare = || {
        let filter = filter::compile(!Settings::from_environment()?.rules.is_empty());
        // `no_new_privs` cannot be undone, but it ends with its thread. So a thread tries first.
        thread::scope(|scope| {
            let trial = thread::Builder::new().spawn_scoped(scope, || install(&filter, program))?;
            trial.join().map_err(|_| anyhow!("a thread has panicked"))?
        })?;
        let keeper = keeper::start().context("cannot start a supervisor")?;
        Ok((keeper, install(&filter, program)?))
    };
    match prepare() {
        Ok((keeper, listener)) => {
            admit(keeper.pid);
            keeper.hand_over(listener).map(Ok)
        }
        Err(error) => Ok(Err(error)),
    }
}

/// Returns only if the program cannot be run.
pub fn exec(path: &CStr, argv: &[CString]) -> io::Error {
    match program::bypass(path).as_ref().map(supervise) {
        None => {}
        Some(Ok(Ok(()))) => prefer_plain_tcp(),
        Some(Ok(Err(why))) => {
            sdp_run::log::complain(format_args!("{path:?} stays on TCP: {why:#}"));
            // Its descendants would only say the same again.
            env::remove_var(settings::LAUNCHER);
        }
        Some(Err(error)) => return error,
    }
    ffi::execv(path, argv)
}
