// SPDX-License-Identifier: GPL-2.0

//! `rdsctl status`.

use crate::endpoint::{self, Transport};
use crate::netlink::rds::{self, Usage};
use crate::{output, sdp};
use anyhow::{bail, Context, Result};
use serde::Serialize;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Module {
    /// This project's
    Rust,
    /// The kernel's own
    C,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Fail if SDP cannot work, whatever the state of RDS
    #[arg(long)]
    sdp: bool,
    /// Fail too unless this rds_rdma is the one that is loaded
    #[arg(long, value_name = "MODULE")]
    require: Option<Module>,
}

#[derive(Serialize)]
struct Port {
    device: String,
    port: String,
    fabric: &'static str,
    state: String,
    interface: Option<String>,
}

#[derive(Serialize)]
struct Address {
    address: IpAddr,
    interface: String,
}

/// The counts are `None` if the loaded module does not tell them.
#[derive(Serialize)]
struct Sdp {
    listeners: Option<usize>,
    connections: Option<usize>,
}

#[derive(Serialize)]
struct Limit {
    protocol: &'static str,
    #[serde(flatten)]
    usage: Usage,
    reached: bool,
}

impl Limit {
    fn new(protocol: &'static str, usage: Usage) -> Self {
        Self {
            protocol,
            // Without a slot an address is probed first, and nothing is refused.
            reached: usage.used >= usage.limit && usage.name != "connect_slots",
            usage,
        }
    }

    fn row(&self) -> [String; 6] {
        [
            self.protocol.into(),
            self.usage.name.clone(),
            self.usage.device.clone().unwrap_or("-".into()),
            self.usage.used.to_string(),
            self.usage.limit.to_string(),
            if self.reached { "reached" } else { "ok" }.into(),
        ]
    }
}

#[derive(Serialize)]
struct Status {
    /// `rust`, `c`, or `unknown` where the kernel hides its symbols.
    module: Option<&'static str>,
    /// `None` if it is not loaded.
    sdp: Option<Sdp>,
    /// Of the loaded RDMA layer, and so of every module on it.
    build: Option<String>,
    ports: Vec<Port>,
    addresses: Vec<Address>,
    /// The C module tells of none.
    limits: Vec<Limit>,
    problem: Option<String>,
}

/// Both modules have one name, and either may be built in, but their symbols differ.
fn language(kallsyms: &str) -> &'static str {
    kallsyms
        .lines()
        .find_map(|line| match line.split_whitespace().nth(2)? {
            "rds_ib_xmit" => Some("c"),
            name if name.starts_with("_R") && name.contains("8rds_rdma") => Some("rust"),
            _ => None,
        })
        .unwrap_or("unknown")
}

/// Whether either `rds_rdma` is.
pub fn loaded() -> bool {
    Path::new("/sys/module/rds_rdma").exists()
}

pub fn module() -> Option<&'static str> {
    // This spares the search through the kernel's symbols.
    if Path::new("/sys/module/rdma_ulp/holders/rds_rdma").exists() {
        return Some("rust");
    }
    loaded().then(|| language(&fs::read_to_string("/proc/kallsyms").unwrap_or_default()))
}

/// Of the loaded RDMA layer, and so of every module on it.
pub fn build() -> Option<String> {
    word("/sys/module/rdma_ulp/version".into())
}

/// Whether `modprobe rds_rdma` finds ours, which alone depends on the RDMA layer.
fn ours_is_installed(modules_dep: &str) -> bool {
    let mut entries = modules_dep.lines().filter_map(|line| line.split_once(':'));
    entries.any(|(file, needs)| file.contains("/rds_rdma.ko") && needs.contains("/rdma_ulp.ko"))
}

/// Why `loaded` is not the `required` module. `modules_dep` is `None` if it cannot be read.
fn mismatch(
    required: Module,
    loaded: Option<&str>,
    release: &str,
    modules_dep: Option<&str>,
) -> Option<String> {
    let found = match (required, loaded) {
        (Module::Rust, Some("rust")) | (Module::C, Some("c")) => return None,
        (Module::C, None) => return Some(endpoint::RDMA_NOT_LOADED.into()),
        (Module::C, Some("rust")) => {
            return Some("the Rust module serves RDS: run `rdsctl switch c`".into())
        }
        (Module::Rust, None) => "rds_rdma is not loaded",
        (Module::Rust, Some("c")) => "the C module serves RDS",
        _ => return Some("cannot tell which rds_rdma is loaded: /proc/kallsyms lacks it".into()),
    };
    Some(match modules_dep.map(ours_is_installed) {
        Some(false) => format!(
            "{found}, and the Rust module is not installed for kernel {release}: if DKMS skipped \
             this kernel, `dpkg-reconfigure rds-rust-dkms` says why"
        ),
        _ if loaded.is_none() => endpoint::RDMA_NOT_LOADED.into(),
        Some(true) => format!(
            "{found}, though the Rust module is installed: it was loaded first or chosen, or the \
             kernel rejects the Rust module's signature. Run `rdsctl switch rust`"
        ),
        None => format!("{found}: run `rdsctl switch rust`"),
    })
}

