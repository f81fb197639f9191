# SPDX-License-Identifier: GPL-2.0
"""Gives one of two guests two RDMA ports behind a router, so that its addresses can move.

    port1 ---- to_port1 --.
                           router ---- the guest's own link ---- the other guest
    port2 ---- to_port2 --'

The router is a network namespace, and takes over the guest's link. The other guest sees no change.
"""
import functools
import itertools
import os
import subprocess

from . import network, system, undo
from .checks import check, wait_for
from .host import Interface
from .remote import Remote

ROUTER, ROUTER_MAC = "rds_router", "02:00:00:00:02:00"
PORTS = 1, 2
VLAN_ID = 7
# The router's own, on each port.
GATEWAY, GATEWAY6 = "198.51.100.254", "fe80::254"


@functools.cache
def ip_process(in_router: bool) -> subprocess.Popen[str]:
    """It stays, since starting a program in an emulated guest would take much of a failover's time."""
    words = ["ip", *(["-netns", ROUTER] if in_router else []), "-oneline", "-force", "-batch", "-"]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def ip(*commands: str, in_router: bool = False) -> None:
    """For commands that print nothing unless they fail."""
    process = ip_process(in_router)
    assert process.stdin and process.stdout
    print(*commands, "link show lo", sep="\n", file=process.stdin, flush=True)
    errors = list(itertools.takewhile(lambda line: not line.startswith("1: lo:"), process.stdout))
    check(not errors, f"{commands}: {errors}")


def port_mac(port: int) -> str:
    return f"02:00:00:00:01:0{port}"


def peer_addresses() -> tuple[str, str]:
    return os.environ["PEER_ADDR"], os.environ["PEER_ADDR6"]


def restore_link(own: Interface, link: str) -> None:
    """Leaves the guest's link as scripts/guest/network.sh has made it."""
    for device in "bond", *(f"port{port}" for port in PORTS):
        network.delete_device(device)
        system.attempt(f"ip link delete {device}")
    system.run(f"ip -netns {ROUTER} link set {own.netdev} netns 1")
    peers = *peer_addresses(), os.environ["PEER_LINKLOCAL"].split("%")[0]
    commands = [f"netns delete {ROUTER}", f"link set {own.netdev} addrgenmode none", f"link set {own.netdev} up",
                f"address add {own.address}/24 dev {own.netdev}", f"route add {own.address6}/64 dev {own.netdev}",
                *(fix_neighbour(peer, own.netdev, os.environ["PEER_MAC"]) for peer in peers)]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    network.add_address(f"{own.address6}/64", own.netdev, "noprefixroute")
    network.add_address(f"{own.link_local}/64", own.netdev)
    network.add_device(own.device, link, own.netdev)


