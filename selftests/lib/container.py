# SPDX-License-Identifier: GPL-2.0
"""A network namespace of a host, which tests use as they would a host."""
import contextlib
import os
import socket
import tempfile

from . import network, sdp, system, undo
from .checks import wait_for
from .remote import Remote
from .stream import Stream

NETDEV = "inner0"
DISCARD_PORT = 9


def netns_inode():
    return os.stat("/proc/thread-self/ns/net").st_ino


def ip_batch(*commands, options=""):
    """Starting a program takes long in a guest."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("\n".join(commands) + "\n")
        file.flush()
        system.run(f"ip {options} -batch {file.name}")


def find_neighbour(_place, address):
    """On veth an answer comes so soon that rdma_resolve_ip() misses it, and waits for 5 s."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.sendto(b"", (address, DISCARD_PORT))


def delete_netns(name):
    if os.path.exists(f"/run/netns/{name}"):
        system.run(f"ip netns delete {name}")


class Container(Remote):
    """Make it with host.call. Nothing but its name holds the namespace, until it has sockets."""

    constants = ("name", "device", "inode", "address", "address6")

    def __init__(self, _host, name, address=None, address6=None):
        self.name, self.device, self.address, self.address6 = name, f"rdma_{name}", address, address6
        undo.later(delete_netns, name)
        system.run(f"ip netns add {name}")
        self.inode = os.stat(f"/run/netns/{name}").st_ino

    @contextlib.contextmanager
    def entered(self):
        with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{self.name}") as inside:
            os.setns(inside, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(outside, os.CLONE_NEWNET)

    def inside(self, function, *args):
        with self.entered():
            return function(*args)

    def bring_up(self):
        """Gives NETDEV, which has been put here, its addresses."""
        commands = ["link set lo up", f"link set {NETDEV} up", f"address add {self.address}/24 dev {NETDEV}"]
        if self.address6:
            commands.append(f"address add {self.address6}/64 dev {NETDEV} nodad")
        self.inside(ip_batch, *commands)

    def add_device(self, link, netdev=NETDEV):
        undo.later(network.delete_device, self.device)
        self.inside(network.add_device, self.device, link, netdev)

    def delete(self):
        delete_netns(self.name)

    def stream(self, ipv6=False, on_sdp=True, **options):
        return self.inside(Stream, on_sdp, ipv6).set(**options)

    def tcp_stream(self, ipv6=False, **options):
        return self.stream(ipv6, on_sdp=False).with_ulp().set(**options)

    def write(self, path, value):
        self.inside(system.write, path, value)

    def sdp_tune(self, **sysctls):
        for name, value in sysctls.items():
            self.write(f"{sdp.SYSCTLS}/{name}", value)

    def sdp_sockets(self, file="sockets"):
        return self.inside(sdp.sockets, file)

    def sdp_reset(self, which="all"):
        self.write(f"{sdp.DEBUGFS}/reset", which)


def two_containers(a):
    """They are joined by a veth pair, with an rxe device at each end."""
    pair = Container(a, "left", "10.87.4.1", "fd87:4::1"), Container(a, "right", "10.87.4.2", "fd87:4::2")
    a.run(f"ip link add {NETDEV} netns left mtu 9000 type veth peer name {NETDEV} netns right mtu 9000")
    for container in pair:
        container.bring_up()
    for container in pair:
        container.add_device("rxe")
    for address in pair[1].address, pair[1].address6:
        pair[0].inside(find_neighbour, pair[0], address)
    return pair


def set_netns_mode(mode):
    """The kernel refuses until every namespace but the first has been freed."""
    wait_for(lambda: system.attempt(f"rdma system set netns {mode}")[0] == 0, f"the RDMA core to become {mode}")