fn unmet(required: Module, loaded: Option<&str>) -> Option<String> {
    let release = word("/proc/sys/kernel/osrelease".into()).unwrap_or_default();
    let modules_dep = fs::read_to_string(format!("/lib/modules/{release}/modules.dep")).ok();
    mismatch(required, loaded, &release, modules_dep.as_deref())
}

fn sdp() -> Option<Sdp> {
    let sockets = sdp::sockets().ok();
    let count = |listeners: bool| {
        let all = sockets.as_ref()?.iter();
        Some(all.filter(|it| it.is_listener() == listeners).count())
    };
    sdp::loaded().then(|| Sdp {
        listeners: count(true),
        connections: count(false),
    })
}

pub fn children(directory: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries
        .map(|entry| {
            (
                entry.file_name().to_string_lossy().into_owned(),
                entry.path(),
            )
        })
        .collect();
    all.sort();
    all
}

/// The last word of a sysfs file, such as `ACTIVE` of `4: ACTIVE`.
fn word(file: PathBuf) -> Option<String> {
    Some(
        fs::read_to_string(file)
            .ok()?
            .split_whitespace()
            .last()?
            .to_owned(),
    )
}

fn ports() -> Vec<Port> {
    let mut all = Vec::new();
    for (device, home) in children(Path::new("/sys/class/infiniband")) {
        for (port, path) in children(&home.join("ports")) {
            let kind = (word(home.join("node_type")), word(path.join("link_layer")));
            all.push(Port {
                device: device.clone(),
                port,
                fabric: match (kind.0.as_deref(), kind.1.as_deref()) {
                    (Some("RNIC"), _) => "iwarp",
                    (_, Some("Ethernet")) => "roce",
                    _ => "infiniband",
                },
                state: word(path.join("state")).unwrap_or_default().to_lowercase(),
                interface: word(path.join("gid_attrs/ndevs/0")),
            });
        }
    }
    all
}

/// The addresses that the transport really lets a socket bind to.
fn addresses() -> Result<Vec<Address>> {
    // What stops every socket is no fault of an address.
    endpoint::open(Transport::Rdma)?;
    let mut all = if_addrs::get_if_addrs().context("cannot list the addresses")?;
    all.retain(|it| {
        let mut address = SocketAddr::new(it.ip(), 0);
        if let SocketAddr::V6(address) = &mut address {
            address.set_scope_id(it.index.unwrap_or(0));
        }
        !it.is_loopback() && endpoint::bind(address, Transport::Rdma).is_ok()
    });
    Ok(all
        .into_iter()
        .map(|it| Address {
            address: it.ip(),
            interface: it.name,
        })
        .collect())
}

/// Empty unless `sdp` is loaded and this is the initial network namespace.
pub fn sdp_usage() -> Vec<Usage> {
    let all = sdp::usage().into_iter().flatten();
    all.map(|it| Usage {
        name: it.name,
        device: None,
        used: it.used,
        limit: it.limit,
    })
    .collect()
}

fn limits() -> Result<Vec<Limit>> {
    let rds = rds::usage()?.into_iter().flatten();
    let rds = rds.map(|it| Limit::new("rds", it));
    let sdp = sdp_usage().into_iter().map(|it| Limit::new("sdp", it));
    Ok(rds.chain(sdp).collect())
}

fn port_problem(ports: &[Port]) -> Option<&'static str> {
    if ports.is_empty() {
        Some("there is no RDMA device: load its driver, or make one with `rdma link add`")
    } else if ports.iter().all(|port| port.state != "active") {
        Some("no RDMA port is active: bring its link up")
    } else {
        None
    }
}

fn problem(ports: &[Port], addresses: &[Address]) -> Option<&'static str> {
    let unserved =
        "rds_rdma serves no address: give one to the interface of a device that it supports";
    port_problem(ports).or(addresses.is_empty().then_some(unserved))
}