class Ports(Remote):
    """Each port is an RDMA device of its interface's name, and has the addresses itself or on a VLAN."""

    def __init__(self, own: Interface, link: str, vlan: bool = False) -> None:
        self.own, self.link, self.suffix = own, link, f".{VLAN_ID}" if vlan else ""
        self.addresses = own.address, own.address6
        self.destinations = list(zip(peer_addresses(), (GATEWAY, GATEWAY6)))

    def build_network(self) -> None:
        """The addresses are on no port yet."""
        netdev, mtu = self.own.netdev, system.read(f"/sys/class/net/{self.own.netdev}/mtu")
        network.delete_device(self.own.device)
        ip(f"netns add {ROUTER}", f"link set {netdev} netns {ROUTER}",
           *(f"link add port{port} address {port_mac(port)} mtu {mtu} type veth "
             f"peer name to_port{port} address {ROUTER_MAC} mtu {mtu} netns {ROUTER}" for port in PORTS))
        for port in PORTS:
            # An adapter has a queue. Without one, a veth fails sends before it loses its carrier, and rxe stops.
            system.run(f"tc qdisc add dev port{port} root pfifo")
        system.run(f"ip netns exec {ROUTER} sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 "
                   "net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0")
        ip("link set lo up", f"address add {GATEWAY}/32 dev lo", f"link set {netdev} up", *self.vlans("to_port"),
           *(command for port in PORTS for command in self.plugging_in(port)),
           *route_to(peer_addresses(), netdev, os.environ["PEER_MAC"]), in_router=True)

    def vlans(self, prefix: str) -> list[str]:
        return [f"link add link {prefix}{port} name {prefix}{port}{self.suffix} type vlan id {VLAN_ID}"
                for port in PORTS if self.suffix]

    def plugging_in(self, port: int) -> list[str]:
        netdev = f"to_port{port}{self.suffix}"
        return [f"link set to_port{port} up", f"link set {netdev} up",
                f"address replace {GATEWAY6}/64 dev {netdev} nodad"]

    def build(self) -> None:
        """The addresses start on port 1."""
        self.build_network()
        ip(*self.vlans("port"), *(f"link set port{port}{suffix} up" for suffix in ("", self.suffix) for port in PORTS))
        for port in PORTS:
            # The router answers only a moment after its link is back, and the default waits a second.
            for family in "ipv4", "ipv6":
                system.write(f"/proc/sys/net/{family}/neigh/port{port}/retrans_time_ms", 100)
            self.add_device(port)
        self.add_addresses(1)
        self.route(1)
        self.await_addresses("port1")

    def await_addresses(self, device: str) -> None:
        """The kernel's workers finish an IPv6 address, and fill a RoCE port's GID table."""
        wait_for(lambda: system.run(f"ip -6 route show table local {self.own.address6}"), "the IPv6 address")
        # A new interface solicits no neighbour until its link-local address has passed duplicate address detection.
        wait_for(lambda: not system.run("ip -6 address show up tentative"), "the link-local addresses")
        # rdma_cm misses an answer that comes as quickly as on a veth pair, and the C module then waits for 5 s.
        ip(*(f"neighbour replace {gateway} lladdr {ROUTER_MAC} dev {device}{self.suffix} nud stale"
             for gateway in (GATEWAY, GATEWAY6)))
        if self.link == "rxe":
            wait_for(lambda: self.own.address6 in network.gids(device), "the GIDs")

    def reach(self, network4: str) -> None:
        """Adds routes to more addresses of the other guest. The addresses must be on port 1."""
        self.destinations.append((network4, GATEWAY))
        ip(f"route add {network4} via {GATEWAY} dev port1{self.suffix} onlink")
        ip(f"route add {network4} via {peer_addresses()[0]} dev {self.own.netdev} onlink", in_router=True)

    def add_device(self, port: int) -> None:
        network.add_device(f"port{port}", self.link, f"port{port}")

    def delete_device(self, port: int) -> None:
        network.delete_device(f"port{port}")

    def additions(self, netdev: str) -> list[str]:
        return [f"address add {self.own.address}/32 dev {netdev}",
                f"address add {self.own.address6}/128 dev {netdev} nodad noprefixroute",
                *(f"route replace {peer} via {gateway} dev {netdev} onlink" for peer, gateway in self.destinations)]

    def deletions(self, port: int) -> list[str]:
        netdev = f"port{port}{self.suffix}"
        return [f"address delete {self.own.address}/32 dev {netdev}",
                f"address delete {self.own.address6}/128 dev {netdev}"]

    def add_addresses(self, port: int) -> None:
        ip(*self.additions(f"port{port}{self.suffix}"))

    def delete_addresses(self, port: int) -> None:
        ip(*self.deletions(port))

    def move(self, port: int) -> None:
        """Moves the addresses to `port` from the other one. The router does not follow by itself."""
        ip(*self.deletions(3 - port), *self.additions(f"port{port}{self.suffix}"))

    def route(self, port: int) -> None:
        """Has the router send the addresses' packets to `port`."""
        ip(*route_to(self.addresses, f"to_port{port}{self.suffix}", port_mac(port)), in_router=True)

    def unplug(self, port: int) -> None:
        ip(f"link set to_port{port} down", in_router=True)

    def plug_in(self, port: int) -> None:
        """The router sends to that port again."""
        ip(*self.plugging_in(port), *route_to(self.addresses, f"to_port{port}", port_mac(port)), in_router=True)


class Bond(Ports):
    """One RDMA device on an active-backup bond of both ports, which takes the MAC address of the active one.

    rxe and siw receive only on the interface that a packet ends at, so they cannot be on the ports below a bond.
    """

    def build(self) -> None:
        self.build_network()
        system.run("modprobe bonding max_bonds=0")
        mtu = system.read("/sys/class/net/port1/mtu")
        ip(f"link add bond mtu {mtu} type bond mode active-backup miimon 100 fail_over_mac active",
           *(f"link set port{port} master bond" for port in PORTS), "link set bond up",
           *self.additions("bond"))
        network.add_device("bond", self.link, "bond")
        self.route(1)
        self.await_addresses("bond")

    def move(self, port: int) -> None:
        """By order, since rxe would not survive the sends that fail until the bond has noticed a dead link."""
        ip(f"link set bond type bond active_slave port{port}")


def fix_neighbour(address: str, netdev: str, mac: str) -> str:
    return f"neighbour replace {address} lladdr {mac} dev {netdev} nud permanent"


def route_to(addresses: tuple[str, str], netdev: str, mac: str) -> list[str]:
    return [command for address in addresses
            for command in (fix_neighbour(address, netdev, mac), f"route replace {address} dev {netdev}")]


def two_ports(host: Interface, kind: type[Ports] = Ports, vlan: bool = False) -> Ports:
    """For one test. Call it in the host's agent."""
    own = Interface(*(getattr(host, name) for name in Interface._fields))
    link = network.link_of(own.device)
    undo.later(restore_link, own, link)
    ports = kind(own, link, vlan)
    ports.build()
    return ports
