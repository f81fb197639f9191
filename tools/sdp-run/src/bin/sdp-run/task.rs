// SPDX-License-Identifier: GPL-2.0

//! A thread that waits for the supervisor, as seen through its pidfd and `/proc`.

use libc::c_int;
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};
use sdp_run::settings::{self, Settings};
use sdp_run::{program, socket};
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

fn read(task: &str, file: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{task}/{file}")).ok()
}

fn status(task: &str, keys: &[&str]) -> Option<Vec<String>> {
    let text = read(task, "status")?;
    let text = String::from_utf8_lossy(&text);
    let value = |key| text.lines().find_map(|line| line.strip_prefix(key));
    keys.iter()
        .map(|&key| Some(value(key)?.trim().into()))
        .collect()
}

fn namespace(task: &str, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{task}/ns/{kind}")).ok()
}

/// What a new socket takes from the task that makes it.
fn origin(task: &str) -> Option<impl PartialEq> {
    Some((
        status(task, &["Uid:", "Gid:"])?,
        namespace(task, "user")?,
        namespace(task, "net"),
        read(task, "cgroup"),
        read(task, "attr/current"),
    ))
}

pub struct Task {
    /// Its thread id, as its name in `/proc`.
    name: String,
    pidfd: OwnedFd,
}

impl Task {
    pub fn open(tid: u32) -> Option<Self> {
        let thread = PidfdFlags::from_bits_retain(libc::PIDFD_THREAD);
        let pidfd = process::pidfd_open(Pid::from_raw(tid.try_into().ok()?)?, thread).ok()?;
        let name = tid.to_string();
        Some(Self { name, pidfd })
    }

    /// Unlike a thread id, this is never used again.
    pub fn serial(&self) -> Option<u64> {
        Some(rustix::fs::fstat(&self.pidfd).ok()?.st_ino)
    }

    pub fn pid(&self) -> Option<u32> {
        status(&self.name, &["Tgid:"])?[0].parse().ok()
    }

    /// Whether we may take its descriptors, which needs the right to trace it.
    pub fn is_accessible(&self) -> bool {
        let attempt = process::pidfd_getfd(&self.pidfd, c_int::MAX, PidfdGetfdFlags::empty());
        matches!(attempt, Err(Errno::BADF))
    }

    pub fn descriptor(&self, fd: c_int) -> Option<OwnedFd> {
        if fd < 0 {
            return None;
        }
        process::pidfd_getfd(&self.pidfd, fd, PidfdGetfdFlags::empty()).ok()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = OwnedFd> + '_ {
        let numbers = socket::descriptors(&self.name).into_iter();
        numbers.filter_map(|fd| self.descriptor(fd))
    }

    fn read_memory(&self, at: u64, into: &mut [u8]) -> Option<()> {
        let memory = File::open(format!("/proc/{}/mem", self.name)).ok()?;
        memory.read_exact_at(into, at).ok()
    }

    /// The `sockaddr` at a place in its memory.
    pub fn address(&self, at: u64, size: u32) -> Option<SocketAddr> {
        let raw = &mut [0; socket::ADDRESS_BYTES][..socket::ADDRESS_BYTES.min(size as usize)];
        self.read_memory(at, raw)?;
        socket::parse_address(raw)
    }

    /// The address in a `msghdr`, which starts with `msg_name` and `msg_namelen`.
    pub fn address_in_message(&self, at: u64) -> Option<SocketAddr> {
        let mut head = [0; 12];
        self.read_memory(at, &mut head)?;
        let name = u64::from_ne_bytes(*head.first_chunk()?);
        self.address(name, u32::from_ne_bytes(*head.last_chunk()?))
    }

    /// The settings in the environment that its program was started with.
    pub fn settings(&self) -> Option<Settings> {
        let environment = read(&self.name, "environ")?;
        let variable = |name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.map(|it| OsStr::from_bytes(it).to_owned())
        };
        variable(settings::RULES)?;
        Settings::from_variables(variable).ok()
    }

    pub fn bypasses_library(&self) -> bool {
        let path = CString::new(format!("/proc/{}/exe", self.name));
        path.is_ok_and(|it| program::bypass(&it).is_some())
    }

    /// Whether the firewall, the routes and the accounts would take a socket of ours for its own.
    pub fn makes_sockets_like_ours(&self) -> bool {
        origin(&self.name).is_some_and(|theirs| Some(theirs) == origin("self"))
    }

    pub fn shares_our_pids(&self) -> bool {
        namespace(&self.name, "pid").is_some_and(|it| Some(it) == namespace("self", "pid"))
    }
}
