// SPDX-License-Identifier: GPL-2.0

//! The library that `sdp-run` puts into a program.
//!
//! The program makes ordinary TCP sockets. When it connects or listens, an SDP socket takes the
//! place of one under the same descriptor, so reading, writing and polling never come through
//! here. [`ffi`] holds the entry points and all the unsafe code.

#![deny(unsafe_code)]

mod connect;
mod ffi;
mod listen;
mod log;
mod memory;
mod options;
mod swap;

use sdp_run::settings::Settings;
use std::sync::OnceLock;

const AF_SDP: libc::c_int = 27;

struct Setup {
    settings: Settings,
    log: log::Log,
}

/// `None` if the environment is wrong, which leaves the program as it would be without us.
fn setup() -> Option<&'static Setup> {
    static SETUP: OnceLock<Option<Setup>> = OnceLock::new();
    let read = || match Settings::from_environment() {
        Ok(settings) => Some(Setup {
            log: log::Log::open(&settings),
            settings,
        }),
        Err(error) => {
            log::complain(format_args!("staying on TCP: {error:#}"));
            None
        }
    };
    SETUP.get_or_init(read).as_ref()
}
