// SPDX-License-Identifier: GPL-2.0

//! What each network namespace has of its own. Every namespace gets one, so it stays small and idle
//! until a socket uses it.

use crate::ports::Ports;
use crate::settings::{self, Settings};
use crate::silent_hosts::SilentHosts;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard};
use kernel_ext::pernet::Subsystem;
use kernel_ext::sysctl::Ranged;

/// Only an open socket may put a `NetNs` in it, as a listener does in `ports`. Anything else would
/// keep the namespace alive for ever.
#[pin_data]
pub(crate) struct Namespace {
    /// Each connection has them too, so that reading one needs no look-up.
    settings: Arc<Settings>,
    #[pin]
    ports: Mutex<Ports>,
    #[pin]
    silent_hosts: Mutex<SilentHosts>,
}

impl Namespace {
    pub(crate) fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    pub(crate) fn lock_ports(&self) -> MutexGuard<'_, Ports> {
        self.ports.lock()
    }

    pub(crate) fn lock_silent_hosts(&self) -> MutexGuard<'_, SilentHosts> {
        self.silent_hosts.lock()
    }
}

kernel_ext::pernet_id!(Namespace);

impl Subsystem for Namespace {
    const SYSCTL_DIRECTORY: &'static CStr = settings::DIRECTORY;

    fn new(init_net: Option<&Self>) -> Result<Pin<KBox<Self>>> {
        let settings = init_net.map_or_else(Settings::new, |first| (*first.settings).clone());
        let settings = Arc::new(settings, GFP_KERNEL_ACCOUNT)?;
        let namespace = pin_init!(Self {
            settings,
            ports <- new_mutex!(Ports::default(), "sdp::ports"),
            silent_hosts <- new_mutex!(SilentHosts::default(), "sdp::silent_hosts"),
        });
        KBox::pin_init(namespace, GFP_KERNEL_ACCOUNT)
    }

    fn sysctls(&self) -> impl Iterator<Item = &Ranged> {
        self.settings.all().into_iter()
    }
}
