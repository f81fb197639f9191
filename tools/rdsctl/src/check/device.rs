// SPDX-License-Identifier: GPL-2.0

//! The RDMA device of a network interface, as the report shows it.

use crate::debugfs::{self, Details};
use crate::status::children;
use serde::{Deserialize, Serialize};
use std::fs;
use std::path::Path;

/// It has no name, since udev can make one of the GUID.
#[derive(Debug, Serialize, Deserialize)]
pub struct Device {
    pub sysfs: Details,
    /// Its limits and quirks, if debugfs has them.
    pub debugfs: Option<Details>,
}

pub fn read(file: impl AsRef<Path>) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    Some(text.trim().to_owned()).filter(|it| !it.is_empty())
}

/// The names of the devices, each with its port. `class` is `/sys/class`.
fn ports_of(class: &Path, interface: &str) -> Vec<(String, String)> {
    // RoCE and the software devices name the interface beside each GID.
    let mut found = Vec::new();
    for (device, home) in children(&class.join("infiniband")) {
        for (port, path) in children(&home.join("ports")) {
            let names = children(&path.join("gid_attrs/ndevs"));
            if names
                .iter()
                .any(|(_, it)| read(it).as_deref() == Some(interface))
            {
                found.push((device.clone(), port));
            }
        }
    }
    // IPoIB and iWARP share a PCI function with the device.
    let home = class.join("net").join(interface);
    if found.is_empty() {
        let index = read(home.join("dev_port")).and_then(|it| it.parse::<u16>().ok());
        let port = (u32::from(index.unwrap_or(0)) + 1).to_string();
        let devices = children(&home.join("device/infiniband")).into_iter();
        found.extend(devices.map(|(device, _)| (device, port.clone())));
    }
    // A bond or a VLAN stands on such an interface.
    if found.is_empty() {
        for (name, _) in children(&home) {
            if let Some(lower) = name.strip_prefix("lower_") {
                found.extend(ports_of(class, lower));
            }
        }
    }
    found
}

fn words_of(devices: &str, name: &str) -> Option<Details> {
    let mut lines = debugfs::parse(devices).into_iter();
    lines.find_map(|mut line| (line.remove("name")? == name).then_some(line))
}

/// `devices` is the text of that file in debugfs.
pub fn describe(class: &Path, interface: &str, devices: Option<&str>) -> Vec<Device> {
    let describe = |(name, port): (String, String)| {
        let home = class.join("infiniband").join(&name);
        let port = home.join("ports").join(port);
        let of_device = ["fw_ver", "hca_type", "board_id", "hw_rev", "node_type"]
            .map(|key| (key, read(home.join(key))));
        let of_port = ["link_layer", "rate", "state"].map(|key| (key, read(port.join(key))));
        let driver = fs::read_link(home.join("device/driver")).ok();
        let driver = driver.and_then(|it| Some(it.file_name()?.to_str()?.to_owned()));
        let others = [
            ("driver", driver),
            ("pci_vendor", read(home.join("device/vendor"))),
            ("pci_device", read(home.join("device/device"))),
            ("mtu", read(class.join("net").join(interface).join("mtu"))),
        ];
        let all = of_device.into_iter().chain(of_port).chain(others);
        Device {
            sysfs: all
                .filter_map(|(key, value)| Some((key.into(), value?)))
                .collect(),
            debugfs: devices.and_then(|text| words_of(text, &name)),
        }
    };
    ports_of(class, interface)
        .into_iter()
        .map(describe)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GUID: &str = "0002c90300a1b2c3";

    #[test]
    fn every_word_of_the_devices_own_line_is_passed_on() {
        let text = "name=rxe_ab driver=siw\n\nname=rxe_a driver=rxe new_limit=7 quirks=a,b\n";
        let expected = debugfs::parse("driver=rxe new_limit=7 quirks=a,b").pop();
        assert_eq!(words_of(text, "rxe_a"), expected);
        assert_eq!(words_of(text, "rxe"), None);
    }

    #[test]
    fn each_kind_of_interface_leads_to_its_device_and_to_no_identifier() {
        let class = std::env::temp_dir().join(format!("rdsctl-sysfs-{}", std::process::id()));
        let name = format!("ibx{GUID}");
        let home = format!("infiniband/{name}");
        for (file, text) in [
            (format!("{home}/fw_ver"), "2.42.5000\n"),
            (format!("{home}/node_guid"), GUID),
            (format!("{home}/device/vendor"), "0x15b3\n"),
            (format!("{home}/ports/1/link_layer"), "Ethernet\n"),
            (format!("{home}/ports/1/gid_attrs/ndevs/3"), "eth0.5\n"),
            (format!("{home}/ports/2/link_layer"), "InfiniBand\n"),
            (format!("net/ib0/device/infiniband/{name}/uevent"), ""),
            ("net/ib0/dev_port".into(), "1\n"),
            ("net/bond0/lower_ib0".into(), ""),
        ] {
            let file = class.join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let driver = class.join(home).join("device/driver");
        std::os::unix::fs::symlink("../drivers/mlx4_core", driver).unwrap();
        let line = format!("name={name} quirks=a");
        let [vlan, ipoib, bond, other] =
            ["eth0.5", "ib0", "bond0", "eth0"].map(|it| describe(&class, it, Some(&line)));
        fs::remove_dir_all(class).unwrap();

        assert!(other.is_empty());
        for (found, layer) in [
            (vlan, "Ethernet"),
            (ipoib, "InfiniBand"),
            (bond, "InfiniBand"),
        ] {
            let shown = ["link_layer", "driver", "fw_ver"].map(|key| &found[0].sysfs[key]);
            assert_eq!(shown, [layer, "mlx4_core", "2.42.5000"]);
            assert_eq!(found[0].debugfs.as_ref().unwrap()["quirks"], "a");
            assert!(!format!("{found:?}").contains(GUID));
        }
    }
}
