// SPDX-License-Identifier: GPL-2.0

//! The loaded transport's parameters and sysctls, which unloading it loses.

use super::kmod::{self, ModuleFile, TRANSPORT};
use crate::status::children;
use anyhow::Result;
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Settings {
    /// Each is `NAME=VALUE`.
    parameters: Vec<String>,
    sysctls: Vec<(PathBuf, String)>,
}

impl Settings {
    pub fn save() -> Self {
        let parameters = children(&kmod::sysfs(TRANSPORT, "parameters")).into_iter();
        let sysctls = children(Path::new("/proc/sys/net/rds/ib")).into_iter();
        Self {
            parameters: parameters
                .filter_map(|(name, path)| Some(format!("{name}={}", kmod::read(path)?)))
                .collect(),
            sysctls: sysctls
                .filter_map(|(_, path)| kmod::read(&path).map(|value| (path, value)))
                .collect(),
        }
    }

    /// Bypasses `modprobe.d`, which may be why another load has failed.
    pub fn load(&self, file: &ModuleFile) -> Result<()> {
        let path = file.path.to_string_lossy();
        let mut arguments = vec![&*path];
        arguments.extend(self.parameters.iter().map(String::as_str));
        kmod::run("insmod", &arguments)?;
        for (path, value) in &self.sysctls {
            if let Err(error) = fs::write(path, value) {
                eprintln!("rdsctl: cannot restore {}: {error}", path.display());
            }
        }
        Ok(())
    }
}
