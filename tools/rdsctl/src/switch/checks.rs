// SPDX-License-Identifier: GPL-2.0

//! What would make a change of module fail, or crash the kernel. Each check returns its findings.

use super::kmod::{self, ModuleFile, LAYER, TRANSPORT};
use super::Module;
use crate::endpoint;
use crate::status::children;
use anyhow::{Context, Result};
use rds_socket::info;
use std::collections::BTreeSet;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long a reference without a socket may be that of a task which is closing one.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PROCESSES_NAMED: usize = 8;

/// The files that the change would load. `layer` matters only for ours.
pub fn files(
    module: Module,
    transport: Option<&ModuleFile>,
    layer: Option<&ModuleFile>,
    release: &str,
    enforces_signatures: bool,
) -> Vec<String> {
    let files = match (module, transport, layer) {
        (Module::Rust, Some(transport), Some(layer)) => vec![transport, layer],
        (Module::C, Some(transport), _) => vec![transport],
        (Module::Rust, ..) => {
            return vec![format!(
                "the Rust module is not installed for kernel {release}: run `make install`, or \
                 `dpkg-reconfigure rds-rust-dkms`, which says why if it skips a kernel"
            )]
        }
        (Module::C, ..) => {
            let directory = kmod::C_DIRECTORY;
            return vec![format!(
                "the C module is not installed: /lib/modules/{release}/{directory} lacks it"
            )];
        }
    };
    let mut found = Vec::new();
    // A layer that is built in has neither a release nor a signature.
    for file in files.iter().filter(|it| it.release.is_some()) {
        let path = file.path.display();
        if let Some(other) = file.release.as_deref().filter(|&it| it != release) {
            found.push(format!(
                "{path} was built for kernel {other}, not {release}"
            ));
        }
        if enforces_signatures && !file.is_signed {
            found.push(format!(
                "{path} is not signed, and this kernel enforces signatures"
            ));
        }
    }
    if files.iter().any(|it| it.version != files[0].version) {
        found.push(format!(
            "the installed {TRANSPORT} and {LAYER} are of different builds: install them again"
        ));
    }
    found
}

/// Whatever would keep a loaded layer of another build from making way.
pub fn stale_layer() -> Vec<String> {
    let Some(refcnt) = kmod::refcnt(LAYER) else {
        return vec![format!("{LAYER} is built into this kernel")];
    };
    let holders = children(&kmod::sysfs(LAYER, "holders"));
    let others = holders.iter().filter(|(name, _)| name != TRANSPORT);
    let mut found: Vec<_> = others
        .map(|(name, _)| {
            format!(
                "{name} holds {LAYER} of another build: stop its programs, run `rmmod {name}`, \
                 and load it again afterwards"
            )
        })
        .collect();
    if refcnt > holders.len() {
        found.push(format!(
            "{LAYER} of another build is in use: close its files in debugfs"
        ));
    }
    found
}

/// What depends on the loaded transport.
#[derive(Default)]
struct Usage {
    refcnt: usize,
    /// The inodes of others' RDS sockets. The core does not tell their transports.
    sockets: Vec<u64>,
    /// Over RDMA, in any state.
    connections: usize,
    /// Those that the C module can use.
    devices: Vec<String>,
}

impl Usage {
    fn read() -> Result<Self> {
        let socket = endpoint::unbound()?;
        let own = fs::metadata(format!("/proc/self/fd/{}", socket.as_raw_fd()))?.ino();
        let mut sockets = info::socket_inodes(&socket).context("cannot list the sockets")?;
        sockets.retain(|&inode| inode != own);
        let mut devices = children(Path::new("/sys/class/infiniband"));
        devices.retain(|(_, home)| {
            !kmod::read(home.join("node_type")).is_some_and(|it| it.ends_with("RNIC"))
        });
        let refcnt = kmod::refcnt(TRANSPORT).context("cannot read the module's use count")?;
        // Last, as a peer can add one at any time.
        let connections = info::connections(&socket).context("cannot list the connections")?;
        let over_rdma = connections.iter().filter(|it| it.transport == "infiniband");
        Ok(Self {
            refcnt,
            sockets,
            connections: over_rdma.count(),
            devices: devices.into_iter().map(|(name, _)| name).collect(),
        })
    }

    fn has_only_references(&self) -> bool {
        self.refcnt > 0 && self.sockets.is_empty()
    }

