// SPDX-License-Identifier: GPL-2.0

//! The file that makes `modprobe`, and so each boot, load the C module in place of ours.

use super::kmod::{C_DIRECTORY, TRANSPORT};
use super::Module;
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

const DIRECTORY: &str = "/etc/modprobe.d";
/// The first `install` line counts. This sorts after a host's own, and before `zz-rds-rust.conf`.
pub const PATH: &str = "/etc/modprobe.d/zz-rds-c.conf";

pub fn chosen() -> Module {
    if Path::new(PATH).exists() {
        Module::C
    } else {
        Module::Rust
    }
}

pub fn choose(module: Module) -> Result<()> {
    if module == chosen() {
        return Ok(());
    }
    if module == Module::Rust {
        return fs::remove_file(PATH).with_context(|| format!("cannot remove {PATH}"));
    }
    // By then modprobe has loaded what ours depends on, which covers what the C module does.
    let text = format!(
        "# Written by `rdsctl switch c`, and removed by `rdsctl switch rust`.\n\
         install {TRANSPORT} insmod /lib/modules/$(uname -r)/{C_DIRECTORY}/{TRANSPORT}.ko* \
         $CMDLINE_OPTS\n"
    );
    // modprobe must never see half of it, and reads only names that end in `.conf`.
    let draft = format!("{PATH}.new");
    fs::create_dir_all(DIRECTORY)
        .and_then(|()| fs::write(&draft, text))
        .and_then(|()| fs::rename(&draft, PATH))
        .with_context(|| format!("cannot write {PATH}"))
}
