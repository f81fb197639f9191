// SPDX-License-Identifier: GPL-2.0

//! The library that `sdp-run` puts into a program.
//!
//! It sets `sdp.ko`'s ULP on the program's TCP sockets, and the kernel does the rest. It also hands
//! a child that would bypass it back to `sdp-run`. [`ffi`] holds the entry points and all the
//! unsafe code.

#![deny(unsafe_code)]

mod ffi;

use sdp_run::log::{self, Log};
use sdp_run::marker::Marker;
use sdp_run::program;
use sdp_run::settings::Settings;
use std::ffi::{CStr, CString};
use std::fmt::Arguments;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

struct Setup {
    settings: Settings,
    log: Log,
    launcher: Option<CString>,
}

/// `None` if the environment is wrong, which leaves the program as it would be without us.
static SETUP: OnceLock<Option<Setup>> = OnceLock::new();

impl Setup {
    fn read() -> Option<Self> {
        let settings = Settings::from_environment()
            .inspect_err(|error| log::complain(format_args!("staying on TCP: {error:#}")))
            .ok()?;
        let launcher = settings.launcher.as_ref();
        Some(Self {
            log: Log::open(&settings),
            launcher: launcher.and_then(|it| CString::new(it.as_os_str().as_bytes()).ok()),
            settings,
        })
    }

    fn get() -> Option<&'static Self> {
        SETUP.get_or_init(Self::read).as_ref()
    }

    /// Unlike [`Self::get`], never allocates: an allocator may call `close` as it starts.
    fn is_logging() -> bool {
        matches!(SETUP.get(), Some(Some(setup)) if setup.log.is_on())
    }

    fn with_marker<T>(&self, work: impl FnOnce(Marker<'_>) -> T) -> T {
        let say = |text: Arguments<'_>| self.log.say(text);
        work(Marker {
            settings: &self.settings,
            log: self.log.is_on().then_some(&say),
        })
    }

    /// The path of `sdp-run`, if that must execute `path` for the program's sockets to be seen.
    fn launcher_for<'a>(
        &self,
        path: &CStr,
        mut environment: impl Iterator<Item = &'a CStr>,
    ) -> Option<&CStr> {
        let preloads = environment.find_map(|it| it.to_bytes().strip_prefix(b"LD_PRELOAD="))?;
        let library = sdp_run::LIBRARY.as_bytes();
        // Without the library, a child has left `sdp-run`, whatever its kind.
        let stays = preloads.windows(library.len()).any(|it| it == library);
        // These would name another file, or none, after an exec.
        let fleeting = [&b"/proc/"[..], b"/dev/fd/"];
        let fleeting = fleeting.iter().any(|it| path.to_bytes().starts_with(it));
        let bypasses = stays && !fleeting && program::bypass(path).is_some();
        self.launcher.as_deref().filter(|_| bypasses)
    }
}