    fn obstacles(&self, loaded: Module, reboot: &str) -> Vec<String> {
        let mut found = Vec::new();
        let c_has_connections = loaded == Module::C && self.connections > 0;
        if self.has_only_references() {
            found.push(format!(
                "{TRANSPORT} is in use, though no RDS socket is open: the core leaks a reference \
                 for each bind that fails with EADDRINUSE. Only a reboot frees it: {reboot}"
            ));
        } else if self.refcnt > 0 || (c_has_connections && !self.sockets.is_empty()) {
            // A socket of RDS over TCP can hold the C module's messages, and no reference.
            found.push(format!(
                "RDS sockets are open ({}): stop {}",
                self.sockets.len(),
                owners(&self.sockets)
            ));
        }
        // `rds_ib_exit()` frees only the connections that are on no device, and does not wait
        // for the others. One that is down gets onto a device again with its next attempt.
        if c_has_connections && !self.devices.is_empty() {
            found.push(format!(
                "the C module has connections ({}), with which unloading it can panic the kernel. \
                 It keeps them for good, even if their peers have gone. Either {reboot}; or remove \
                 every InfiniBand and RoCE device ({}) by unloading its RDMA driver or with `rdma \
                 link delete`, switch, and bring the devices back",
                self.connections,
                self.devices.join(", ")
            ));
        }
        found
    }
}

/// Whatever would make unloading the transport fail or crash.
pub fn unloading(loaded: Module, target: Module) -> Result<Vec<String>> {
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    let mut usage = Usage::read()?;
    while usage.has_only_references() && Instant::now() < deadline {
        sleep(Duration::from_millis(50));
        usage = Usage::read()?;
    }
    let reboot = format!(
        "run `rdsctl switch {} --next-boot` and reboot",
        target.name()
    );
    Ok(usage.obstacles(loaded, &reboot))
}

/// Names the processes that have these sockets.
fn owners(inodes: &[u64]) -> String {
    let links: BTreeSet<_> = inodes.iter().map(|it| format!("socket:[{it}]")).collect();
    let is_listed = |fd: &Path| {
        fs::read_link(fd).is_ok_and(|target| links.contains(&*target.to_string_lossy()))
    };
    let mut names = Vec::new();
    for (pid, home) in children(Path::new("/proc")) {
        if pid.parse::<u32>().is_ok()
            && children(&home.join("fd")).iter().any(|it| is_listed(&it.1))
        {
            let comm = fs::read(home.join("comm")).unwrap_or_default();
            names.push(format!("{}[{pid}]", comm.trim_ascii_end().escape_ascii()));
        }
    }
    if names.is_empty() {
        return "their programs".into();
    }
    if names.len() > MAX_PROCESSES_NAMED {
        let rest = names.split_off(MAX_PROCESSES_NAMED);
        names.push(format!("and {} more", rest.len()));
    }
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_finds(found: Vec<String>, expected: &[&str]) {
        let matches = found
            .iter()
            .zip(expected)
            .all(|(it, part)| it.contains(part));
        assert!(matches && found.len() == expected.len(), "{found:?}");
    }

    #[test]
    fn files_must_suit_the_kernel_and_each_other() {
        let file = |version: &str, release: &str, is_signed| ModuleFile {
            version: Some(version.into()),
            release: Some(release.into()),
            is_signed,
            ..Default::default()
        };
        let (good, unsigned) = (file("1", "7.3.8", true), file("1", "7.3.8", false));
        let rust = |layer, enforces| files(Module::Rust, Some(&good), layer, "7.3.8", enforces);
        assert_finds(rust(Some(&good), true), &[]);
        assert_finds(rust(Some(&unsigned), false), &[]);
        assert_finds(rust(Some(&unsigned), true), &["not signed"]);
        assert_finds(rust(None, false), &["not installed for kernel 7.3.8"]);
        let old = file("0", "7.3.7", true);
        assert_finds(rust(Some(&old), false), &["7.3.7", "different builds"]);
        let c = |transport| files(Module::C, transport, Some(&old), "7.3.8", false);
        assert_finds(c(Some(&good)), &[]);
        assert_finds(c(None), &["C module is not installed"]);
    }

    #[test]
    fn only_what_holds_or_endangers_the_module_is_an_obstacle() {
        for (loaded, refcnt, sockets, connections, devices, expected) in [
            (Module::Rust, 0, 1, 3, 1, &[][..]),
            (Module::Rust, 1, 1, 0, 1, &["sockets are open (1)"]),
            (Module::Rust, 1, 0, 0, 1, &["leaks"]),
            (Module::C, 0, 1, 0, 1, &[]),
            (Module::C, 0, 0, 3, 0, &[]),
            (Module::C, 0, 1, 3, 0, &["sockets are open"]),
            (Module::C, 0, 0, 3, 1, &["connections (3)"]),
            (Module::C, 1, 0, 3, 1, &["leaks", "panic"]),
        ] {
            let usage = Usage {
                refcnt,
                sockets: vec![0; sockets],
                connections,
                devices: vec!["rxe0".into(); devices],
            };
            assert_finds(usage.obstacles(loaded, "reboot"), expected);
        }
    }
}
