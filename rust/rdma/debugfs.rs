// SPDX-License-Identifier: GPL-2.0

//! The layer's files in debugfs. All but `devices` are only in a test build.

use crate::client;
#[cfg(CONFIG_RDMA_ULP_TEST)]
use crate::quirks::{Quirk, Quirks};
#[cfg(CONFIG_RDMA_ULP_TEST)]
use crate::testing::{arrival, fault, objects};
use kernel::fmt;
use kernel::prelude::*;
use kernel_ext::debugfs::{Directory, File};

fn show_devices((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    client::for_each_device(|name, attr| {
        let usable = u8::from(attr.obstacle().is_none());
        // An administrator can put anything in a name.
        let name = name.escape_debug();
        writeln!(f, "name={name} usable={usable} {attr}")
    })
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
fn show_quirks((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for &quirk in Quirk::ALL {
        let is_off = Quirks::disabled().contains(quirk);
        writeln!(f, "{} {}", quirk.name(), if is_off { "off" } else { "on" })?;
    }
    Ok(())
}

/// Takes `on`, or `off NAME...`. Each quirk that is not named is then on.
#[cfg(CONFIG_RDMA_ULP_TEST)]
fn store_quirks((): &(), text: &str) -> Result {
    let mut words = text.split_ascii_whitespace();
    let command = words.next();
    let mut named = Quirks::NONE;
    for name in words {
        let quirk = Quirk::ALL.iter().find(|quirk| quirk.name() == name);
        named = named.with(*quirk.ok_or(EINVAL)?);
    }
    let names_none = named == Quirks::NONE;
    match command {
        Some("on") if names_none => named.disable(),
        Some("off") if !names_none => named.disable(),
        _ => return Err(EINVAL),
    }
    Ok(())
}

pub(crate) struct Files {
    _directory: Directory<()>,
}

impl Files {
    pub(crate) fn new() -> Result<Self> {
        let files = [
            File::read_only(c"devices", show_devices),
            #[cfg(CONFIG_RDMA_ULP_TEST)]
            File::read_only(c"objects", objects::show),
            #[cfg(CONFIG_RDMA_ULP_TEST)]
            File::read_write(c"fault", fault::switch::show, fault::switch::store),
            #[cfg(CONFIG_RDMA_ULP_TEST)]
            File::read_write(c"arrival", arrival::switch::show, arrival::switch::store),
            #[cfg(CONFIG_RDMA_ULP_TEST)]
            File::read_write(c"quirks", show_quirks, store_quirks),
        ];
        Ok(Self {
            _directory: Directory::new(c"rdma_ulp", (), files)?,
        })
    }
}
