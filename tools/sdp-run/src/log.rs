// SPDX-License-Identifier: GPL-2.0

//! The log of `--verbose` and `--log`.
//!
//! Writing a line takes no lock and no memory, as `close` may be called by a signal handler.

use crate::settings::Settings;
use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;

const MAX_LINE: usize = 512;

pub struct Log {
    verbose: bool,
    path: Option<PathBuf>,
    /// Opened early, for a program that gives up its rights. The program may close the descriptor
    /// and use its number again, so it goes with the file's identity and is never dropped.
    early: Option<(&'static File, (u64, u64))>,
}

pub fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|it| (it.dev(), it.ino()))
}

/// One write, so that the lines of several processes do not mix. A log that fails must not
/// disturb the program.
fn put(file: impl AsFd, pid: u32, text: Arguments<'_>) {
    let mut line = [b'\n'; MAX_LINE];
    let mut room = &mut line[..MAX_LINE - 1];
    let _ = write!(room, "sdp-run[{pid}]: {text}");
    let length = MAX_LINE - room.len();
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(&file, &line[..length]));
}

/// Writes on standard error, whatever the settings.
pub fn complain(text: Arguments<'_>) {
    put(rustix::stdio::stderr(), process::id(), text);
}

impl Log {
    pub fn open(settings: &Settings) -> Self {
        let file = settings.log.as_deref().and_then(|it| append_to(it).ok());
        let file = file.map(|it| &*Box::leak(Box::new(it)));
        Self {
            verbose: settings.verbose,
            path: settings.log.clone(),
            early: file.and_then(|it| Some((it, identity(it)?))),
        }
    }

    pub fn is_on(&self) -> bool {
        self.verbose || self.path.is_some()
    }

    pub fn say(&self, text: Arguments<'_>) {
        self.say_for(process::id(), Some(rustix::stdio::stderr()), text);
    }

    /// Logs in the name of a process, whose standard error is `stderr`.
    pub fn say_for(&self, pid: u32, stderr: Option<BorrowedFd<'_>>, text: Arguments<'_>) {
        if let (true, Some(stderr)) = (self.verbose, stderr) {
            put(stderr, pid, text);
        }
        match (self.early, &self.path) {
            (Some((file, was)), _) if identity(file) == Some(was) => put(file, pid, text),
            (_, Some(path)) => append_to(path).iter().for_each(|it| put(it, pid, text)),
            _ => {}
        }
    }
}