fn print(status: &Status) -> Result<()> {
    let module = status.module.unwrap_or("not loaded");
    let ports = status.ports.iter().map(|it| {
        let interface = it.interface.as_deref().unwrap_or("-");
        [&it.device, &it.port, it.fabric, &it.state, interface].map(String::from)
    });
    let ports = output::table(["DEVICE", "PORT", "FABRIC", "STATE", "INTERFACE"], ports);
    let addresses = status.addresses.iter();
    let addresses = addresses.map(|it| [it.address.to_string(), it.interface.clone()]);
    let addresses = output::table(["ADDRESS", "INTERFACE"], addresses);
    let sdp = match status
        .sdp
        .as_ref()
        .map(|it| it.listeners.zip(it.connections))
    {
        None => "not loaded".into(),
        Some(None) => "loaded".into(),
        Some(Some((listeners, connections))) => {
            format!("loaded, listeners: {listeners}, connections: {connections}")
        }
    };
    let build = status.build.as_deref().unwrap_or("none");
    output::line(format!(
        "rds_rdma: {module}\nsdp: {sdp}\nbuild: {build}\n\n{ports}\n\n{addresses}"
    ))?;
    if status.limits.is_empty() {
        return Ok(());
    }
    let heading = ["PROTOCOL", "LIMIT", "DEVICE", "USED", "SIZE", "STATE"];
    let limits = output::table(heading, status.limits.iter().map(Limit::row));
    output::line(format!("\n{limits}"))
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let (module, ports) = (module(), ports());
    // Binding could load the module, and looking should change nothing.
    let (addresses, problem) = match module.map(|_| addresses()) {
        None => (Vec::new(), Some(endpoint::RDMA_NOT_LOADED.into())),
        Some(Err(error)) => (Vec::new(), Some(format!("{error:#}"))),
        Some(Ok(addresses)) => {
            let problem = problem(&ports, &addresses).map(String::from);
            (addresses, problem)
        }
    };
    let sdp = sdp();
    let problem = match sdp {
        _ if !arguments.sdp => problem,
        None => Some(sdp::NOT_LOADED.into()),
        Some(_) => port_problem(&ports).map(String::from),
    };
    let unmet = arguments.require.and_then(|it| unmet(it, module));
    let status = Status {
        module,
        sdp,
        build: build(),
        ports,
        addresses,
        limits: limits()?,
        problem: unmet.or(problem),
    };
    let printed = if json {
        output::json(&status)
    } else {
        print(&status)
    };
    // The verdict comes first, as a reader that has left counts as success.
    match status.problem {
        Some(problem) => bail!(problem),
        None => printed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_thing_that_is_missing_is_named() {
        let port = |state: &str| Port {
            device: "rxe0".into(),
            port: "1".into(),
            fabric: "roce",
            state: state.into(),
            interface: None,
        };
        let served = [Address {
            address: [192, 0, 2, 1].into(),
            interface: "eth0".into(),
        }];
        let one_active = [port("down"), port("active")];
        assert!(problem(&[], &[]).unwrap().contains("no RDMA device"));
        assert!(problem(&[port("down")], &served)
            .unwrap()
            .contains("link up"));
        assert!(problem(&one_active, &[]).unwrap().contains("no address"));
        assert_eq!(problem(&one_active, &served), None);
    }

    #[test]
    fn a_limit_is_reached_when_it_refuses_more() {
        let reached = |name: &str, used| {
            let usage = Usage {
                name: name.into(),
                device: None,
                used,
                limit: 4,
            };
            Limit::new("rds", usage).reached
        };
        // A limit can be lowered below what is in use.
        let found = [3, 4, 5].map(|used| reached("recv_memory", used));
        assert_eq!(found, [false, true, true]);
        assert!(!reached("connect_slots", 4));
    }

    #[test]
    fn the_wrong_module_is_explained() {
        let skipped = "kernel/net/rds/rds_rdma.ko.xz: kernel/net/rds/rds.ko.xz\n\
                       updates/dkms/sdp.ko.xz: updates/dkms/rdma_ulp.ko.xz\n";
        let built = "updates/dkms/rds_rdma.ko.xz: updates/dkms/rdma_ulp.ko.xz\n";
        for (required, loaded, modules_dep, cause) in [
            (Module::Rust, Some("c"), Some(skipped), "for kernel 7.3.1"),
            (Module::Rust, None, Some(skipped), "for kernel 7.3.1"),
            (Module::Rust, Some("c"), Some(built), "signature"),
            (Module::Rust, Some("c"), None, "C module serves RDS: run"),
            (Module::Rust, None, Some(built), "modprobe"),
            (Module::Rust, Some("unknown"), Some(built), "cannot tell"),
            (Module::C, Some("unknown"), Some(built), "cannot tell"),
            (Module::C, Some("rust"), Some(built), "switch c"),
            (Module::C, None, Some(skipped), "modprobe"),
        ] {
            let said = mismatch(required, loaded, "7.3.1", modules_dep).unwrap();
            assert!(said.contains(cause), "{said}");
        }
        assert_eq!(mismatch(Module::Rust, Some("rust"), "", None), None);
        assert_eq!(mismatch(Module::C, Some("c"), "", Some(built)), None);
    }

    #[test]
    fn only_the_symbols_of_rds_rdma_tell_its_language() {
        let other = "0 t _RNvC5other4init\t[rdma_ulp]\n0 T _RNvC6kernel3fmt\n";
        assert_eq!(language(other), "unknown");
        let c = format!("{other}0 t rds_ib_xmit\t[rds_rdma]\n");
        assert_eq!(language(&c), "c");
        for place in ["\t[rds_rdma]", ""] {
            let ours = format!("{other}0 t _RNvC8rds_rdma4xmit{place}\n");
            assert_eq!(language(&ours), "rust");
        }
    }
}
