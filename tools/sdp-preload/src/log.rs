// SPDX-License-Identifier: GPL-2.0

//! Says which way each connection went.

use sdp_run::settings::Settings;
use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Log {
    verbose: bool,
    path: Option<PathBuf>,
    /// Opened early, for a program that gives up its rights. The program may close the descriptor
    /// and use its number again, so it goes with the file's identity and is never dropped.
    early: Option<(&'static File, (u64, u64))>,
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|it| (it.dev(), it.ino()))
}

fn line(text: Arguments<'_>) -> String {
    format!("sdp-run[{}]: {text}\n", std::process::id())
}

/// One write, so that the lines of several processes do not mix. A log that fails must not
/// disturb the program.
fn put(mut file: &File, text: Arguments<'_>) {
    let _ = file.write_all(line(text).as_bytes());
}

/// Does without the lock of `io::stderr`, which a fork could leave taken.
pub fn complain(text: Arguments<'_>) {
    if let Ok(copy) = io::stderr().as_fd().try_clone_to_owned() {
        put(&copy.into(), text);
    }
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
        if self.verbose {
            complain(text);
        }
        match (self.early, &self.path) {
            (Some((file, was)), _) if identity(file) == Some(was) => put(file, text),
            (_, Some(path)) => append_to(path).iter().for_each(|file| put(file, text)),
            _ => {}
        }
    }
}
