# SPDX-License-Identifier: GPL-2.0
"""Outside the lab, as in a kernel tree's own test run: make the one-guest set-up that the lab would have made."""
import contextlib
import os

from . import network, system

NETDEVS = "rds_test_a", "rds_test_b"
ADDRESSES = "192.0.2.1", "192.0.2.2"


@contextlib.contextmanager
def link():
    if "ADDR_A" in os.environ:
        yield
        return
    network.add_veth_pair(NETDEVS, ADDRESSES)
    try:
        for number, (role, netdev, address) in enumerate(zip("AB", NETDEVS, ADDRESSES), 1):
            address6, link_local = f"2001:db8::{number}", f"fe80::{number}"
            network.add_address(f"{address6}/64", netdev)
            network.add_address(f"{link_local}/64", netdev)
            network.add_device(netdev, "rxe", netdev)
            os.environ.update({f"ADDR_{role}": address, f"ADDR6_{role}": address6, f"LINKLOCAL_{role}": link_local,
                               f"NETDEV_{role}": netdev, f"RDMA_DEV_{role}": netdev})
        yield
    finally:
        for netdev in NETDEVS:
            network.delete_device(netdev)
        system.run(f"ip link delete {NETDEVS[0]}")
