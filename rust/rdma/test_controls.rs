// SPDX-License-Identifier: GPL-2.0

//! The test build's files in debugfs.

use crate::quirks::{Quirk, Quirks};
use crate::testing::{arrival, fault, objects};
use kernel::fmt;
use kernel::prelude::*;
use kernel_ext::debugfs::{Directory, File};

fn show_quirks((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for &quirk in Quirk::ALL {
        let is_off = Quirks::disabled().contains(quirk);
        writeln!(f, "{} {}", quirk.name(), if is_off { "off" } else { "on" })?;
    }
    Ok(())
}

/// Takes `on`, or `off NAME...`. Each quirk that is not named is then on.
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

pub(crate) struct Controls {
    _directory: Directory<()>,
}

impl Controls {
    pub(crate) fn new() -> Result<Self> {
        let files = [
            File::read_only(c"objects", objects::show),
            File::read_write(c"fault", fault::switch::show, fault::switch::store),
            File::read_write(c"arrival", arrival::switch::show, arrival::switch::store),
            File::read_write(c"quirks", show_quirks, store_quirks),
        ];
        Ok(Self {
            _directory: Directory::new(c"rdma_ulp", (), files)?,
        })
    }
}
