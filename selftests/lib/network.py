# SPDX-License-Identifier: GPL-2.0
"""Addresses, links and RDMA devices."""
import contextlib
import glob
import ipaddress
import os

from . import system
from .checks import wait_for

DRIVERS = {"rxe": "rdma_rxe", "siw": "siw"}


def has_device(name):
    return os.path.exists(f"/sys/class/infiniband/{name}")


def link_of(device):
    return "siw" if "RNIC" in system.read(f"/sys/class/infiniband/{device}/node_type") else "rxe"


def add_device(name, link, netdev):
    if has_device(name):
        return
    if not os.path.exists(f"/sys/module/{DRIVERS[link]}"):
        system.run(f"modprobe {DRIVERS[link]}")
    system.run(f"rdma link add {name} type {link} netdev {netdev}")
    wait_for(lambda: "ACTIVE" in system.read(f"/sys/class/infiniband/{name}/ports/1/state"), f"{name} to be active")


def delete_device(name):
    if has_device(name):
        system.run(f"rdma link delete {name}")


def gids(device: str) -> list[str]:
    found = []
    for path in glob.glob(f"/sys/class/infiniband/{device}/ports/1/gids/?"):
        # The entry may be changing.
        with contextlib.suppress(OSError):
            found.append(str(ipaddress.ip_address(system.read(path))))
    return found


def add_address(address, netdev, *flags):
    system.run(f"ip address add {address} dev {netdev} {' '.join(flags)}" + (" nodad" if ":" in address else ""))
    if ":" in address:
        # A worker finishes the job, and until then the address cannot be bound.
        local = f"ip -6 route show table local {address.split('/')[0]} dev {netdev}"
        wait_for(lambda: system.run(local), f"{address} to be usable")


def route_across(address6, owner, other):
    """IPv6 heeds the device that a sender asks for only among routes of one metric, so the local one loses its lead."""
    system.run(f"ip route delete local {address6} dev {owner} table local metric 0")
    system.run(f"ip route append local {address6} dev {owner} table local metric 1")
    system.run(f"ip route append {address6} dev {other} metric 1")


def fix_neighbour(address, owner, other):
    mac = system.read(f"/sys/class/net/{owner}/address")
    system.run(f"ip neighbour replace {address} lladdr {mac} dev {other} nud permanent")


def add_veth_pair(netdevs, addresses):
    """Two ends in this namespace whose traffic to each other still crosses the pair."""
    system.run(f"ip link add {netdevs[0]} mtu 9000 type veth peer name {netdevs[1]} mtu 9000")
    for netdev, address in zip(netdevs, addresses):
        system.write(f"/proc/sys/net/ipv4/conf/{netdev}/accept_local", 1)
        system.write(f"/proc/sys/net/ipv4/conf/{netdev}/rp_filter", 0)
        add_address(f"{address}/32", netdev)
        system.run(f"ip link set {netdev} up")
    for netdev, far_netdev, far_address in zip(netdevs, netdevs[::-1], addresses[::-1]):
        system.run(f"ip route add {far_address}/32 dev {netdev}")
        fix_neighbour(far_address, far_netdev, netdev)
