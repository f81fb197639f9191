// SPDX-License-Identifier: GPL-2.0

//! Modules on disk and in the kernel, through kmod's programs and sysfs.

use crate::status::children;
use anyhow::{bail, Context, Result};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub const TRANSPORT: &str = "rds_rdma";
pub const LAYER: &str = "rdma_ulp";
/// Where the kernel's own transport is, under `/lib/modules/RELEASE`.
pub const C_DIRECTORY: &str = "kernel/net/rds";

/// What `modinfo` tells of a module on disk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModuleFile {
    pub path: PathBuf,
    /// For ours, the build.
    pub version: Option<String>,
    /// The release of the kernel that it was built for.
    pub release: Option<String>,
    pub is_signed: bool,
}

impl ModuleFile {
    /// `module` is a path, or a name as `modprobe` would resolve it.
    pub fn find(module: &str) -> Result<Option<Self>> {
        let output = output("modinfo", &["--null", module])?;
        let fields = String::from_utf8_lossy(&output.stdout);
        Ok(output.status.success().then(|| Self::parse(&fields)))
    }

    /// `modinfo` puts a colon after the keys that it adds, and `=` after the module's own.
    fn parse(fields: &str) -> Self {
        let field = |key: &str| {
            let mut all = fields
                .split('\0')
                .filter_map(|it| it.split_once([':', '=']));
            all.find(|(name, _)| *name == key).map(|it| it.1.trim())
        };
        let release = field("vermagic").and_then(|it| it.split(' ').next());
        Self {
            path: field("filename").unwrap_or_default().into(),
            version: field("version").map(String::from),
            release: release.map(String::from),
            is_signed: field("sig_id").is_some(),
        }
    }

    /// The kernel's own `rds_rdma`, however it is compressed.
    pub fn c_transport(release: &str) -> Result<Option<Self>> {
        let files = children(&Path::new("/lib/modules").join(release).join(C_DIRECTORY));
        match files.iter().find(|it| it.0.starts_with("rds_rdma.ko")) {
            Some((_, path)) => Self::find(&path.to_string_lossy()),
            None => Ok(None),
        }
    }

    /// Ours, which `modprobe` prefers wherever it is installed.
    pub fn rust_transport() -> Result<Option<Self>> {
        let is_c = |path: &Path| path.parent().is_some_and(|it| it.ends_with(C_DIRECTORY));
        Ok(Self::find(TRANSPORT)?.filter(|it| !is_c(&it.path)))
    }
}

fn output(program: &str, arguments: &[&str]) -> Result<Output> {
    let output = Command::new(program).args(arguments).output();
    output.with_context(|| format!("cannot run {program}"))
}

/// Returns its warnings.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = output(program, arguments)?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.lines().collect::<Vec<_>>().join("; ");
    match output.status.success() {
        true => Ok(said),
        false if said.is_empty() => bail!("{program} ended with {}", output.status),
        false => bail!(said),
    }
}

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn sysfs(module: &str, entry: &str) -> PathBuf {
    Path::new("/sys/module").join(module).join(entry)
}

pub fn is_present(module: &str) -> bool {
    sysfs(module, "").exists()
}

/// The references to a module. `None` if it is absent or built in.
pub fn refcnt(module: &str) -> Option<usize> {
    read(sysfs(module, "refcnt"))?.parse().ok()
}

pub fn version(module: &str) -> Option<String> {
    read(sysfs(module, "version"))
}

pub fn enforces_signatures() -> bool {
    let lockdown = read("/sys/kernel/security/lockdown");
    read(sysfs("module", "parameters/sig_enforce")).as_deref() == Some("Y")
        || lockdown.is_some_and(|it| !it.contains("[none]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_field_are_read() {
        let fields = "filename:       /lib/modules/7.3.8/updates/rds_rdma.ko\0srcversion=12AB\0\
                      version=0.2.0+5f\0vermagic=7.3.8 SMP preempt \0parm:           a:b=c\0";
        let expected = ModuleFile {
            path: "/lib/modules/7.3.8/updates/rds_rdma.ko".into(),
            version: Some("0.2.0+5f".into()),
            release: Some("7.3.8".into()),
            is_signed: false,
        };
        assert_eq!(ModuleFile::parse(fields), expected);
        assert!(ModuleFile::parse("sig_id=PKCS#7\0").is_signed);
    }
}
