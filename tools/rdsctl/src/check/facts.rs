// SPDX-License-Identifier: GPL-2.0

//! What a host says of itself. Each field is chosen, so that none can identify it.

use super::device::{self, read, Device};
use crate::debugfs::{self, Details};
use crate::{sdp, status};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::Path;

const MODULES: [&str; 3] = ["rdma_ulp", "rds_rdma", "sdp"];
const SEND_RING: &str = "net.rds.ib.max_send_wr";

#[derive(Default, Serialize, Deserialize)]
pub struct Facts {
    pub rdsctl: String,
    pub kernel: String,
    pub architecture: String,
    /// Which `rds_rdma` is loaded, as `rdsctl status` says.
    pub rds_module: Option<String>,
    pub has_sdp: bool,
    /// Of the modules that have one.
    pub versions: Details,
    /// `RLIMIT_MEMLOCK`, unless there is no limit.
    pub memlock: Option<usize>,
    /// Sysctls and module parameters.
    pub settings: Details,
    pub devices: Vec<Device>,
}

fn memlock(limits: &str) -> Option<usize> {
    let mut lines = limits.lines();
    let values = lines.find_map(|line| line.strip_prefix("Max locked memory"))?;
    values.split_whitespace().next()?.parse().ok()
}

fn settings() -> Details {
    let mut files = Vec::new();
    for (prefix, directory) in [
        ("net.rds.ib", "/proc/sys/net/rds/ib"),
        ("net.sdp", "/proc/sys/net/sdp"),
        ("rds_rdma", "/sys/module/rds_rdma/parameters"),
        ("sdp", "/sys/module/sdp/parameters"),
    ] {
        let all = status::children(Path::new(directory)).into_iter();
        files.extend(all.map(|(name, file)| (format!("{prefix}.{name}"), file)));
    }
    files.push((
        "net.core.wmem_max".into(),
        "/proc/sys/net/core/wmem_max".into(),
    ));
    let values = files
        .into_iter()
        .filter_map(|(name, file)| Some((name, read(file)?)));
    // No address has this form, whatever settings a later module may have.
    let is_plain = |value: &str| value.chars().all(char::is_alphanumeric);
    values.filter(|(_, value)| is_plain(value)).collect()
}

fn devices(address: IpAddr) -> Vec<Device> {
    let text = std::fs::read_to_string(debugfs::DEVICES).ok();
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let owners = interfaces.iter().filter(|it| it.ip() == address);
    // An alias is called `eth0:1`.
    let names = owners.filter_map(|it| it.name.split(':').next());
    let describe = |name| device::describe(Path::new("/sys/class"), name, text.as_deref());
    names.flat_map(describe).collect()
}

impl Facts {
    pub fn gather(address: IpAddr) -> Self {
        let version =
            |name: &str| Some((name.into(), read(format!("/sys/module/{name}/version"))?));
        Self {
            rdsctl: env!("CARGO_PKG_VERSION").into(),
            kernel: read("/proc/sys/kernel/osrelease").unwrap_or_default(),
            architecture: std::env::consts::ARCH.into(),
            rds_module: status::module().map(String::from),
            has_sdp: sdp::loaded(),
            versions: MODULES.into_iter().filter_map(version).collect(),
            memlock: read("/proc/self/limits").as_deref().and_then(memlock),
            settings: settings(),
            devices: devices(address),
        }
    }

    /// No fewer than the entries in an RDS connection's send ring.
    pub fn send_ring(&self) -> usize {
        let set = self.settings.get(SEND_RING).and_then(|it| it.parse().ok());
        set.unwrap_or(0).clamp(256, 1 << 14)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_soft_limit_on_locked_memory_counts() {
        let limits = "Max open files  1024  4096  files\nMax locked memory  65536  8388608  bytes";
        assert_eq!(super::memlock(limits), Some(65536));
        assert_eq!(super::memlock(&limits.replace("65536", "unlimited")), None);
    }
}
