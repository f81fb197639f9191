# SPDX-License-Identifier: GPL-2.0
"""Outside the lab, as in a kernel tree's own test run: make the one-guest set-up that the lab would have made."""
import contextlib
import os
import shutil

from . import network, system

NETDEVS = "rds_test_a", "rds_test_b"
ADDRESSES = "192.0.2.1", "192.0.2.2"
MODULES = "rdma_rxe", "siw", "rdma_ulp", "sdp"


def obstacle():
    """Why the tests cannot run here, or None."""
    if "ADDR_A" in os.environ:
        return None
    if os.geteuid() != 0:
        return "the tests need root"
    for program in "ip", "rdma", "modprobe":
        if not shutil.which(program):
            return f"{program} is missing"
    for name in MODULES:
        status, steps = system.attempt(f"modprobe --ignore-install --show-depends {name}")
        if status or f"/{name}.ko" not in steps:
            return f"{name} is not installed as a module"
    return None


@contextlib.contextmanager
def link():
    if "ADDR_A" in os.environ:
        yield
        return
    network.add_veth_pair(NETDEVS, ADDRESSES)
    try:
        for number, (role, netdev, other, address) in enumerate(zip("AB", NETDEVS, NETDEVS[::-1], ADDRESSES), 1):
            address6, link_local = f"2001:db8::{number}", f"fe80::{number}"
            network.add_address(f"{address6}/128", netdev, "noprefixroute")
            network.add_address(f"{link_local}/64", netdev)
            network.route_across(address6, netdev, other)
            for own in address6, link_local:
                network.fix_neighbour(own, netdev, other)
            network.add_device(netdev, "rxe", netdev)
            os.environ.update({f"ADDR_{role}": address, f"ADDR6_{role}": address6, f"LINKLOCAL_{role}": link_local,
                               f"NETDEV_{role}": netdev, f"RDMA_DEV_{role}": netdev})
        yield
    finally:
        for netdev in NETDEVS:
            network.delete_device(netdev)
        system.run(f"ip link delete {NETDEVS[0]}")
